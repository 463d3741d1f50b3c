"""Searches at each value of some job keys, and also for the best plan that never reallocates."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.discovery import ProfileSource, profile_for
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.io.documents import parse_yaml
from realplan.planner.plan import Plan, view_of
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.sweep import Point, Sweep
from realplan.planner.search.best_plan import best_plan
from realplan.planner.search.fusion.fuse import is_pinned, with_fusion
from realplan.planner.search.margin import describe_tight_fit
from realplan.planner.search.search import budget_of, warn_of_limits
from realplan.planner.search.space.space import Space
from realplan.planner.spec.job import Job
from realplan.planner.spec.plan_file import Source, load_job

logger = logging.getLogger("realplan")

MAX_POINTS = 256
# The keys that gains are shown for, each with the value that turns it off.
_LEVERS = {"training.partial_rollout_tokens": None, "speculation": None, "speculation.acceptance": None}
_STALENESS = "training.staleness"


class Found(NamedTuple):
    """Holds the search's result at one point. Each is None where no such plan leaves the job's margin free."""

    plan: Plan | None = None
    lower_bound_s: float | None = None
    static_s: float | None = None
    # Whether there is no plan, though one would fit without the margin.
    lacks_margin: bool = False


class Target:
    """Searches a sweep's points for realplan's own runtime. `frameworks/target.py` does so for the others."""

    def job_for(self, job: Job) -> Job:
        """Return the job as this target would run it."""
        return job

    def profile_for(self, job: Job, named: ProfileSource | None) -> Profile | None:
        return profile_for(job, named)

    def search(self, job: Job, profile: Profile | None, minutes: float, seed: int) -> Found:
        space = Space.with_fsdp(CostModel(job, profile))
        nearest = best_plan(space, job, profile, budget_of(minutes, None, seed), no_status)
        if _if_it_fits(nearest) and is_pinned(job):
            nearest = with_fusion(nearest, space.executable(), seed)
        free = _if_it_fits(nearest)
        static = _if_it_fits(best_plan(space, job, profile, budget_of(minutes, None, seed), no_status, static=True))
        plans = filter(None, (free, None if is_pinned(job) else static))
        best = min(plans, key=lambda plan: plan.predict().step_s, default=None)
        if lacks_margin := not best and nearest.predict().fits:
            logger.warning("On %s, %s.", job.cluster, describe_tight_fit(nearest.predict()))
        return Found(
            best,
            free.search.lower_bound_s if free and free.search else None,
            static.predict().step_s if static else None,
            lacks_margin,
        )


def sweep(
    source: Job | Source,
    axes: Sequence[str] | Mapping[str, Iterable[object]],
    overrides: Iterable[str] = (),
    profile: ProfileSource | None = None,
    minutes: float = 10,
    seed: int = 0,
    status: Status = no_status,
    deadline_hours: float | None = None,
    target: Target | None = None,
) -> Sweep:
    """Search at every point.

    `axes` maps keys to values, or lists `KEY=V1,V2,...`. Several span a grid. `minutes` limits each search.
    """
    budget_of(minutes, None, seed)
    settings, target = _grid(axes), target or Target()
    if isinstance(source, Job):
        source = {"job": source, "calls": {}}
    # Each point's gain needs its plain setting, which is searched too if the sweep does not list it.
    count, plain = len(settings), [_without_levers(setting) for setting in settings]
    settings += [each for index, each in enumerate(plain) if each and each not in settings + plain[:index]]
    # Every point is checked before the first is searched.
    assignments = ([f"{key}={json.dumps(value)}" for key, value in setting.items()] for setting in settings)
    with _each_notice_once():
        jobs = [target.job_for(load_job(source, [*overrides, *each])) for each in assignments]
    if deadline_hours is not None:
        _check_deadline(deadline_hours, jobs)
    profiles = [_yielding_to(settings[0], target.profile_for(job, profile)) for job in jobs]
    if not jobs[0].framework:
        warn_of_limits(jobs[0], profiles[0])

    points: list[Point] = []
    refusals: dict[int, InputError] = {}
    for number, (setting, job, its_profile) in enumerate(zip(settings, jobs, profiles, strict=True), start=1):
        status(f"Sweeping: point {number} of {len(jobs)}")
        try:
            found = target.search(job, its_profile, minutes, seed)
        except InputError as error:
            found, refusals[number] = Found(), error
        points.append(_point(setting, job, found))
    if len(refusals) == len(jobs):
        raise refusals[1]
    for number, refusal in refusals.items():
        logger.warning("No plan at point %d: %s.", number, refusal)
    plain_s = [points[settings.index(each)].step_s if each else None for each in plain]
    listed = (replace(point, plain_s=step_s) for point, step_s in zip(points[:count], plain_s, strict=True))
    return Sweep(tuple(settings[0]), tuple(listed), deadline_hours)


def _without_levers(setting: dict[str, object]) -> dict[str, object] | None:
    """Return the setting with its levers off, if it sweeps any. Staleness that is swept beside them counts as one."""
    off = _LEVERS | {_STALENESS: 0}
    return {key: off.get(key, value) for key, value in setting.items()} if setting.keys() & _LEVERS else None


def _yielding_to(keys: Iterable[str], profile: Profile | None) -> Profile | None:
    """Return the profile without a share that is swept, which it would otherwise put in the place of those values."""
    owners = {"acceptance": "speculation", "kept_share": "algorithm.dynamic_sampling.kept_share"}
    owners["turn_time"] = "environment.time_per_turn_s"
    swept = {share: None for share, owner in owners.items() if any(key.startswith(owner) for key in keys)}
    if not (swept and profile and profile.observed):
        return profile
    return profile.model_copy(update={"observed": profile.observed.model_copy(update=swept)})


def _grid(axes: Sequence[str] | Mapping[str, Iterable[object]]) -> list[dict[str, object]]:
    """Return the keys' values at each point."""
    values = _listed(axes) if isinstance(axes, Mapping) else dict(map(_axis, axes))
    if len(values) < len(axes):
        raise InputError("a key to sweep is given twice; list all its values in one KEY=V1,V2,...")
    if (count := math.prod(map(len, values.values()))) > MAX_POINTS:
        raise InputError(f"a sweep of {count:,} points exceeds the limit of {MAX_POINTS}")
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


@contextmanager
def _each_notice_once() -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return len(said) > count

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _check_deadline(hours: float, jobs: Sequence[Job]) -> None:
    if not (isinstance(hours, Real) and 0 < hours < math.inf):
        raise InputError(f"the deadline must be a number of hours above 0, not {hours!r}")
    if not all(job.training.steps for job in jobs):
        advice = "in place of training.epochs" if jobs[0].training.epochs else "as in --set training.steps=500"
        raise InputError(f"{jobs[0].origin.label}: a deadline needs the run's length; give training.steps, {advice}")


def _point(setting: dict[str, object], job: Job, found: Found) -> Point:
    view = view_of(found.plan) if found.plan else None
    # A profile may have replaced the job's lengths.
    tokens = max(call.sequences for call in job.dataflow.calls) * (view.job if view else job).lengths.mean
    step_s = view.prediction.step_s if view else None
    devices = job.cluster.devices
    return Point(setting, devices, tokens, step_s, found.lower_bound_s, found.static_s, view, found.lacks_margin)


def _if_it_fits(plan: Plan) -> Plan | None:
    if plan.search and plan.search.interrupted:
        raise KeyboardInterrupt
    return plan if plan.predict().leaves_margin else None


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
