"""Raises a lower bound on the step time of every plan in a space, a little at a time."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import islice, permutations

import numpy as np

from realplan.planner.cost.values import Values
from realplan.planner.search.bound.branch_and_bound import REACHED, UNFINISHED, new_proof_state, refute
from realplan.planner.search.bound.relaxation import CUT_SHIFT, relax
from realplan.planner.search.space.candidates import mesh_starts
from realplan.planner.search.space.space import Space, slowest_cycle
from realplan.planner.search.space.tables import CHOICE

# Bisection ends this near the relaxed problem's optimum.
PRECISION = 0.001
# A turn's budget. A node's cost follows the number of values, and no clock may affect the result.
_VALUES_A_TURN, _FEWEST_NODES = 48_000_000, 10
_MOST_ARRANGEMENTS = 720
# While no plan is known to fit, a relaxed solution is looked for up to this many times the plain bound.
_FAR_ABOVE = 1e4


def plain_bound_s(space: Space) -> float:
    """Return the larger of device-seconds over devices, and the slowest cycle of dependencies within a step."""
    calls, all_rows = space.tables.calls, [space.rows_of(call) for call in range(len(space.tables.calls))]
    area_s = sum((rows["alone_s"] * rows["size"]).min() for rows in all_rows) / space.job.cluster.devices
    times_s = [rows["alone_s"].min() for rows in all_rows]
    return float(max(area_s, sum(times_s[call] for call in slowest_cycle(calls, times_s))))


class Prover:
    """Bisects between a step time that is refuted and one that a plan, or a relaxed solution, reaches."""

    def __init__(self, space: Space, together: Sequence[int] = ()) -> None:
        """Start from the plain bound. `together` are calls whose meshes overlap in every plan."""
        self.bound_s = plain_bound_s(space)
        # Plans made from the best relaxed solution so far.
        self.leads: list[Values] = []
        self._space, self._problem = space, relax(space, together)
        self._work = new_proof_state(self._problem) if self._problem else None
        self._reached_s, self._trying_s = _FAR_ABOVE * self.bound_s, math.inf

    def can_improve(self, best_s: float, by: float = PRECISION) -> bool:
        upper_s = min(best_s, self._reached_s)
        return self._problem is not None and math.inf > upper_s > self.bound_s * (1 + by)

    def advance(self, best_s: float, goal_s: float = math.inf) -> None:
        """Take one turn, given the best plan's time. Where a bound of `goal_s` would do, that is tried first."""
        if self._problem is None or self._work is None:
            return
        budget = max(_FEWEST_NODES, _VALUES_A_TURN // len(self._problem.values))
        while budget > 0 and self.bound_s < goal_s and self.can_improve(best_s):
            upper_s = min(best_s, self._reached_s)
            if not self.bound_s < self._trying_s < upper_s:
                self._trying_s = goal_s if goal_s < upper_s else math.sqrt(self.bound_s * upper_s)
                self._work.progress[:] = 0
            outcome, spent = refute(self._problem, self._work, self._trying_s, budget)
            budget -= spent
            if outcome == REACHED:
                case, height = self._work.progress
                self._reached_s = self._trying_s
                roles, solution = self._problem.cases[case - 1], self._work.nodes[height - 1]
                self.leads = [*_arrangements(self._space, roles, solution)]
            elif outcome != UNFINISHED:
                self.bound_s = self._trying_s


def _arrangements(space: Space, roles: Values, solution: Values) -> Iterator[Values]:
    """Yield the ways to give a relaxed solution devices, each call as far left as those disjoint from it allow."""
    plan = np.zeros(len(solution), CHOICE)
    plan["row"], plan["runs"] = solution["only_row"], np.argsort(roles["position"])
    plan["offload"] = solution["lowest_key"] % 2**CUT_SHIFT
    sizes, disjoint, seen = solution["least_size"].tolist(), solution["disjoint"].tolist(), set()
    pins = space.tables.calls["first_device"].tolist()
    allowed = [
        [pin] if pin >= 0 else mesh_starts(space.job.cluster, size) for pin, size in zip(pins, sizes, strict=True)
    ]
    for order in islice(permutations(range(len(plan))), _MOST_ARRANGEMENTS):
        starts: dict[int, int] = {}
        for call in order:
            free = max(
                (start + sizes[other] for other, start in starts.items() if disjoint[call] >> other & 1), default=0
            )
            starts[call] = allowed[call][min(bisect_left(allowed[call], free), len(allowed[call]) - 1)]
        if (firsts := tuple(starts[call] for call in range(len(plan)))) not in seen:
            seen.add(firsts)
            plan["first_device"] = firsts
            yield plan.copy()
