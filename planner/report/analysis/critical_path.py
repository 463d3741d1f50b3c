"""Finds the cycle of instructions, each waiting for the one before, that sets the time of a step."""

from typing import NamedTuple

import numpy as np

from realplan.planner.report.analysis.spans import InstructionSpan

# Charged for each step on top of its time, so that rounding makes no cycle gain.
_MARGIN = 1e-9


class CriticalPath(NamedTuple):
    """Holds the instructions that set the time of a step.

    Its spans' times add up to `steps` steps. That is above 1 where successive steps differ.
    """

    spans: list[InstructionSpan]
    steps: int


def critical_path(spans: list[InstructionSpan], step_s: float) -> CriticalPath:
    """Find the critical path.

    With each passage into the next step charged the step's time, it is the cycle that loses least.
    """
    count = len(spans)
    gain = np.full((count, count), -np.inf)
    for lane in {lane for span in spans for lane in span.lanes}:
        on_lane = [index for index, span in enumerate(spans) if lane in span.lanes]
        for before, after in zip(on_lane, [*on_lane[1:], on_lane[0]], strict=True):
            gain[before, after] = spans[before].time_s - (after <= before) * step_s * (1 + _MARGIN)

    best = gain.copy()
    for via in range(count):
        best = np.maximum(best, best[:, via, None] + best[via])
    start = int(np.argmax(best.diagonal()))
    home = np.where(np.arange(count) == start, 0.0, best[:, start])
    walk = [start]
    while (following := int(np.argmax(gain[walk[-1]] + home))) not in walk:
        walk.append(following)

    cycle = walk[walk.index(following) :]
    first = cycle.index(min(cycle))
    cycle = cycle[first:] + cycle[:first]
    steps = sum(after <= before for before, after in zip(cycle, [*cycle[1:], cycle[0]], strict=True))
    return CriticalPath([spans[index] for index in cycle], steps)
