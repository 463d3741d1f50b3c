"""Defines the instructions that a run adds to save and restore. Without a folder, state uses host memory."""

from dataclasses import dataclass
from pathlib import Path

from realplan.planner.program.instructions import Copy, Instruction
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import Layout
from realplan.runtime.samples.sample import first_id_of_step


@dataclass(frozen=True)
class Checkpoint(Instruction):
    """Write a trained copy's masters and moments, from the device or from where they are offloaded."""

    category = "Checkpoint"

    copy: Copy
    folder: Path | None

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.copy.layout.mesh,)

    def __str__(self) -> str:
        return f"{'checkpoint' if self.folder else 'hand over'} {self.copy}"


@dataclass(frozen=True)
class Restore(Instruction):
    """Build a trained copy with the state that was saved after `step`, in place of its `Load`."""

    category = "Restore"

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


@dataclass(frozen=True)
class _OnSamples(Instruction):
    """Handles what a call generated for a later step than the checkpoint's."""

    call: Call
    layout: Layout
    step: int
    folder: Path | None

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.layout.mesh,)

    @property
    def calls(self) -> tuple[Call, ...]:
        return (self.call,)

    @property
    def name(self) -> str:
        return f"{self.call.name}-{self.step}"

    @property
    def first_id(self) -> int:
        return first_id_of_step(self.step, self.call)


@dataclass(frozen=True)
class CheckpointSamples(_OnSamples):
    category = "CheckpointSamples"

    def __str__(self) -> str:
        return f"{'checkpoint' if self.folder else 'hand over'} the samples of {self.call.name} for step {self.step}"


@dataclass(frozen=True)
class RestoreSamples(_OnSamples):
    """Bring back saved samples, in place of the run that generated them."""

    category = "RestoreSamples"

    # Any device may have kept some in host memory.
    world: range

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.layout.mesh if self.folder else self.world,)

    def __str__(self) -> str:
        return f"restore the samples of {self.call.name}"
