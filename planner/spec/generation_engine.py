"""Pins the engine that a job generates with, which a search otherwise chooses by itself."""

from collections.abc import Mapping

from realplan.planner.errors import InputError, suggest
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.placement import Placement
from realplan.planner.spec.vllm_rules import vllm_obstacle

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
    return _pinned(job, {call.name: engine})


def with_engines_of(job: Job, placements: Mapping[str, Placement]) -> Job:
    """Return the job for which a search keeps the engines of these calls."""
    engines = {name: each.layout.engine for name, each in placements.items() if each.layout.engine != "megatron"}
    return _pinned(job, engines) if engines else job


def _pinned(job: Job, engines: Mapping[str, Engine]) -> Job:
    pins = {name: job.pin.get(name, CallEntry()).model_copy(update={"engine": each}) for name, each in engines.items()}
    keys = {key: getattr(job, key) for key in job.model_fields_set} | {"pin": job.pin | pins}
    return Job.parse(keys, job.origin.label, job.origin.folder, job.origin.file)
