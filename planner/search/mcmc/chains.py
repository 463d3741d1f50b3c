"""Runs chains on all cores, a set of them in each iteration, with the proof beside them.

The result depends on the seed and the proposals, and not on the cores.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from realplan.planner.cost.values import Values
from realplan.planner.report.search_summary import Progress
from realplan.planner.search.bound.proofs import Proofs
from realplan.planner.search.mcmc.kernel import DOES_NOT_FIT, anneal
from realplan.planner.search.space.tables import CHOICE, Tables, new_scratch
from realplan.planner.spec.cluster import usable_cores

CHAINS = 16
CHAIN_PROPOSALS = 20_000
# Temperatures are shares of the step time. Chains take these in turn: the first starts afresh, and the others refine.
HOT, COLD = (0.1, 0.02, 0.004, 0.02), 0.0003
# The search ends after this many iterations without a gain, or as many as the last gain took, if that is more.
PATIENCE, PROOF_PATIENCE = 6, 150
LEAST_GAIN = 1e-3
FINALISTS = 4

Scored = tuple[float, Values]


@dataclass
class SearchState:
    """Holds the best plans so far, best first, with their scores."""

    finalists: list[Scored] = field(default_factory=list)
    bound_s: float = 0.0
    plans_evaluated: int = 0
    search_s: float = 0.0
    interrupted: bool = False
    history: list[Progress] = field(default_factory=list)

    @property
    def score(self) -> float:
        return self.finalists[0][0] if self.finalists else math.inf

    @property
    def step_s(self) -> float:
        """Return the best plan's step time, which is infinite while nothing fits."""
        return math.exp(self.score) if self.score < DOES_NOT_FIT else math.inf

    def add(self, results: Sequence[Scored]) -> None:
        distinct = {round(score, 9): (score, plan) for score, plan in reversed([*self.finalists, *results])}
        self.finalists = sorted(distinct.values(), key=lambda result: result[0])[:FINALISTS]

    def record(self, proofs: Proofs | None) -> None:
        self.bound_s = proofs.bound_s if proofs else 0.0
        if self.step_s < math.inf:
            self.history.append(Progress(self.plans_evaluated, self.step_s, self.bound_s))


def all_cores() -> Executor:
    return ThreadPoolExecutor(usable_cores())


def least_memory_plan(tables: Tables) -> Values:
    """Return the plan with each call on its largest mesh, cut as finely as it can be, and offloaded."""
    plan = np.zeros(len(tables.calls), CHOICE)
    plan["runs"] = np.arange(len(plan))
    plan["first_device"] = np.maximum(0, tables.calls["first_device"])
    for choice, call in zip(plan, tables.calls, strict=True):
        first = tables.rows[call["end_row"] - 1]["first_of_size"]
        choice["row"] = first + np.argmin(tables.rows["weights"][first : call["end_row"]])
        choice["offload"] = int(call["offloads"]).bit_length() - 1
    return plan


def run_chain(tables: Tables, start: Values, seed: list[int], proposals: int, hot: float = HOT[0]) -> Scored:
    plans = np.stack([start] * 3)
    score = anneal(tables, new_scratch(tables), plans, np.random.default_rng(seed), proposals, hot, COLD)
    return score, plans[0]


def scorer(tables: Tables) -> Callable[[Values], Scored]:
    """Return a function that scores a plan. It runs a chain of one proposal, which spares compiling a second kernel."""
    scratch, plans, rng = new_scratch(tables), np.zeros((3, len(tables.calls)), CHOICE), np.random.default_rng(0)

    def score(plan: Values) -> Scored:
        plans[0] = plan
        return anneal(tables, scratch, plans, rng, 1, COLD, COLD), plans[0].copy()

    return score


@dataclass(frozen=True)
class SearchBudget:
    """Lets a search run for exactly `proposals`, or else until a proof, the end of gains, or a monotonic `deadline`."""

    seed: int
    proposals: int | None
    deadline: float = math.inf


def run_chains(
    tables: Tables,
    starts: Sequence[Values],
    proofs: Proofs | None,
    budget: SearchBudget,
    report: Callable[[SearchState], None],
) -> SearchState:
    """Run iterations of chains until the budget is spent. Ctrl-C ends it with what it has."""
    state, smallest, score = SearchState(), least_memory_plan(tables), scorer(tables)
    state.add([*map(score, [*starts, smallest])])
    state.record(proofs)
    iteration, last_gain, guiding_s = 0, 0, 0.0

    def chain(index: int, length: int) -> Scored:
        turn, kind = divmod(index, len(HOT))
        start = state.finalists[turn % len(state.finalists)][1] if kind else smallest
        return run_chain(tables, start, [budget.seed, iteration, index], length, HOT[kind])

    def finished() -> bool:
        if budget.proposals is not None:
            return state.plans_evaluated >= budget.proposals
        patience = PROOF_PATIENCE if proofs and proofs.can_improve(state.step_s) else max(PATIENCE, last_gain)
        proved = proofs is not None and proofs.is_near_enough(state.step_s)
        return proved or time.monotonic() >= budget.deadline or iteration - last_gain >= patience

    with all_cores() as pool:
        try:
            while not (iteration and finished()):
                total = min(CHAINS * CHAIN_PROPOSALS, (budget.proposals or 2**62) - state.plans_evaluated)
                lengths = [length for index in range(CHAINS) if (length := (total + index) // CHAINS)]
                score_before, started = state.score, time.monotonic()
                results = pool.map(chain, range(len(lengths)), lengths)
                proving = pool.submit(proofs.advance, state.step_s) if proofs else None
                state.add(list(results))
                state.search_s += time.monotonic() - started
                state.plans_evaluated += total
                if proofs and proving:
                    proving.result()
                    state.add([*map(score, proofs.of_any_plan.leads)])
                    state.add([*map(score, pool.submit(proofs.guide, state.step_s).result())])
                iteration += 1
                bound_before_s, guiding_s = guiding_s, proofs.of_tried_plans.bound_s if proofs else 0.0
                if state.score < score_before - LEAST_GAIN or guiding_s > bound_before_s * (1 + LEAST_GAIN):
                    last_gain = iteration
                state.record(proofs)
                report(state)
        except KeyboardInterrupt:
            pool.shutdown(cancel_futures=True)
            if state.step_s == math.inf:
                raise
            state.interrupted = True
    return state
