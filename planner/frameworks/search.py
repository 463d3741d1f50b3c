"""Finds the fastest plan that a framework can express, and that leaves the job's margin of memory free.

Its space is small: the engines, a way to pool the roles, a size for each pool, and one layout in each.
Candidates are tried in the order of a lower bound on their step, until the bound passes the best. Single changes to the
best one's settings then find what that space lacks.
"""

import heapq
import math
import operator
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count, product, starmap

from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import section_of, with_keys
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.export import job_for
from realplan.planner.frameworks.lora import training_engines
from realplan.planner.frameworks.rollout_options import foreign_options
from realplan.planner.frameworks.round_trip import uneven_updates
from realplan.planner.frameworks.searching.budgets import Budgets
from realplan.planner.frameworks.searching.candidates import Candidate, Pools
from realplan.planner.frameworks.searching.polish import Polisher
from realplan.planner.frameworks.searching.start import Start
from realplan.planner.frameworks.searching.trials import NEAR_ENOUGH, Trials, engines_of, keeps_pins
from realplan.planner.io.documents import Document
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.search_summary import LEAST_ENGINE_GAIN, MarginCost, SearchSummary, Starting
from realplan.planner.report.source import engine_priced_as_vllm
from realplan.planner.report.terminal import listed, seconds
from realplan.planner.search.mcmc.chains import SearchBudget
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.spec.framework import Framework, SourceConfig
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engines

# The search with a pair of engines ends after this many candidates in a row have gained nothing.
_PATIENCE = 150
# While nothing fits, it tries at most this many, and at least this many even when time is up.
_PATIENCE_FOR_A_FIT, _LEAST_TRIED = 1500, 50
# To see what the margin costs, so many candidates of two kinds are tried again without it.
_RETRIED = 4
# Single changes are tried on a plan that takes at most so many times as long as the best.
_REACH = 1.05
# Of two nearly equal plans, the one with the framework's usual rollout engine wins.
_UNUSUAL_ROLLOUT = 1.005
# What a config chooses about the engines, and a search may choose otherwise.
_CHOICES = (
    "chunked_logits",
    "padded_micro_batches",
    "rollout_sleeps",
    "cuda_graphs",
    "cuda_graph_sequences",
    "running_sequences",
    "concurrent_prompts",
    "replica_prompts",
    "summons_whole_model",
)


def search_for(
    dialect: Dialect,
    job: Job,
    budget: SearchBudget,
    status: Status = no_status,
    profile: Profile | None = None,
    start: Start | None = None,
) -> tuple[Plan, SearchSummary]:
    dialect = dialect.of(job)
    job, started = job_for(dialect, job), time.monotonic()
    foreign = chain(_foreign_engines(dialect, job), foreign_options(dialect, job.pin, "pin."))
    if reason := uneven_updates(job) or next(foreign, None):
        raise InputError(f"{job.origin.label}: {dialect.title} cannot run this job: {reason}")
    status(f"Pricing the layouts that {dialect.title} has")
    search = _Search(Trials(dialect, profile), job, budget, status, start)
    interrupted, margin = False, None
    try:
        search.run()
        if search.best and job.cluster.memory_margin:
            margin = search.margin_cost()
    except KeyboardInterrupt:
        if not search.best:
            raise
        interrupted = True
    if not search.best:
        raise search.trials.failure(job)
    bound_s, search_s = min(search.floor_s, *map(_step_s, search.best.values())), time.monotonic() - started
    evaluated, starting = search.trials.evaluated, search.starting()
    return search.chosen, SearchSummary(bound_s, evaluated, search_s, {}, interrupted, margin=margin, start=starting)


def _foreign_engines(dialect: Dialect, job: Job) -> Iterator[str]:
    for call in job.dataflow.calls:
        engines = dialect.rollout_engines if call.verb == "generate" else training_engines(dialect, job)
        if (pinned := pin_of(job, call).engine) and pinned not in engines and call.model not in dialect.served_roles:
            yield f"pin.{call.name}.engine is {pinned}, and it has only {listed([*engines])}"


@dataclass
class _Search:
    trials: Trials
    job: Job
    budget: SearchBudget
    status: Status
    start: Start | None
    # The best plan so far with each pair of engines.
    best: dict[Engines, Plan] = field(default_factory=dict)
    # It stays 0 until all layouts are priced.
    floor_s: float = 0.0
    _tried: list[tuple[float, Engines, Candidate]] = field(default_factory=list)

    def __post_init__(self) -> None:
        # A config's rollout engine may not start, which its plan does not show.
        self._start_starves = bool(self.job.source and self.job.source.starved)
        self.job = _without_starving(self.job)
        given = section_of(self.job).model_fields_set
        self._held = (self.start.held if self.start else given) & {*_CHOICES}
        self._own = self.start.engines(self.job) if self.start else None
        self._first = self.start.plan(self.job, self.trials.profile) if self.start else None
        if not pin_of(self.job, self.job.dataflow[GENERATE]).devices:
            self.trials.start = self._first
        self._budgets, self._polisher = Budgets(self.trials), Polisher(self.trials, self._held, self._is_spent)

    @property
    def chosen(self) -> Plan:
        return min(self.best.values(), key=lambda plan: _step_s(plan) * self._handicap(engines_of(plan)))

    def _handicap(self, engines: Engines) -> float:
        """Return the factor by which these engines must beat the start's, or else the framework's usual ones."""
        if self._own:
            return (1 - LEAST_ENGINE_GAIN) ** -sum(map(operator.ne, engines, self._own))
        return 1.0 if engines.rollout == self.trials.dialect.rollout_engines[0] else _UNUSUAL_ROLLOUT

    def run(self) -> None:
        dialect = self.trials.dialect
        if self._first:
            self._begin_at(self._first)
        pools = [Pools(dialect, job, self.trials.profile) for job in self._variants()]
        firsts = {
            engines: [candidate for each in pools for candidate in each.first_candidates(engines)]
            for engines in starmap(Engines, product(training_engines(dialect, self.job), dialect.rollout_engines))
        }
        self.floor_s = min((each.floor_s for group in firsts.values() for each in group), default=math.inf)
        least_s = {engines: min(each.bound_s for each in group) for engines, group in firsts.items() if group}
        # The start's engines go first, so that no other's plan cuts their search short.
        for engines in sorted(least_s, key=lambda each: (each != self._own, least_s[each] * self._handicap(each))):
            if plan := self._best_candidate(engines, firsts[engines]):
                self._polish(plan)

    def _begin_at(self, first: Plan) -> None:
        reading = self.trials.as_exported(self.job, first.calls)
        self.trials.tolerated = reading.notes.side_effects
        if self.trials.accepts(reading) and reading.plan and keeps_pins(reading.plan) and self.trials.has_room(reading):
            self._polish(reading.plan)

    def _variants(self) -> Iterator[Job]:
        section, has_experts = section_of(self.job), bool(self.job.shapes["actor"].experts)
        fixed: Document = {"pool_nodes": {}, "shard_devices": None, "expert_tp": 1 if has_experts else None}
        usual = {key: Framework.model_fields[key].default for key in _CHOICES}
        held = {key: getattr(section, key) for key in self._held}
        for variant in self.trials.dialect.variants:
            yield with_keys(self.job, framework=section.model_copy(update=fixed | usual | variant | held))

    def _best_candidate(self, engines: Engines, firsts: list[Candidate]) -> Plan | None:
        """Return the best candidate with these engines, unless even single changes could hardly make it win."""
        order, best, idle = count(), None, 0
        queue = sorted((each.bound_s, next(order), each) for each in firsts)
        best_s = _step_s(self.chosen) * self._handicap(engines_of(self.chosen)) * _REACH if self.best else math.inf
        best_s /= self._handicap(engines)
        while queue and queue[0][0] < best_s * (1 - NEAR_ENOUGH) and not self._gives_up(idle):
            candidate, idle = heapq.heappop(queue)[2], idle + 1
            for following in candidate.successors():
                heapq.heappush(queue, (following.bound_s, next(order), following))
            plan = self._budgets.realised(candidate)
            self._tried.append((_step_s(plan) if plan else math.inf, engines, candidate))
            if plan and _step_s(plan) < best_s:
                best, best_s, idle = plan, _step_s(plan), 0
                self._keep(plan)
        return best

    def _gives_up(self, idle: int) -> bool:
        if self.best:
            return self._is_spent() or idle >= _PATIENCE
        is_late = not self.budget.proposals and self._is_spent() and idle >= _LEAST_TRIED
        if is_late and not self.trials.tight_fit:
            raise DoesNotFitError(
                f"{self.job.origin.label}: none of the {len(self._tried)} plans tried for {self.trials.dialect.title} "
                f"before --minutes ran out fits on {self.job.cluster}; give it more minutes, or more devices"
            )
        return is_late or idle >= _PATIENCE_FOR_A_FIT

    def _is_spent(self) -> bool:
        budget = self.budget
        return self.trials.evaluated >= budget.proposals if budget.proposals else time.monotonic() > budget.deadline

    def _polish(self, plan: Plan) -> None:
        self._keep(plan)
        for better in self._polisher.improvements(plan):
            self._keep(better)

    def _keep(self, plan: Plan) -> None:
        rival = self.best.setdefault(engines_of(plan), plan)
        self.best[engines_of(plan)] = min(rival, plan, key=_step_s)
        self.status(f"Searching for {self.trials.dialect.title}: best step {seconds(_step_s(self.chosen))}")

    def margin_cost(self) -> MarginCost:
        """Find the best step where devices may be filled, from the fastest few candidates and the most promising."""
        chosen, trials = self.chosen, self.trials
        again = Budgets(Trials(trials.dialect, trials.profile, start=trials.start))
        tried = [(step_s, each) for step_s, engines, each in self._tried if engines == engines_of(chosen)]
        fastest = sorted(tried, key=lambda pair: pair[0])[:_RETRIED]
        promising = sorted(tried, key=lambda pair: pair[1].bound_s)[:_RETRIED]
        plans = [again.realised(replace(each, job=_without_margin(each.job))) for _, each in (*fastest, *promising)]
        without_s = min(map(_step_s, filter(None, [chosen, *plans])))
        return MarginCost(self.job.cluster.memory_margin, _step_s(chosen), without_s)

    def starting(self) -> Starting | None:
        if not self._own:
            return None
        predicted, own = self._first.predict() if self._first else None, self.best.get(self._own)
        other = engine_priced_as_vllm(self.job.source.unmodelled if self.job.source else ())
        return Starting(
            step_s=predicted.step_s if predicted else None,
            fits=predicted.fits and not self._start_starves if predicted else None,
            engines=self._own,
            chosen_engines=engines_of(self.chosen),
            step_with_its_engines_s=_step_s(own) if own else None,
            priced_as_vllm=other if self._own.rollout == "vllm" else None,
        )


def _step_s(plan: Plan) -> float:
    return plan.predict().step_s


def _without_margin(job: Job) -> Job:
    return with_keys(job, cluster=job.cluster.model_copy(update={"memory_margin": 0.0}))


def _without_starving(job: Job) -> Job:
    """Return the job without the record that its config's engine starves, which no plan of a search does."""
    if not job.source or not job.source.starved:
        return job
    source = SourceConfig(**{key: value for key, value in job.source.given.items() if key != "starved"})
    return with_keys(job, framework=section_of(job).model_copy(update={"source": source}))
