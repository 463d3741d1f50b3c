"""Finds what a job's margin of memory costs, and words the refusal where no plan leaves it."""

import math
from collections.abc import Sequence

from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.cost.values import Values
from realplan.planner.search.mcmc.chains import CHAIN_PROPOSALS, HOT, Scored, all_cores, run_chain, scorer
from realplan.planner.search.space.space import Space

# Each of the two best starts is refined at two temperatures.
_CHAINS, _TEMPERATURES = 4, HOT[1:3]


def best_without_margin(space: Space, starts: Sequence[Values], seed: int) -> Scored:
    """Return the best plan that a few short chains find from these, where devices may be filled."""
    tables = space.without_margin().tables
    ranked = sorted(map(scorer(tables), starts), key=lambda scored: scored[0])

    def chain(index: int) -> Scored:
        turn, kind = divmod(index, len(_TEMPERATURES))
        return run_chain(tables, ranked[turn % len(ranked)][1], [seed, index], CHAIN_PROPOSALS, _TEMPERATURES[kind])

    with all_cores() as pool:
        return min(pool.map(chain, range(_CHAINS)), key=lambda scored: scored[0])


def describe_tight_fit(prediction: Prediction) -> str:
    """Say that only the margin rules out this plan, which is the smallest that was found, and how to get it."""
    left = math.floor(100 * prediction.memory_headroom_gib / prediction.memory_limit_gib) / 100
    return (
        f"no plan found leaves {100 * prediction.memory_margin:g}% of each device free, as cluster.memory_margin asks. "
        f"One is predicted to fit with less to spare: {prediction.describe_peak()}. "
        f"With --set cluster.memory_margin={left:g} the search takes the risk that it runs out"
    )
