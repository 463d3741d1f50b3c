"""Corrects a profile from a finished run: the lengths that it saw, and what its calls took. It needs no torch."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from realplan.planner.cost.profile import PROFILE_FORMAT, ModelTables, Observed, Profile, Slowdown
from realplan.planner.plan import Plan, load_plan
from realplan.planner.report.measured import call_times_s, metric_of, plan_of_run
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Lengths


def learn_from_run(folder: Path, earlier: Profile | None) -> Profile:
    """`earlier`'s tables are kept, and what it had learned from other runs is replaced."""
    plan = load_plan(plan_of_run(folder))
    job, measured_s = plan.job, call_times_s(folder)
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


def _of_the_preset(job: Job) -> Profile:
    models = tuple(ModelTables(shape=shape, tables=()) for shape in dict.fromkeys(job.shapes.values()))
    device = job.cluster.device_name
    return Profile(format=PROFILE_FORMAT, device=device, dtype=job.dtype, hardware=device, models=models, links=())


def _lengths(folder: Path, job: Job) -> Lengths:
    """Under the job's caps, which still bound memory. A run that generates nothing records only mean lengths."""

    def seen(kind: str) -> dict[str, object]:
        if job.dataflow.generator:
            return {"file": str((folder / "rollouts.jsonl").resolve())}
        means = metric_of(folder, f"{kind}_length/mean")
        return {"mean": fmean(means) if means else None}

    return Lengths.parse({kind: seen(kind) | {"max": length.max} for kind, length in job.lengths}, str(folder))
