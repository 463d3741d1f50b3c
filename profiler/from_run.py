"""Corrects a profile from the folder of a run. It needs no torch."""

import logging
from collections import Counter
from pathlib import Path
from statistics import fmean

from realplan.planner.correction import corrected_profile, lengths_of
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.plan import load_plan
from realplan.planner.report.measured import plan_of_run, read_trace
from realplan.planner.report.run_files import lines_from, values_of
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Lengths

logger = logging.getLogger("realplan")


def learn_from_run(folder: Path, earlier: Profile | None) -> Profile:
    """Correct a profile from a run's steps under its last plan. `earlier` keeps its tables, and not its corrections."""
    plan = load_plan(plan_of_run(folder))
    job, (first_step, calls_s, rollouts) = plan.job, read_trace(folder)
    base = earlier or plan.profile
    if base and (mismatch := base.mismatch(job)):
        raise InputError(f"{base.path}: says nothing about the run in {folder}: {mismatch}; choose another --out")
    if not calls_s.keys() >= set(job.dataflow.names):
        raise InputError(f"{folder}: has no finished step to learn from since it began, resumed or switched plans")
    if job.training.partial_rollout_tokens:
        first_step = max(first_step, rollouts.settled_step)
    if caveat := rollouts.start_up_caveat(job):
        logger.warning("%s", caveat)
    return corrected_profile(plan, base, _lengths(folder, job, first_step), calls_s, rollouts)


def _lengths(folder: Path, job: Job, first_step: int) -> Lengths:
    """Return the lengths that the run saw. One that generates nothing has recorded only their means."""
    if job.dataflow.generator:
        path = folder / "rollouts.jsonl"
        seen = {kind: Counter[int]() for kind in job.lengths.parts}
        for line in lines_from(path, first_step):
            for kind, counts in seen.items():
                if isinstance(tokens := line.get(f"{kind}_tokens"), int):
                    counts[tokens] += 1
        if not all(seen.values()):
            raise InputError(f"{path}: holds no lengths from step {first_step} on")
        return lengths_of(job, seen)
    means = {kind: values_of(folder / "metrics.jsonl", first_step, f"{kind}_length/mean") for kind in job.lengths.parts}
    kinds = {
        kind: {"mean": fmean(means[kind]) if means[kind] else None, "max": length.max}
        for kind, length in job.lengths.parts.items()
    }
    return Lengths.parse(kinds, str(folder))
