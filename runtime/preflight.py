"""Finds everything that can be wrong with a run's input, before a worker starts."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from realplan.planner.cost.model import CostModel
from realplan.planner.errors import DoesNotFitError, InputError, suggest
from realplan.planner.models.shape import runnable_families
from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.program.validation import validation_of
from realplan.planner.report.terminal import listed
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job, Sampling
from realplan.planner.spec.models import role_of
from realplan.planner.spec.placement import runtime_obstacle
from realplan.planner.units import GIB
from realplan.runtime.agents.checks import check_dialogues, load_environment
from realplan.runtime.agents.dialogue import Vocabulary
from realplan.runtime.algorithms import losses_of
from realplan.runtime.checkpoints.compatibility import identity_of
from realplan.runtime.checkpoints.folder import CheckpointFolder
from realplan.runtime.data.dataset import Dataset, RowLengths
from realplan.runtime.data.hub import with_downloaded_data
from realplan.runtime.data.model_source import find_source
from realplan.runtime.data.preview import describe_columns, describe_example
from realplan.runtime.data.readers import plain_name
from realplan.runtime.data.stops import stop_tokens
from realplan.runtime.data.tokenizer import load_tokenizer
from realplan.runtime.data.vocabularies import match_vocabularies
from realplan.runtime.device.device import gpu_bytes, gpu_count
from realplan.runtime.output.run_folder import start_of_run
from realplan.runtime.prepared import Prepared, outside_bytes_of
from realplan.runtime.protocol import Setup
from realplan.runtime.user.rewards import Rewards
from realplan.runtime.vllm.installation import installation_obstacle

logger = logging.getLogger("realplan")

MAX_CPU_DEVICES = 64


def prepare(plan: Plan, actor_draft: Path, is_local: bool = True, adapts: bool = False) -> Prepared:
    """Check a run's input, and gather what the controller needs. The quick checks come before those that download."""
    job = plan.job
    check_plan(plan)
    _check_vllm(plan)
    if is_local:
        devices = range(devices_to_start(plan, adapts))
        check_devices(job.cluster, len(devices), f"{plan.origin} with --adapt" if adapts else plan.origin)
        check_gpu_memory(plan, [] if job.cluster.is_cpu else [gpu_bytes(index) for index in devices])
    _check_job(job)
    losses_of(job.dataflow)
    rewards = Rewards(job.reward_functions, steps=1)
    tools = load_environment(job)
    job = with_downloaded_data(job)
    assert job.data
    models = sorted(job.shapes, key=lambda model: role_of(model) != "reward")
    resumes = bool(CheckpointFolder(actor_draft.parent / "checkpoints").finished())
    sources = {model: find_source(job, model, resumes) for model in models}
    started = start_of_run(actor_draft.parent)
    tokenizer = load_tokenizer(sources["actor"].tokenizer_folder, started)
    sources, readers = match_vocabularies(job, sources, tokenizer)
    stops = stop_tokens(job, sources["actor"].folder, tokenizer)

    def checked(title: str, data: Data) -> tuple[Dataset, str | None]:
        """Return a data set, and what its chat template puts between an agent's turns."""
        dataset = Dataset(data, job, tokenizer, tools)
        logger.info("%s", describe_columns(title, dataset, job))
        rows = dataset.usable_lengths()
        rewards.check(dataset)
        for model, reader in readers.items():
            _check_reader(dataset, rows, model, reader)
        return dataset, check_dialogues(job, dataset, Vocabulary(tokenizer, stops)) if job.environment else None

    training, between_turns = checked("Data", job.data)
    _check_ignored_columns(job.data, training, job.origin.label)
    logger.info("%s", describe_example(training, job, tokenizer, between_turns))
    held_out = checked("Held-out data", job.validation.data)[0] if job.validation else None
    _warn_of_positions(job)
    rows = training.usable_lengths()
    steps = job.training.steps or -(-(job.training.epochs or 1) * len(rows) // job.batch.prompts)
    setup = Setup(
        job,
        plan.program,
        sources,
        frozenset(readers),
        stops,
        steps,
        actor_draft,
        outside_bytes_of(plan),
        started,
        tools,
    )
    return Prepared(
        setup,
        rows,
        held_out.usable_lengths() if held_out else [],
        tokenizer,
        identity_of(job, sources, rows, actor_draft.parent),
        validation_of(plan.job.dataflow, plan.calls, plan.order),
        CostModel(job, plan.profile),
        held_out.table.sources() if held_out else {},
        training.loss_masks(),
        held_out.loss_masks() if held_out else {},
    )


def check_plan(plan: Plan) -> None:
    """Check that the runtime can execute it, on any machine."""
    check_is_native(plan)
    if not plan.predict().fits:
        raise DoesNotFitError(
            f"{plan.origin}: does not fit: {plan.predict().shortfall()}; 'realplan search' finds one that does"
        )
    check_program(plan.program, plan.job.dataflow)


def check_is_native(plan: Plan) -> None:
    """Refuse a plan that only another framework can execute."""
    if plan.job.framework:
        raise InputError(
            f"{plan.origin}: is a plan for another framework; 'realplan export' writes its settings, "
            f"and 'realplan search {plan.origin} --set framework=null' plans its job for this runtime"
        )
    if plan.job.training.rollout_dtype == "fp8":
        raise InputError(
            f"{plan.origin}: training.rollout_dtype: fp8 can be planned but not run or rehearsed; remove it, or "
            "plan it for another framework with 'realplan search --for FRAMEWORK'"
        )
    for model, shape in plan.job.shapes.items():
        if plan.job.fp8_weights(model):
            raise InputError(f"{plan.origin}: models.{model}: is an FP8 checkpoint; to run it, name its bf16 version")
        if not shape.runnable:
            raise InputError(
                f"{plan.origin}: models.{model}: {plan.job.models.model(model)} can be planned but not run or "
                f"rehearsed; these families can: {', '.join(runnable_families())}. 'realplan search --for FRAMEWORK' "
                "plans it for another framework"
            )
    for name, placement in plan.calls.items():
        if obstacle := runtime_obstacle(plan.job, name, placement):
            raise InputError(f"{plan.origin}: calls.{name}: {obstacle}")


def devices_to_start(plan: Plan, adapts: bool) -> int:
    """Return how many workers to start. A later plan may want devices that this one leaves unused."""
    return plan.job.cluster.devices if adapts else plan.program.device_count


def check_devices(cluster: Cluster, needed: int, origin: str) -> None:
    if cluster.is_cpu and needed > MAX_CPU_DEVICES:
        raise InputError(f"{origin}: needs {needed:,} CPU devices, and one machine runs at most {MAX_CPU_DEVICES}")
    if not cluster.is_cpu and needed > gpu_count():
        raise InputError(
            f"{origin}: needs {needed:,} x {cluster.device_name}, and this machine has {gpu_count()} GPUs; "
            "run it where they are, or change the job's cluster (device: cpu works anywhere)"
        )


def check_gpu_memory(plan: Plan, sizes_bytes: Sequence[int | None]) -> None:
    """Refuse GPUs that are smaller than those that the plan was made for."""
    needed_gib = plan.predict().peak_memory_gib
    for index, size_bytes in enumerate(sizes_bytes[: plan.program.device_count]):
        if size_bytes and (present_gib := size_bytes / GIB) < needed_gib:
            raise DoesNotFitError(
                f"{plan.origin}: needs {needed_gib:.1f} GiB on a device, and GPU {index} has {present_gib:.1f}; "
                "search again with this machine's cluster.device"
            )


def _check_vllm(plan: Plan) -> None:
    job, trainer = plan.job, plan.job.dataflow.trainer("actor")
    for name in (name for name, placement in plan.calls.items() if placement.layout.engine == "vllm"):
        if obstacle := installation_obstacle(job.cluster.is_cpu):
            raise InputError(f"{plan.origin}: calls.{name}: {obstacle}")
        is_undecided = job.training.recompute_logprobs is None and not job.dataflow.recomputes_logprobs
        if job.dtype == "bf16" and trainer and job.dataflow.drawn_logprobs(trainer) and is_undecided:
            logger.warning(
                "%s: in bf16 vLLM's log-probabilities differ from the trainer's, and the loss clips on that gap too. "
                "To recompute them, set training.recompute_logprobs: true; to keep vLLM's, false.",
                plan.origin,
            )


def _check_job(job: Job) -> None:
    data, label = job.data, job.origin.label
    if data is None:
        raise InputError(
            f"{label}: data: is missing; to run, name a JSONL, JSON, CSV or Parquet file, or a hub data set"
        )
    problems: dict[str, object] = {
        "models.reward: is missing; to run, name a reward model or a function as FILE.py:NAME": (
            "reward" in job.shapes and not job.models.reward
        ),
        "environment: names nothing to run; add its class or its tools, as FILE.py:NAME": (
            job.environment and not (job.environment.class_ or job.environment.tools)
        ),
        "data: chosen_key and rejected_key are for dpo; remove them": (
            (data.chosen_key or data.rejected_key) and job.responses_in_data != 2
        ),
        "data: answer_key is not for pairs; use chosen_key": data.answer_key and job.responses_in_data == 2,
    }
    sections = {"data": data, "validation.data": job.validation.data} if job.validation else {"data": data}
    for key, section in sections.items():
        problems |= {f"{key}: {path} does not exist": not path.exists() for path in section.paths}
        problems[f"{key}: train_on is for sft, and here the actor learns from what it generates; remove it"] = (
            section.train_on and job.dataflow.generator
        )
        problems[f"{key}: train_on: all_turns is not for dpo, where a pair's shared turns cancel; remove it"] = (
            section.train_on == "all_turns" and job.responses_in_data == 2
        )
    for problem, applies in problems.items():
        if applies:
            raise InputError(f"{label}: {problem}")
    roles = {call.role for call in job.dataflow.calls}
    for name, model in job.models:
        if model and name not in roles and not (name == "reward" and job.reward_functions):
            logger.warning("%s: models.%s is not used by this algorithm and its options.", label, name)
    if not job.dataflow.generator and job.sampling != Sampling():
        logger.warning("%s: sampling is not used, because nothing generates.", label)
    trainer = job.dataflow.trainer("actor")
    if job.training.partial_rollout_tokens and trainer and not job.dataflow.drawn_logprobs(trainer):
        logger.warning(
            "%s: %s does not get the log-probabilities that drew its tokens, so its loss cannot correct for the older "
            "weights of partial rollouts. Make them the second output of generation, and one of its inputs.",
            label,
            trainer.name,
        )


def _check_ignored_columns(data: Data, dataset: Dataset, label: str) -> None:
    for name in data.ignore_columns or ():
        if plain_name(name) not in map(plain_name, dataset.names):
            raise InputError(f"{label}: data.ignore_columns: no column is '{name}'; {suggest(name, dataset.names)}")


def _warn_of_positions(job: Job) -> None:
    beyond: dict[int, list[str]] = defaultdict(list)
    for model in job.shapes:
        if (positions := job.models.model(model).positions) and positions.scaled < job.lengths.longest:
            beyond[positions.scaled].append(model)
    for count, models in beyond.items():
        logger.warning(
            "%s: lengths.prompt and lengths.response allow %s tokens, beyond the %s positions of the %s. "
            "A model is not trained for later positions; lower the caps.",
            job.origin.label,
            f"{job.lengths.longest:,}",
            f"{count:,}",
            listed(models),
        )


def _check_reader(dataset: Dataset, rows: RowLengths, model: str, tokenizer: Any) -> None:
    """Check that a reward model's template takes every prompt.

    Some templates refuse a system message, or turns that do not alternate.
    """
    for row, _, _ in rows:
        try:
            dataset.tokens_for_scoring(row, "", tokenizer)
        except ValueError as error:
            raise InputError(f"{dataset.table.where(row)}: for models.{model}, {error}") from None
