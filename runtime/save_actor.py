"""Turns a checkpoint into a model that `from_pretrained` loads. It needs no GPU, and holds one file at a time."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from realplan.planner.errors import InputError, RunError
from realplan.planner.io.files import check_writable
from realplan.planner.program.sharding.shard_map import weight_sizes
from realplan.planner.report.progress import Status
from realplan.planner.spec.job import Job
from realplan.planner.spec.plan_file import load_job
from realplan.planner.units import GIB
from realplan.runtime.checkpoints import storage
from realplan.runtime.checkpoints.chunks import Chunk
from realplan.runtime.checkpoints.folder import CheckpointFolder, unused
from realplan.runtime.checkpoints.manifest import MANIFEST_NAME, DamagedError, Manifest
from realplan.runtime.data.model_source import find_source
from realplan.runtime.data.tokenizer import load_tokenizer
from realplan.runtime.device.device import torch_dtype
from realplan.runtime.output.actors import SavedActors, complete_model

_FILE_BYTES = 4 * GIB


def save_actor(run: Path, step: int | None, out: Path, status: Status) -> int:
    """Write the actor of a run's checkpoint, or of the checkpoint that `run` is, and return its step."""
    run, checkpoint = _find(run, step)
    check_writable(out / "config.json")
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out}: is not empty, and is never overwritten; choose another --out")
    job = load_job(run / "plan.yaml")
    if not job.dataflow.trainer("actor"):
        raise InputError(f"{run}: trains no actor, so its checkpoints hold none")
    # The run's own copy of the config and the tokenizer outlives the first model's folder.
    source = newest if (newest := SavedActors(run).newest).exists() else find_source(job, "actor", resumes=True).folder
    tokenizer = load_tokenizer(source)
    status(f"Checking {checkpoint}")
    manifest = _checked(checkpoint)
    draft = unused(out.resolve().with_name(f".{out.resolve().name}-draft"))
    try:
        draft.mkdir(parents=True)
        files = _write_weights(job, checkpoint, draft, status)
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


def _write_weights(job: Job, checkpoint: Path, folder: Path, status: Status) -> dict[str, str]:
    dtype = torch_dtype(job.dtype)
    files: dict[str, str] = {}
    whole = [Chunk(weight, tuple(map(range, size))) for weight, size in weight_sizes(job.shapes["actor"]).items()]
    groups = list(storage.in_files(whole, _FILE_BYTES // dtype.itemsize))
    for number, chunks in enumerate(groups, start=1):
        status(f"Writing the weights: file {number} of {len(groups)}")
        tensors = {chunk: torch.empty([*map(len, chunk.box)], dtype=dtype) for chunk in chunks}
        storage.read_files({chunk: [tensor] for chunk, tensor in tensors.items()}, checkpoint, "actor")
        name = f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file({chunk.weight: tensor for chunk, tensor in tensors.items()}, folder / name, {"format": "pt"})
        files |= {chunk.weight: name for chunk in chunks}
    return files
