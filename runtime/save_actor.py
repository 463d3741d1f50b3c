"""Turns a checkpoint into a folder that `from_pretrained` loads. It needs no GPU, and holds one file at a time."""

import shutil
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from realplan.planner.errors import InputError, RunError
from realplan.planner.io.files import check_writable
from realplan.planner.program.sharding.shard_map import weight_sizes
from realplan.planner.report.progress import Status
from realplan.planner.spec.job import Job
from realplan.planner.spec.plan_file import load_job
from realplan.runtime.checkpoints import storage
from realplan.runtime.checkpoints.chunks import Chunk
from realplan.runtime.checkpoints.compatibility import fingerprint_of
from realplan.runtime.checkpoints.folder import CheckpointFolder, unused
from realplan.runtime.checkpoints.manifest import MANIFEST_NAME, DamagedError, Manifest
from realplan.runtime.checkpoints.storage import State
from realplan.runtime.data.adapter_files import adapter_sizes
from realplan.runtime.data.model_source import ModelSource, find_source, source_in
from realplan.runtime.data.tensor_layout import TensorLayout, in_files
from realplan.runtime.data.tokenizer import load_tokenizer
from realplan.runtime.data.weight_files import Weights
from realplan.runtime.device.device import torch_dtype
from realplan.runtime.output.actors import SavedActors
from realplan.runtime.output.saved_adapters import complete_adapters, write_adapters
from realplan.runtime.output.saved_model import complete_model


def save_actor(run: Path, step: int | None, out: Path, status: Status, merge: bool = False) -> int:
    """Write the actor of a run's checkpoint, or of the checkpoint that `run` is, and return its step."""
    run, checkpoint = _find(run, step)
    check_writable(out / "config.json")
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out}: is not empty, and is never overwritten; choose another --out")
    job = load_job(run / "plan.yaml")
    if not job.dataflow.trainer("actor"):
        raise InputError(f"{run}: trains no actor, so its checkpoints hold none")
    if merge and not job.training.lora:
        raise InputError(f"{run}: trains no adapters, so its actor is a whole model already; remove --merge")
    source = _original(job, run)
    tokenizer = load_tokenizer(source.tokenizer_folder)
    status(f"Checking {checkpoint}")
    manifest = _checked(checkpoint)
    if job.training.lora and manifest.identity["models.actor.weights"] != fingerprint_of(job, "actor", source):
        raise InputError(
            f"{source.folder}: has other weights than the base that {run} was trained on; put those back, or name "
            f"their folder as models.actor in {run / 'plan.yaml'}"
        )
    draft = unused(out.resolve().with_name(f".{out.resolve().name}-draft"))
    try:
        draft.mkdir(parents=True)
        if job.training.lora and not merge:
            write_adapters(draft, _adapters(job, checkpoint), job, manifest.step)
            complete_adapters(draft, job, source, tokenizer)
        else:
            fill = partial(storage.read_files, folder=checkpoint, model="actor")
            if job.training.lora:
                fill = partial(_merge, job=job, base=source.weights, adapters=_adapters(job, checkpoint))
            files = _write_weights(job, fill, source.weights.layout, draft, status)
            complete_model(draft, files, source, tokenizer, job.dtype, manifest.step)
        draft.replace(out.resolve())
    except OSError as error:
        raise RunError(f"{out}: cannot be written ({error.strerror})") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return manifest.step


def _find(path: Path, step: int | None) -> tuple[Path, Path]:
    """Return the run's folder and the checkpoint's."""
    if (path / MANIFEST_NAME).exists():
        if step is not None:
            raise InputError(f"{path}: is one checkpoint; remove --step, or name the run's folder")
        return path.resolve().parents[1], path
    finished = CheckpointFolder(path / "checkpoints").finished()
    if not finished:
        raise InputError(f"{path}: holds no checkpoint; name a run's folder, as given to 'realplan run --out'")
    if step is not None and step not in finished:
        steps = ", ".join(map(str, sorted(finished)))
        raise InputError(f"{path}: has no checkpoint of step {step}; choose from {steps}")
    return path, finished[step or max(finished)]


def _checked(checkpoint: Path) -> Manifest:
    try:
        manifest = Manifest.read(checkpoint)
        for file in manifest.files:
            if file.model == "actor" and (damage := storage.damage_of(file, checkpoint)):
                raise DamagedError(damage)
    except DamagedError as error:
        raise InputError(f"{checkpoint}: is damaged: {error}; choose another --step") from None
    return manifest


def _original(job: Job, run: Path) -> ModelSource:
    """Return what the weights are completed from. The run's own saved actor outlives the first model's folder."""
    if not job.training.lora:
        with suppress(ValueError, InputError):
            return source_in(SavedActors(run).newest, job.shapes["actor"])
    return find_source(job, "actor", resumes=True)


def _adapters(job: Job, checkpoint: Path) -> dict[str, Tensor]:
    """Return the adapters in the run's precision, as they drew its responses."""
    sizes, dtype = adapter_sizes(job.shapes["actor"]), torch_dtype(job.dtype)
    wanted = {
        Chunk(weight, tuple(map(range, size))): [torch.empty(size, dtype=dtype)] for weight, size in sizes.items()
    }
    storage.read_files(wanted, checkpoint, "actor")
    return {chunk.weight: tensor for chunk, (tensor,) in wanted.items()}


def _merge(wanted: State, job: Job, base: Weights, adapters: dict[str, Tensor]) -> None:
    """Fill in whole tensors of the base, each with its adapter's product added in fp32."""
    shape = job.shapes["actor"]
    assert shape.lora
    for chunk, (view,) in wanted.items():
        place, module = base.place(shape, chunk.weight), chunk.weight.removesuffix(".weight")
        with safe_open(base.files[place.name], "pt") as file:
            values = place.part(file.get_slice(place.name), chunk.box)
        if f"{module}.lora_A.weight" in adapters:
            lora_a, lora_b = (adapters[f"{module}.lora_{half}.weight"].float() for half in "AB")
            values = values.float().addmm(lora_b, lora_a, alpha=shape.lora.scale)
        view.copy_(values)


def _write_weights(
    job: Job, fill: Callable[[State], None], stored: TensorLayout, folder: Path, status: Status
) -> dict[str, str]:
    shape, dtype = job.models.actor.shape, torch_dtype(job.dtype)
    sizes, chunks = stored.sizes(shape), defaultdict(list)
    for weight, size in weight_sizes(shape).items():
        place = stored.place(shape, weight)
        chunks[place.name].append((place, Chunk(weight, tuple(map(range, size)))))
    files: dict[str, str] = {}
    groups = list(in_files(sizes, dtype.itemsize))
    for number, names in enumerate(groups, start=1):
        status(f"Writing the weights: file {number} of {len(groups)}")
        tensors = {name: torch.empty(sizes[name], dtype=dtype) for name in names}
        wanted = {chunk: [place.part(tensors[name], chunk.box)] for name in names for place, chunk in chunks[name]}
        fill(wanted)
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    return files
