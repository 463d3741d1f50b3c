"""Pins the engine that a job generates with, which a search otherwise chooses by itself."""

import logging
from collections.abc import Mapping

from realplan.planner.errors import InputError, suggest
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.placement import Placement
from realplan.planner.spec.vllm_rules import vllm_obstacle

logger = logging.getLogger("realplan")

_OURS: dict[str, Engine] = {"megatron": "megatron", "vllm": "vllm"}
_OF_FRAMEWORKS: dict[str, Engine] = {"vllm": "vllm", "sglang": "sglang"}


def with_engine(job: Job, name: str) -> Job:
    """Return the job with this engine pinned for its generation. One that could not run it is refused."""
    opening, engines = f"{job.origin.label}: --engine {name:.40}", _OF_FRAMEWORKS if job.framework else _OURS
    if not (engine := engines.get(name.strip().lower())):
        runner = job.framework.name if job.framework else "'realplan run'"
        raise InputError(f"{opening}: is no engine that {runner} generates with; {suggest(name, engines)}")
    if not (call := job.dataflow.generator):
        raise InputError(f"{opening}: {job.algorithm.name} generates nothing; leave it out")
    if engine != "vllm" or job.framework:
        return _pinned(job, {call.name: engine})
    if obstacle := vllm_obstacle(job, call, job.pin.get(call.name, CallEntry())):
        raise InputError(f"{job.origin.label}: {call.name}: {obstacle}. Search without --engine, or --for a framework")
    if (changed := with_vllm(job)).training != job.training:
        logger.warning(
            "The plan has training.recompute_logprobs: true, since vLLM's log-probabilities differ from the trainer's "
            "in bf16. To train on vLLM's own: --set training.recompute_logprobs=false"
        )
    return changed


def with_vllm(job: Job) -> Job:
    """Return the job with vLLM pinned. In bf16 the trainer takes log-probabilities again, unless the job decides."""
    assert job.dataflow.generator, "only a job that generates has an engine for it"
    dataflow, training = job.dataflow, job.training
    is_open = training.recompute_logprobs is None and not dataflow.recomputes_logprobs
    if is_open and job.dtype == "bf16" and dataflow.trainer("actor"):
        training = training.model_copy(update={"recompute_logprobs": True})
    return _pinned(job.model_copy(update={"training": training}), {job.dataflow.generator.name: "vllm"})


def with_engines_of(job: Job, placements: Mapping[str, Placement]) -> Job:
    """Return the job for which a search keeps the engines of these calls."""
    engines = {name: each.layout.engine for name, each in placements.items() if each.layout.engine != "megatron"}
    return _pinned(job, engines) if engines else job


def _pinned(job: Job, engines: Mapping[str, Engine]) -> Job:
    pins = {name: job.pin.get(name, CallEntry()).model_copy(update={"engine": each}) for name, each in engines.items()}
    keys = {key: getattr(job, key) for key in job.model_fields_set} | {"pin": job.pin | pins}
    return Job.parse(keys, job.origin.label, job.origin.folder, job.origin.file)
