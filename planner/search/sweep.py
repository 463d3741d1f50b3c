"""Searches at each value of some job keys, and also for the best plan that never reallocates."""

import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.discovery import ProfileSource, profile_for
from realplan.planner.errors import InputError
from realplan.planner.io.documents import parse_yaml
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.sweep import Point, Sweep
from realplan.planner.search.fusion.fuse import is_pinned, with_fusion
from realplan.planner.search.search import best_plan, budget_of, warn_of_limits
from realplan.planner.search.space.space import Space
from realplan.planner.spec.job import Job
from realplan.planner.spec.plan_file import Source, load_job

logger = logging.getLogger("realplan")

MAX_POINTS = 256


def sweep(
    source: Job | Source,
    axes: Sequence[str] | Mapping[str, Iterable[object]],
    overrides: Iterable[str] = (),
    profile: ProfileSource | None = None,
    minutes: float = 10,
    seed: int = 0,
    status: Status = no_status,
) -> Sweep:
    """Search at every point.

    `axes` maps keys to values, or lists `KEY=V1,V2,...`. Several span a grid. `minutes` limits each search.
    """
    budget_of(minutes, None, seed)
    values = _listed(axes) if isinstance(axes, Mapping) else dict(map(_axis, axes))
    if len(values) < len(axes):
        raise InputError("a key to sweep is given twice; list all its values in one KEY=V1,V2,...")
    if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
        raise InputError(f"a sweep of {count:,} points exceeds the limit of {MAX_POINTS}")
    settings = [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    if isinstance(source, Job):
        source = {"job": source, "calls": {}}
    # Every point is checked before the first is searched.
    jobs = [load_job(source, [*overrides, *(f"{k}={json.dumps(v)}" for k, v in each.items())]) for each in settings]
    profiles = [profile_for(job, profile) for job in jobs]
    warn_of_limits(jobs[0], profiles[0])

    points: list[Point] = []
    for setting, job, found in zip(settings, jobs, profiles, strict=True):
        status(f"Sweeping: point {len(points) + 1} of {count}")
        space = Space.with_fsdp(CostModel(job, found))
        free, static = (
            _if_it_fits(best_plan(space, job, found, budget_of(minutes, None, seed), no_status, static))
            for static in (False, True)
        )
        if free and is_pinned(job):
            try:
                free = _if_it_fits(with_fusion(free, space.executable(), seed))
            except InputError as error:
                logger.warning("No plan at point %d: %s.", len(points) + 1, error)
                free = None
        plan = min(
            filter(None, (free, None if is_pinned(job) else static)),
            key=lambda plan: plan.predict().step_s,
            default=None,
        )
        tokens = max(call.sequences for call in job.dataflow.calls) * space.job.lengths.mean
        bound_s = free.search.lower_bound_s if free and free.search else None
        times_s = [each.predict().step_s if each else None for each in (plan, static)]
        points.append(Point(setting, job.cluster.devices, tokens, times_s[0], bound_s, times_s[1]))
    return Sweep(tuple(values), tuple(points))


def _if_it_fits(plan: Plan) -> Plan | None:
    if plan.search and plan.search.interrupted:
        raise KeyboardInterrupt
    return plan if plan.predict().fits else None


def _listed(axes: Mapping[str, Iterable[object]]) -> dict[str, list[object]]:
    """Return each key's values as plain ones, which numpy's are not."""
    listed = {}
    for key, values in axes.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        listed[key] = json.loads(json.dumps([*values], default=_plain)) if is_list else []
    if not listed or not all(listed.values()):
        raise InputError("sweep: give each key a list of values, as in {'cluster.nodes': [2, 4, 8]}")
    return listed


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else str(value)


def _axis(text: str) -> tuple[str, list[object]]:
    key, equals, listed = text.partition("=")
    values = parse_yaml(f"[{listed}]", text) if equals else None
    if not values or not isinstance(values, list):
        raise InputError(f"{text}: write KEY=V1,V2,..., as in cluster.nodes=2,4,8")
    return key.strip(), values
