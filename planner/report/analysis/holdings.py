"""Says what one device holds over a step, read off the account that decides whether a plan fits."""

from dataclasses import replace
from typing import NamedTuple

from realplan.planner.cost.calls.run_cost import cost_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.memory_timeline import MemoryTimeline, Peak
from realplan.planner.program.instructions import (
    AwaitReallocation,
    Instruction,
    Program,
    StartReallocation,
)
from realplan.planner.report.analysis.spans import InstructionSpan

OVERHEAD = "allocator and communicators"


class Holding(NamedTuple):
    start_s: float
    end_s: float
    size_bytes: dict[str, float]


def holdings_over_a_step(
    costs: CostModel, program: Program, spans: list[InstructionSpan], step_s: float, device: int
) -> list[Holding]:
    """Return what a device holds from its first instruction in a step to its first in the next.

    The memory timeline reports a mesh's fullest device. Given only the copies on one device, it reports that one.
    """

    def is_here(instruction: Instruction) -> bool:
        copies = [instruction.target] if isinstance(instruction, StartReallocation) else instruction.copies
        is_awaited = isinstance(instruction, AwaitReallocation)
        return device in instruction.devices and any(device in copy.layout.mesh for copy in copies) and not is_awaited

    here = [span for span in spans if is_here(span.instruction)]
    cut = replace(program, body=tuple(span.instruction for span in here))
    timeline = MemoryTimeline(costs, cut, lambda run: cost_of(costs, run).working_bytes)
    for instruction in filter(is_here, program.prologue):
        timeline.apply(instruction)

    holdings, before = [], _sizes(timeline.held_after(here[-1].instruction, device))
    next_starts_s = [*(span.start_s for span in here[1:]), here[0].start_s + step_s]
    for span, next_s in zip(here, next_starts_s, strict=True):
        peak = timeline.apply(span.instruction)
        during, before = _sizes(peak) if peak else before, _sizes(timeline.held_after(span.instruction, device))
        holdings += [Holding(span.start_s, span.end_s, during), Holding(span.end_s, next_s, before)]
    return [holding for holding in holdings if holding.end_s > holding.start_s]


def _sizes(peak: Peak) -> dict[str, float]:
    return {**peak.tensors, OVERHEAD: peak.total_bytes - peak.tensor_bytes}
