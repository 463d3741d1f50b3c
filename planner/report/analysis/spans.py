"""Gives a timeline read by instruction, and by the runs of devices that do the same."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from realplan.planner.cost.step.events import Timeline
from realplan.planner.program.instructions import Instruction


@dataclass(frozen=True)
class InstructionSpan:
    """Describes one instruction, on all the lanes that it holds."""

    instruction: Instruction
    lanes: tuple[range, ...]
    start_s: float
    end_s: float

    @property
    def time_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def device_s(self) -> float:
        return self.time_s * sum(map(len, self.lanes))


def lanes_of(timeline: Timeline, devices: int) -> list[range]:
    """Return the cluster, cut wherever a mesh begins or ends."""
    borders = {0, devices, *(end for event in timeline for end in (event.mesh.start, event.mesh.stop))}
    return [range(*pair) for pair in pairwise(sorted(borders))]


def spans_of(timeline: Timeline, devices: int) -> list[InstructionSpan]:
    """Return a span for each instruction, in the program's order."""
    lanes, spans = lanes_of(timeline, devices), []
    for (instruction, start_s, end_s), events in groupby(timeline, lambda e: (e.instruction, e.start_s, e.end_s)):
        meshes = [event.mesh for event in events]
        held = tuple(lane for lane in lanes if any(lane.start in mesh for mesh in meshes))
        spans.append(InstructionSpan(instruction, held, start_s, end_s))
    return spans


def neighbours_of(spans: list[InstructionSpan], step_s: float, end_s: float) -> list[InstructionSpan]:
    """Return what earlier and later steps do between this one's start and `end_s`, if all take the mean time."""
    reach = int(end_s / step_s) + 1
    return [
        replace(span, start_s=span.start_s + offset * step_s, end_s=span.end_s + offset * step_s)
        for offset in range(-reach, reach + 1)
        for span in spans
        if offset and span.end_s + offset * step_s > 0 and span.start_s + offset * step_s < end_s
    ]
