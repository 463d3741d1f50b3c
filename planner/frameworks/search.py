"""Finds the fastest plan that a framework can express, and that leaves the job's margin of memory free.

Its space is small: a way to pool the roles, a size for each pool, and one layout in each. Candidates are tried in the
order of a lower bound on their step, until the bound passes the best. Each is written as the framework's settings and
read back before it is priced, so that whatever is found can be exported.
"""

import heapq
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, product

from realplan.planner.cost.profile.discovery import ProfileSource, profile_for
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.pools import Pool, meshes_of, role_in
from realplan.planner.frameworks.dialects.rollout import GENERATE, EngineMemory
from realplan.planner.frameworks.export import changed_experiment, job_for, read_back, with_keys, written
from realplan.planner.frameworks.layouts import PoolLayout, PoolLayouts
from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.io.documents import Document
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.search_summary import MarginCost, SearchSummary
from realplan.planner.report.terminal import seconds
from realplan.planner.search.margin import describe_tight_fit
from realplan.planner.search.mcmc.chains import SearchBudget
from realplan.planner.spec.call_entry import PARTS, CallEntry, Part
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options, Placement

# The search ends once no untried candidate can be this much faster, or after this many in a row have gained nothing.
_NEAR_ENOUGH, _PATIENCE = 0.005, 150
# While nothing fits, it tries at most this many, and at least this many even when time is up.
_PATIENCE_FOR_A_FIT, _LEAST_TRIED = 1500, 50
# To see what the margin costs, so many candidates of two kinds are tried again without it.
_RETRIED = 4
# Pools grow in steps of about this share of the cluster.
_SIZE_STEPS = 16
_OFFLOADS: tuple[tuple[Part, ...], ...] = ((), ("gradients", "optimizer"), PARTS)
_OPTIONS = ("micro_batch_tokens", "micro_batch_sequences", "recompute", "kv_cache_gib")
_GENEROUS_FRACTION, _LARGEST_FRACTION = 0.8, 0.9


@dataclass(frozen=True)
class _Candidate:
    """Stands for one way to pool the roles, with a layout for each pool.

    `picks` index `choices`, which have a list for each group of roles, the fastest first.
    """

    job: Job
    meshes: dict[str, range]
    choices: list[list[PoolLayout]]
    picks: tuple[int, ...]

    @property
    def picked(self) -> list[PoolLayout]:
        return [choices[pick] for choices, pick in zip(self.choices, self.picks, strict=True)]

    @property
    def bound_s(self) -> float:
        """Bound the step of these layouts from below, under the options that the search tries."""
        return self._step_s({name: s for choice in self.picked for name, s in choice.alone_s.items()})

    @property
    def floor_s(self) -> float:
        """Bound the step of every plan with these pools that fits, whatever its layouts and options."""
        return self._step_s(
            {name: min(each.floor_s[name] for each in group) for group in self.choices for name in group[0].floor_s}
        )

    def _step_s(self, times_s: dict[str, float]) -> float:
        """Return the time of the busiest pool, or without staleness that of the longest chain of calls."""
        flow = self.job.dataflow
        busy_s = dict.fromkeys(self.meshes.values(), 0.0)
        ends_s: dict[str, float] = {}
        for call in flow.calls:
            busy_s[self.meshes[role_in(call)]] += times_s[call.name]
            ends_s[call.name] = times_s[call.name] + max((ends_s[a] for a in flow.ancestors[call.name]), default=0)
        return max(*busy_s.values(), ends_s["actor_train"] / (1 + self.job.training.staleness))

    def successors(self) -> Iterator["_Candidate"]:
        """Yield the candidates with the next slower layout in one pool.

        Each combination is reached once: only the last group that has moved, and those after it, move on.
        """
        moved = max((index for index, pick in enumerate(self.picks) if pick), default=0)
        for index in range(moved, len(self.picks)):
            if self.picks[index] + 1 < len(self.choices[index]):
                yield replace(self, picks=(*self.picks[:index], self.picks[index] + 1, *self.picks[index + 1 :]))


def correction_for(dialect: Dialect, job: Job, named: ProfileSource | None) -> Profile | None:
    """Return the profile that prices a search for this framework, which only one of its logs can give."""
    profile = profile_for(job_for(dialect, job), named)
    if named is not None and profile and not profile.logged:
        raise InputError(
            "--profile times realplan's own layers, which say little about a framework's; remove it, "
            f"or give one that 'realplan diagnose --out' made from a log of {dialect.title}"
        )
    return profile if profile and profile.logged else None


def search_for(
    dialect: Dialect, job: Job, budget: SearchBudget, status: Status = no_status, profile: Profile | None = None
) -> tuple[Plan, SearchSummary]:
    dialect = dialect.of(job)
    job, started = job_for(dialect, job), time.monotonic()
    status(f"Pricing the layouts that {dialect.title} has")
    search, order = _Search(dialect, profile), count()
    queue = [
        (each.bound_s, next(order), each) for variant in _variants(dialect, job) for each in search.starts(variant)
    ]
    heapq.heapify(queue)
    bound_s = min((candidate.floor_s for *_, candidate in queue), default=math.inf)
    best, best_s, idle, interrupted, margin = None, math.inf, 0, False, None
    try:
        while queue and queue[0][0] < best_s * (1 - _NEAR_ENOUGH):
            is_spent = search.evaluated >= budget.proposals if budget.proposals else time.monotonic() > budget.deadline
            if best and (is_spent or idle >= _PATIENCE):
                break
            is_late = is_spent and not budget.proposals and idle >= _LEAST_TRIED
            if idle >= _PATIENCE_FOR_A_FIT or (is_late and search.tight_fit):
                raise search.failure(job)
            if is_late:
                raise DoesNotFitError(
                    f"{job.origin.label}: none of the {idle} plans tried for {dialect.title} before --minutes ran out "
                    f"fits on {job.cluster}; give it more minutes, or more devices"
                )
            candidate, idle = heapq.heappop(queue)[2], idle + 1
            for following in candidate.successors():
                heapq.heappush(queue, (following.bound_s, next(order), following))
            if (plan := search.realised(candidate)) and plan.predict().step_s < best_s:
                best, best_s, idle = plan, plan.predict().step_s, 0
                status(f"Searching for {dialect.title}: best step {seconds(best_s)}")
        if best and job.cluster.memory_margin:
            margin = MarginCost(job.cluster.memory_margin, best_s, search.best_without_margin_s(best_s))
    except KeyboardInterrupt:
        if not best:
            raise
        interrupted = True
    if not best:
        raise search.failure(job)
    search_s = time.monotonic() - started
    return best, SearchSummary(min(bound_s, best_s), search.evaluated, search_s, {}, interrupted, margin=margin)


def _variants(dialect: Dialect, job: Job) -> Iterator[Job]:
    fixed: Document = {"pool_nodes": {}, "shard_devices": None, "expert_tp": 1 if job.shapes["actor"].experts else None}
    for variant in dialect.variants:
        yield with_keys(job, framework=section_of(job).model_copy(update=fixed | variant))


@dataclass
class _Search:
    dialect: Dialect
    profile: Profile | None
    evaluated: int = 0
    violation: str | None = None
    shortfall: str | None = None
    # The smallest plan that fits, of those that do not leave the margin.
    tight_fit: Prediction | None = None
    _seen: set[str] = field(default_factory=set)
    _tried: list[tuple[float, _Candidate]] = field(default_factory=list)

    def starts(self, job: Job) -> Iterator[_Candidate]:
        roles = {role_in(call) for call in job.dataflow.calls}
        groupings = {
            tuple(kept for group in grouping if (kept := tuple(role for role in group if role in roles))): None
            for grouping in self.dialect.groupings(job)
        }
        sizes_in_use = {size for grouping in groupings for sizes in _splits(job, len(grouping)) for size in sizes}
        layouts, node = PoolLayouts(self.dialect, job, sizes_in_use, self.profile), job.cluster.devices_per_node
        for grouping in groupings:
            for sizes in _splits(job, len(grouping)):
                pools = [Pool(group, size, -(-size // node)) for group, size in zip(grouping, sizes, strict=True)]
                meshes = meshes_of(pools, node)
                served = [(role,) for role in self.dialect.served_roles if role in roles]
                rest = (tuple(role for role in group if (role,) not in served) for group in grouping)
                choices = [
                    layouts.fastest_first(group, len(meshes[group[0]])) for group in (*served, *filter(None, rest))
                ]
                if all(choices) and max(mesh.stop for mesh in meshes.values()) <= job.cluster.devices:
                    yield _Candidate(job, meshes, choices, (0,) * len(choices))

    def realised(self, candidate: _Candidate) -> Plan | None:
        """Return the fastest way to run these layouts. More is offloaded only while memory holds a call back."""
        best: Plan | None = None
        job, alone_s = candidate.job, sum(sum(choice.alone_s.values()) for choice in candidate.picked)
        for offload in _OFFLOADS:
            placements = {
                call.name: _outline(job, call, choice.of_call(call.name, candidate.meshes[role_in(call)]), offload)
                for choice in candidate.picked
                for call in map(job.dataflow.__getitem__, choice.alone_s)
            }
            if plan := self._with_options(job, placements):
                best = plan if not best or plan.predict().step_s < best.predict().step_s else best
                if sum(call.time_s for call in plan.predict().calls.values()) < alone_s * (1 + _NEAR_ENOUGH):
                    break
        self._tried.append((best.predict().step_s if best else math.inf, candidate))
        return best

    def best_without_margin_s(self, best_s: float) -> float:
        """Return the best step where devices may be filled, of the fastest few candidates and the most promising."""
        fastest = sorted(self._tried, key=lambda tried: tried[0])[:_RETRIED]
        promising = sorted(self._tried, key=lambda tried: tried[1].bound_s)[:_RETRIED]
        again = _Search(self.dialect, self.profile)
        for _, candidate in (*fastest, *promising):
            cluster = candidate.job.cluster.model_copy(update={"memory_margin": 0.0})
            if plan := again.realised(replace(candidate, job=with_keys(candidate.job, cluster=cluster))):
                best_s = min(best_s, plan.predict().step_s)
        return best_s

    def _with_options(self, job: Job, placements: dict[str, Placement]) -> Plan | None:
        """First learn what the framework makes of the layouts, then choose the budgets that fit beside that."""
        outline = self._read_back(job, placements)
        if not outline or (key := repr((outline.entries, outline.job.framework))) in self._seen:
            return None
        self._seen.add(key)
        self.evaluated += 1
        pins = {name: job.pin.get(name) or CallEntry() for name in outline.entries}
        entries = {
            name: entry.model_copy(update={option: getattr(pins[name], option) for option in _OPTIONS})
            for name, entry in outline.entries.items()
        }
        completed = Plan(outline.job, entries, profile=self.profile)
        chosen = dict(completed.calls)
        rollout = chosen[GENERATE]
        engine = EngineMemory(outline.job, rollout.to_entry())
        for fraction in _fractions(completed, engine):
            cache_gib = pins[GENERATE].kv_cache_gib or max(engine.cache(fraction), engine.least_cache)
            chosen[GENERATE] = replace(rollout, options=replace(rollout.options, kv_cache_gib=cache_gib))
            reading = self._read_back(outline.job, chosen)
            if not reading or not reading.plan or not _keeps_pins(reading.plan):
                return None
            predicted = reading.plan.predict()
            if reading.notes.starved or not predicted.fits:
                self.shortfall = reading.notes.starved or predicted.shortfall()
            elif predicted.leaves_margin:
                return reading.plan
            elif not self.tight_fit or predicted.peak_memory_gib < self.tight_fit.peak_memory_gib:
                self.tight_fit = predicted
            if predicted.calls["actor_train"].peak_memory_gib > engine.device:
                break
        return None

    def _read_back(self, job: Job, placements: dict[str, Placement]) -> Reading | None:
        reading = read_back(self.dialect, job, written(self.dialect, job, placements), self.profile)
        if change := changed_experiment(job, reading.job):
            raise InputError(f"{job.origin.label}: {self.dialect.title} cannot run this job: {change}")
        self.violation = next(iter(reading.notes.violations), self.violation)
        return None if reading.notes.violations else reading

    def failure(self, job: Job) -> InputError:
        opening = f"{job.origin.label}: no plan that {self.dialect.title} can express"
        more = f"--set cluster.nodes={2 * job.cluster.nodes}"
        if self.tight_fit:
            return DoesNotFitError(
                f"{job.origin.label}: for {self.dialect.title} on {job.cluster}, "
                f"{describe_tight_fit(self.tight_fit)}. To keep the margin, try more devices: {more}"
            )
        if self.violation and not self.shortfall:
            return InputError(f"{opening} is valid on {job.cluster}; in the last, {self.violation}")
        detail = f" In the last one tried, {self.shortfall}." if self.shortfall else ""
        pins = " and keeps the pins" if job.pin else ""
        return DoesNotFitError(f"{opening} fits on {job.cluster}{pins}.{detail} Try more: {more}")


def _fractions(plan: Plan, engine: EngineMemory) -> list[float]:
    """Return round fractions of the device to try for the rollout engine, the best first.

    Memory that nothing else wants goes to the cache, for unusually long responses.
    """
    needed = min(engine.fraction(plan.calls[GENERATE].options.kv_cache_gib or 0), _LARGEST_FRACTION)
    fullest = min(_LARGEST_FRACTION, 1 - plan.job.cluster.memory_margin)
    spare = fullest - plan.predict().calls[GENERATE].peak_memory_gib / engine.device
    generous = math.floor(10 * min(needed + spare, _GENEROUS_FRACTION)) / 10
    near = dict.fromkeys((math.ceil(100 * needed) / 100, math.floor(100 * needed) / 100))
    return [generous, *near] if generous > needed else list(near)


def _splits(job: Job, pools: int) -> Iterator[tuple[int, ...]]:
    """Yield pool sizes that use every device: parts of one node, or whole nodes."""
    devices, node = job.cluster.devices, job.cluster.devices_per_node
    step = max(1, devices // _SIZE_STEPS)
    sizes = [size for size in range(1, min(node, devices)) if size >= step]
    sizes += range(node * max(1, step // node), devices, node * max(1, step // node))
    for first in product(sizes, repeat=pools - 1):
        if (last := devices - sum(first)) > 0 and (last < node or last % node == 0):
            yield (*first, last)


def _outline(job: Job, call: Call, layout: Layout, offload: tuple[Part, ...]) -> Placement:
    """Return a placement without budgets. `offload` is the trainers'; where it has any part, frozen weights go too."""
    if call.verb == "train":
        return Placement(layout, Options(sequence_parallel=layout.tp > 1), offload)
    return Placement(layout, offload=PARTS[:1] if offload and not job.dataflow.trainer(call.model) else ())


def _keeps_pins(plan: Plan) -> bool:
    for name, pin in plan.job.pin.items():
        if name in plan.calls:
            placement = plan.calls[name]
            found = dict(placement.to_entry()) | {"engine": placement.layout.engine, "offload": placement.offload}
            found |= {"ep": placement.layout.ep, "cp": placement.layout.cp}
            wanted = dict(pin) | {"offload": None if pin.offload is None else pin.offloaded(plan.job.dataflow[name])}
            if any(value is not None and found[key] not in (value, None) for key, value in wanted.items()):
                return False
    return True
