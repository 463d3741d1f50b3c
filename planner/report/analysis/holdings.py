"""What one device holds over a step, read off the account that decides whether a plan fits."""

from dataclasses import replace
from typing import NamedTuple

from realplan.planner.cost.calls.run_cost import cost_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.memory_timeline import Peak, peaks_of
from realplan.planner.program.instructions import Copy, Instruction, Program, Reload, Run, StartReallocation
from realplan.planner.report.analysis.spans import InstructionSpan
from realplan.planner.spec.layout import Layout

OVERHEAD = "allocator and communicators"


class Holding(NamedTuple):
    start_s: float
    end_s: float
    size_bytes: dict[str, float]


def holdings_of(
    costs: CostModel, program: Program, spans: list[InstructionSpan], step_s: float, device: int
) -> list[Holding]:
    """From the device's first instruction in a step to its first in the next.

    The account reports a mesh's fullest device, whenever memory is taken. In a program cut down to the copies on one
    device that device is always the fullest, and a reload of nothing asks what it holds in between.
    """

    def is_here(instruction: Instruction) -> bool:
        copy = instruction.target if isinstance(instruction, StartReallocation) else getattr(instruction, "copy", None)
        return copy is not None and device in copy.layout.mesh and device in instruction.devices

    def working_bytes(run: Run) -> float:
        return cost_of(costs, run).working_bytes

    own = [span for span in spans if is_here(span.instruction)]
    probes = [Reload(Copy("", Layout(range(device, device + 1), 1, ())), ()) for _ in own]
    body = tuple(item for span, probe in zip(own, probes, strict=True) for item in (span.instruction, probe))
    cut = replace(program, prologue=tuple(filter(is_here, program.prologue)), body=body, saving=())
    sizes = {id(peak.instruction): _sizes(peak) for peak in peaks_of(costs, cut, working_bytes)}

    holdings, before = [], sizes[id(probes[-1])]
    next_starts_s = [*(span.start_s for span in own[1:]), own[0].start_s + step_s]
    for span, probe, next_s in zip(own, probes, next_starts_s, strict=True):
        during, before = sizes.get(id(span.instruction), before), sizes[id(probe)]
        holdings += [Holding(span.start_s, span.end_s, during), Holding(span.end_s, next_s, before)]
    return [holding for holding in holdings if holding.end_s > holding.start_s]


def _sizes(peak: Peak) -> dict[str, float]:
    return {**peak.tensors, OVERHEAD: peak.total_bytes - peak.tensor_bytes}
