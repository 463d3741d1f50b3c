"""Holds the two bounds of a search: the one that it reports, and the one that tells it when to stop."""

import math

from realplan.planner.cost.values import Values
from realplan.planner.search.bound.prover import Prover
from realplan.planner.search.space.space import Space

# The search ends once no plan that it can reach is this much faster.
NEAR_ENOUGH = 0.005
# A turn takes seconds on a large cluster, so the reported bound gets a further one only if it might rise this much.
_WORTH_ANOTHER_TURN = 0.025


class Proofs:
    """Bounds every plan that fits, and also only those that the chains can reach.

    The latter leave the margin free and take their options from short lists, so a plan written by hand may pass their
    bound. It is never shown.
    """

    def __init__(self, space: Space) -> None:
        self.of_any_plan, self.of_tried_plans = Prover(space.optimistic()), Prover(space)
        self._least_rise = NEAR_ENOUGH

    @property
    def bound_s(self) -> float:
        return self.of_any_plan.bound_s

    def advance(self, best_s: float) -> None:
        """Take a turn on the bound that is reported, unless little more can be proved."""
        if self.of_any_plan.can_improve(best_s, by=self._least_rise):
            self.of_any_plan.advance(best_s)
        self._least_rise = _WORTH_ANOTHER_TURN

    def guide(self, best_s: float) -> list[Values]:
        """Take a turn on the plans that the chains can reach, unless the best is near enough. Returns plans to try."""
        self.of_tried_plans.bound_s = max(self.of_tried_plans.bound_s, self.bound_s)
        self.of_tried_plans.advance(best_s, goal_s=best_s / (1 + NEAR_ENOUGH))
        return self.of_tried_plans.leads

    def is_near_enough(self, best_s: float) -> bool:
        return best_s / (1 + NEAR_ENOUGH) <= self.of_tried_plans.bound_s < math.inf

    def can_improve(self, best_s: float) -> bool:
        return self.of_tried_plans.can_improve(best_s)
