"""Runs chains in generations on all cores. The result depends on the seed and the proposals, and not on the cores."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from realplan.planner.cost.roofline import Values
from realplan.planner.search.kernel import DOES_NOT_FIT, anneal
from realplan.planner.search.tables import CHOICE, Tables, new_scratch

CHAINS = 8
CHAIN_PROPOSALS = 100_000
# Temperatures are shares of the step time. Half the chains start afresh and hot, and half refine the best plan.
FRESH, REFINING, COLD = 0.1, 0.02, 0.0005
# The search ends after this many generations without a gain, or twice as many as the last gain took, if that is more.
PATIENCE = 8
LEAST_GAIN = 1e-4
FINALISTS = 8


@dataclass
class Standing:
    """The best plans so far, best first, with their scores."""

    finalists: list[tuple[float, Values]] = field(default_factory=list)
    plans_evaluated: int = 0
    search_s: float = 0.0
    interrupted: bool = False

    @property
    def score(self) -> float:
        return self.finalists[0][0] if self.finalists else math.inf

    @property
    def step_s(self) -> float | None:
        return math.exp(self.score) if self.score < DOES_NOT_FIT else None

    def add(self, results: list[tuple[float, Values]]) -> None:
        distinct = {plan.tobytes(): (score, plan) for score, plan in self.finalists + results}
        self.finalists = sorted(distinct.values(), key=lambda result: result[0])[:FINALISTS]


def roomiest_plan(tables: Tables) -> Values:
    """Each call on its largest mesh, cut as finely as it can be, and offloaded."""
    plan = np.zeros(len(tables.calls), CHOICE)
    plan["runs"] = np.arange(len(plan))
    plan["first_device"] = np.maximum(0, tables.calls["first_device"])
    for choice, call in zip(plan, tables.calls, strict=True):
        first = tables.rows[call["end_row"] - 1]["first_of_size"]
        choice["row"] = first + np.argmin(tables.rows["weights"][first : call["end_row"]])
        choice["offload"] = int(call["offloads"]).bit_length() - 1
    return plan


def run_chain(tables: Tables, start: Values, seed: list[int], proposals: int, hot: float) -> tuple[float, Values]:
    plans = np.stack([start] * 3)
    score = anneal(tables, new_scratch(tables), plans, np.random.default_rng(seed), proposals, hot, COLD)
    return score, plans[0]


def run_chains(
    tables: Tables, seed: int, proposals: int | None, seconds: float, report: Callable[[Standing], None]
) -> Standing:
    """Make exactly `proposals`, or else go on until `seconds` pass or gains stop. Ctrl-C ends it with what it has."""
    standing, roomiest = Standing(), roomiest_plan(tables)
    run_chain(tables, roomiest, [seed], 1, FRESH)  # Compiling is not the search's time.
    started, generation, last_gain = time.monotonic(), 0, 0

    def chain(index: int, length: int) -> tuple[float, Values]:
        refines = index % 2 == 1 and bool(standing.finalists)
        start, hot = (standing.finalists[0][1], REFINING) if refines else (roomiest, FRESH)
        return run_chain(tables, start, [seed, generation, index], length, hot)

    def finished() -> bool:
        if proposals is not None:
            return standing.plans_evaluated >= proposals
        return standing.search_s >= seconds or generation - last_gain >= max(PATIENCE, 2 * last_gain)

    with ThreadPoolExecutor(min(CHAINS, os.cpu_count() or 1)) as pool:
        try:
            while not (generation and finished()):
                total = min(CHAINS * CHAIN_PROPOSALS, (proposals or 2**62) - standing.plans_evaluated)
                lengths = [length for index in range(CHAINS) if (length := (total + index) // CHAINS)]
                before = standing.score
                standing.add(list(pool.map(chain, range(len(lengths)), lengths)))
                generation += 1
                last_gain = generation if standing.score < before - LEAST_GAIN else last_gain
                standing.plans_evaluated += total
                standing.search_s = time.monotonic() - started
                report(standing)
        except KeyboardInterrupt:
            if standing.step_s is None:
                raise
            standing.interrupted = True
    return standing
