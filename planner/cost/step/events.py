"""Records who did what and when, predicted or measured."""

from dataclasses import dataclass

from realplan.planner.program.instructions import Instruction
from realplan.planner.program.pipeline.schedules import Task


@dataclass(frozen=True)
class FusedTask(Instruction):
    """Stands for a part of a fused run. No program lists it, but a measured timeline does."""

    category = "FusedTask"

    task: Task
    mesh: range

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.mesh,)

    def __str__(self) -> str:
        return f"{self.task.call} {self.task.direction} {self.task.micro_batch + 1}"


@dataclass(frozen=True)
class Event:
    step: int
    instruction: Instruction
    mesh: range
    start_s: float
    end_s: float


Timeline = tuple[Event, ...]
