"""Says when a search and a switch are worth their cost."""

from dataclasses import dataclass
from typing import NamedTuple

from realplan.planner.report.terminal import seconds


@dataclass(frozen=True)
class ReplanningPolicy:
    # A figure has drifted when it is off by this factor, to the same side, in so many steps in a row.
    tolerance: float = 1.2
    window_steps: int = 4
    # A search may take this share of what could at best be gained.
    search_share: float = 0.1
    shortest_search_s: float = 3.0
    longest_search_s: float = 600.0
    # In place of those times, as for `realplan search`.
    proposals: int | None = None
    # A smaller share of a step is within the cost model's error.
    least_gain: float = 0.1
    # The gain has to pay for the move this many times.
    margin: float = 3.0

    def search_s(self, possible_gain_s: float) -> float:
        return min(self.longest_search_s, self.search_share * possible_gain_s)


class StepEstimates(NamedTuple):
    """Holds the times of a step under the present plan and under another, on the same basis."""

    present_s: float
    other_s: float
    steps_left: int
    move_s: float


class SwitchDecision(NamedTuple):
    switches: bool
    reason: str


def weigh(estimates: StepEstimates, policy: ReplanningPolicy) -> SwitchDecision:
    present_s, other_s, steps_left, move_s = estimates
    times = f"a step would take {seconds(other_s)} in place of {seconds(present_s)}"
    if other_s >= present_s:
        return SwitchDecision(False, "no faster plan was found")
    if other_s > present_s * (1 - policy.least_gain):
        return SwitchDecision(False, f"{times}, which gains less than {policy.least_gain:.0%}")
    gain_s = (present_s - other_s) * steps_left
    gain = f"{times}, which gains {seconds(gain_s)} in the {steps_left:,} steps left"
    if gain_s < policy.margin * move_s:
        return SwitchDecision(False, f"{gain}, and that is not {policy.margin:g} times the move's {seconds(move_s)}")
    return SwitchDecision(True, f"{gain}, for a move of about {seconds(move_s)}")
