"""Corrects a profile from a finished run: the lengths that it saw, and what its calls took. It needs no torch."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

from pydantic import BaseModel, ValidationError

from realplan.planner.cost.profile import PROFILE_FORMAT, ModelTables, Observed, Profile, Slowdown
from realplan.planner.plan import Plan, load_plan
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.files import parse_json_object, read_json_object, read_lines
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Lengths
from realplan.planner.spec.sections import describe_error

MAX_MIB = 2048


class _Event(BaseModel):
    name: str
    cat: str = ""
    ts: float = 0
    dur: float = 0
    args: dict[str, int | str] = {}


class _Trace(BaseModel):
    traceEvents: list[_Event]  # noqa: N815 (Chrome's name)


def learn_from_run(folder: Path, earlier: Profile | None) -> Profile:
    """`earlier`'s tables are kept, and what it had learned from other runs is replaced."""
    plan = _plan_of(folder)
    job, measured_s = plan.job, _call_times_s(folder / "trace.json")
    base = earlier or plan.profile or _of_the_preset(job)
    if mismatch := base.mismatch(job):
        raise InputError(f"{base.path}: says nothing about the run in {folder}: {mismatch}; choose another --out")
    observed = Observed(assumed_lengths=job.lengths, lengths=_lengths(folder, job), slowdowns=())
    # The times are compared with a prediction for the lengths that the run really had.
    entries = {name: placement.to_entry() for name, placement in plan.calls.items()}
    predicted = Plan(job, entries, plan.order, base.model_copy(update={"observed": observed})).predict().calls

    alike = defaultdict(list)
    for call in job.dataflow.calls:
        if call.name not in measured_s:
            raise InputError(f"{folder / 'trace.json'}: has no finished step to learn from")
        alike[job.shapes[call.model], call.verb].append(measured_s[call.name] / predicted[call.name].time_s)
    slowdowns = tuple(
        Slowdown(shape=shape, scalar_head=shape.scalar_head, verb=verb, factor=fmean(ratios))
        for (shape, verb), ratios in alike.items()
    )
    return base.model_copy(update={"observed": observed.model_copy(update={"slowdowns": slowdowns})})


def _plan_of(folder: Path) -> Plan:
    if not (folder / "plan.yaml").is_file():
        raise InputError(f"{folder}: is not a run's folder, which holds plan.yaml and trace.json")
    return load_plan(folder / "plan.yaml")


def _of_the_preset(job: Job) -> Profile:
    models = tuple(ModelTables(shape=shape, tables=()) for shape in dict.fromkeys(job.shapes.values()))
    device = job.cluster.device_name
    return Profile(format=PROFILE_FORMAT, device=device, dtype=job.dtype, hardware=device, models=models, links=())


def _call_times_s(path: Path) -> dict[str, float]:
    """Medians over the steps, from when a call's last device starts to when its last ends. The first step warms up."""
    try:
        events = _Trace.model_validate(read_json_object(path, MAX_MIB)).traceEvents
    except ValidationError as error:
        raise InputError(f"{path}: is not a run's trace ({describe_error(error)})") from None
    steps: dict[str, dict[int | str, list[_Event]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.cat == "Run" and event.dur > 0:
            steps[event.name][event.args.get("step", 0)].append(event)
    times_s = {
        name: [(max(e.ts + e.dur for e in own) - max(e.ts for e in own)) / 1e6 for own in by_step.values()]
        for name, by_step in steps.items()
    }
    return {name: median(times[1:] or times) for name, times in times_s.items()}


def _lengths(folder: Path, job: Job) -> Lengths:
    """Under the job's caps, which still bound memory. A run that generates nothing records only mean lengths."""
    path = folder / "metrics.jsonl"
    steps = (
        [] if job.dataflow.generator else [parse_json_object(text, path, n) for n, text in read_lines(path, MAX_MIB)]
    )

    def seen(kind: str) -> dict[str, object]:
        if job.dataflow.generator:
            return {"file": str((folder / "rollouts.jsonl").resolve())}
        means = [mean for step in steps if isinstance(mean := step.get(f"{kind}_length/mean"), int | float)]
        return {"mean": fmean(means) if means else None}

    return Lengths.parse({kind: seen(kind) | {"max": length.max} for kind, length in job.lengths}, str(folder))
