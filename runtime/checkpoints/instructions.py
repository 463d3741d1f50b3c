"""The instructions that a run adds to its program to save and restore. Without a folder, they use host memory."""

from dataclasses import dataclass
from pathlib import Path

from realplan.planner.program.instructions import Copy, Instruction


@dataclass(frozen=True)
class Checkpoint(Instruction):
    """Write a trained copy's masters and moments, from the device or from where they are offloaded."""

    copy: Copy
    folder: Path | None

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.copy.layout.mesh,)

    def __str__(self) -> str:
        return f"checkpoint {self.copy}"


@dataclass(frozen=True)
class Restore(Instruction):
    """In place of a trained copy's `Load`: build it with the state that was saved after `step`."""

    copy: Copy
    folder: Path | None
    step: int
    # Any device may have kept a part in host memory.
    world: range

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.copy.layout.mesh if self.folder else self.world,)

    def __str__(self) -> str:
        return f"restore {self.copy} from step {self.step}"
