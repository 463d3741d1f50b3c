"""Records who did what and when, predicted or measured."""

from dataclasses import dataclass

from realplan.planner.program.instructions import Instruction


@dataclass(frozen=True)
class Event:
    step: int
    instruction: Instruction
    mesh: range
    start_s: float
    end_s: float


Timeline = tuple[Event, ...]
