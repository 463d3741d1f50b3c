"""Everything that can be wrong with a run's input, found before a worker starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.errors import DoesNotFitError, InputError
from realplan.planner.spec.job import Data, Job
from realplan.planner.spec.units import GIB
from realplan.runtime.algorithms import LOSSES
from realplan.runtime.device import gpu_bytes, gpu_count
from realplan.runtime.messages import Setup
from realplan.runtime.model.source import ModelSource, find_source
from realplan.runtime.prompts import Prompts, load_tokenizer, stop_tokens
from realplan.runtime.rewards import Reward

MAX_CPU_DEVICES = 64


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    prompt_tokens: dict[int, int]
    tokenizer: Any


def prepare(plan: Plan, actor_draft: Path) -> Prepared:
    """The quick checks come before those that download."""
    job = plan.job
    for name, placement in plan.calls.items():
        if obstacle := placement.layout.runtime_obstacle():
            raise InputError(f"{plan.origin}: calls.{name}: {obstacle}")
    if not plan.predict().fits:
        raise DoesNotFitError(
            f"{plan.origin}: does not fit: {plan.predict().shortfall()}; 'realplan search' finds one that does"
        )
    check_devices(job.cluster, plan.program.device_count, plan.origin)
    _check_gpu_memory(plan)
    data = _check_job(job)
    check_program(plan.program, job.dataflow)
    reward = Reward(job.reward_function) if job.reward_function else None
    roles = sorted(job.shapes, key=lambda role: role != "reward")
    sources = {role: find_source(job, role) for role in roles}
    tokenizer = load_tokenizer(sources["actor"].folder)
    _check_tokenizers(job, sources, tokenizer)
    prompts = Prompts(data, job.lengths.prompt.max, tokenizer)
    prompt_tokens = prompts.usable_lengths(job.shapes["actor"].vocab)
    if reward:
        reward.check(prompts.row(0), prompts.key)
    steps = job.training.steps or -(-(job.training.epochs or 1) * len(prompt_tokens) // job.batch.prompts)
    stops = stop_tokens(job, sources["actor"].folder, tokenizer)
    return Prepared(Setup(job, plan.program, data, sources, stops, steps, actor_draft), prompt_tokens, tokenizer)


def check_devices(cluster: Cluster, needed: int, origin: str) -> None:
    if cluster.is_cpu and needed > MAX_CPU_DEVICES:
        raise InputError(f"{origin}: needs {needed:,} CPU devices, and one machine runs at most {MAX_CPU_DEVICES}")
    if not cluster.is_cpu and needed > gpu_count():
        raise InputError(
            f"{origin}: needs {needed:,} x {cluster.device_name}, and this machine has {gpu_count()} GPUs; "
            "run it where they are, or change the job's cluster (device: cpu works anywhere)"
        )


def _check_gpu_memory(plan: Plan) -> None:
    """The GPUs that are here may be smaller than those that the plan was made for."""
    needed_gib = plan.predict().peak_memory_gib
    for index in range(0 if plan.job.cluster.is_cpu else plan.program.device_count):
        if (present_gib := gpu_bytes(index) / GIB) < needed_gib:
            raise DoesNotFitError(
                f"{plan.origin}: needs {needed_gib:.1f} GiB on a device, and GPU {index} has {present_gib:.1f}; "
                "search again with this machine's cluster.device"
            )


def _check_job(job: Job) -> Data:
    losses = [call.loss for call in job.dataflow.calls if call.verb == "train"]
    problems = {
        f"algorithm: {job.algorithm.name} can be planned, but only ppo can be run yet": (
            not losses or not set(losses) <= set(LOSSES)
        ),
        "models.reward: is missing; to run, name a reward model or a function as FILE.py:NAME": not job.models.reward,
        "training.checkpoint_every: is not supported yet; use save_actor_every": job.training.checkpoint_every,
        "validation: is not supported yet; remove it": job.validation,
        f"models: {job.vocabulary_mismatch()}; they must share one": job.vocabulary_mismatch(),
    }
    for problem, applies in problems.items():
        if applies:
            raise InputError(f"{job.origin.label}: {problem}")
    if job.data is None:
        raise InputError(f"{job.origin.label}: data: is missing; to run, name a JSONL file of prompts")
    if job.data.chosen_key or job.data.rejected_key:
        raise InputError(f"{job.origin.label}: data: chosen_key and rejected_key are for dpo; remove them")
    if not job.data.path.exists():
        raise InputError(f"{job.origin.label}: data: {job.data.path} does not exist")
    return job.data


def _check_tokenizers(job: Job, sources: dict[str, ModelSource], tokenizer: Any) -> None:
    """Every model reads the actor's token ids."""
    for role, source in sources.items():
        has_own = source.folder != sources["actor"].folder and (source.folder / "tokenizer.json").exists()
        theirs = load_tokenizer(source.folder).get_vocab().items() if has_own else None
        if job.shapes[role].vocab < job.shapes["actor"].vocab or (
            theirs and not tokenizer.get_vocab().items() <= theirs
        ):
            raise InputError(
                f"{job.origin.label}: models.{role}: has another vocabulary than the actor, which is not supported; "
                "choose a model with the actor's tokenizer"
            )
