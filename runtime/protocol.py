"""Defines what the controller and the workers tell each other.

It is metadata: no tensor passes through the controller. Responses that may outlive a step do, as bytes.
"""

import pickle
import zlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from realplan.planner.program.instructions import Instruction, Program
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Slot
from realplan.planner.spec.job import Job
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.batch import Generated, Scored
from realplan.runtime.samples.draft_counts import DraftCounts
from realplan.runtime.samples.group import Drawn
from realplan.runtime.samples.routes import Route
from realplan.runtime.samples.sample import Turn

CHECKSUM_MODULUS = 2**64
# A device has about a thousand fused tasks a step, where it has thirty instructions.
_MOST_DEVICES_WITH_TASKS = 16


@dataclass(frozen=True)
class Setup:
    """Holds all that a worker needs to open a program."""

    job: Job
    program: Program
    sources: dict[str, ModelSource]
    # The reward models that read text through a tokenizer or a template of their own.
    text_readers: frozenset[str]
    stop_tokens: frozenset[int]
    # The length of the learning-rate schedule.
    steps: int
    actor_draft: Path
    # For each device, the memory that CUDA and NCCL are expected to take for themselves.
    outside_bytes: tuple[float, ...] = ()
    # When the run first began, however often it has resumed.
    started: datetime | None = None
    # The JSON schemas of `environment.tools`.
    tool_schemas: tuple[dict[str, Any], ...] = ()


class Phase(NamedTuple):
    """Names one walk through a part of the program. Saving, validation and a checkpoint follow their step's body.

    A handover is a checkpoint into the workers' host memory, for the next program's prologue.
    """

    part: Literal["prologue", "body", "saving", "validation", "checkpoint", "handover"]
    step: int
    # Held-out data goes through in batches of a step's size.
    batch: int = 0

    @property
    def validates(self) -> bool:
        return self.part == "validation"

    @property
    def keeps_state(self) -> bool:
        return self.part in ("checkpoint", "handover")

    def __str__(self) -> str:
        return f"validation batch {self.batch + 1} after step {self.step}" if self.validates else f"step {self.step}"


@dataclass(frozen=True)
class BoundInstruction:
    """Binds an instruction to a phase, and to the samples of the runs that it names, which go by their labels."""

    instruction: Instruction
    phase: Phase
    assignments: dict[str, Assignment]
    verifies: bool = False
    # For fused trainers, one for each minibatch.
    schedules: tuple[FusedSchedule, ...] = ()
    # A device gets this in place of a move's assignments.
    route: Route | None = None
    # From a queue of groups: what a round's samples have so far, or what a `Supply` hands over. It is None otherwise.
    responses: dict[int, Drawn] | None = None

    def wants_tasks_of(self, device: int) -> bool:
        """Say whether a device reports its fused tasks for the trace. On a large mesh, each lane's first does."""
        mesh = self.instruction.meshes[0]
        return len(mesh) <= _MOST_DEVICES_WITH_TASKS or device in mesh[:: len(mesh) // len(self.schedules[0].lanes)]

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the instruction only once, for all its devices and steps, and compress the schedules."""
        schedules = self.schedules and zlib.compress(pickle.dumps(self.schedules), zlib.Z_BEST_SPEED)
        return vars(self) | {"instruction": _pickled(self.instruction), "schedules": schedules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        schedules = state["schedules"] and pickle.loads(zlib.decompress(state["schedules"]))
        vars(self).update(state, instruction=pickle.loads(state["instruction"]), schedules=schedules)


@lru_cache(maxsize=1024)
def _pickled(instruction: Instruction) -> bytes:
    return pickle.dumps(instruction)


class Checksums(NamedTuple):
    """Holds checksums by what was moved, and which part of it.

    Copies of a part are equal, and both sides' parts have equal sums.
    """

    sent: dict[tuple[str, Hashable], int]
    received: dict[tuple[str, Hashable], int]


@dataclass(frozen=True)
class Mean:
    """Holds a part of a mean. Replicas each report their part of `total`, and the same `count`."""

    total: float
    count: int


@dataclass
class Report:
    """Gives one device's account of an instruction. Times are on the wall clock, and samples go by their ids."""

    start_s: float = 0.0
    end_s: float = 0.0
    # Those that every replica knows whole.
    metrics: dict[str, float] = field(default_factory=dict)
    means: dict[str, Mean] = field(default_factory=dict)
    generated: dict[int, Generated] = field(default_factory=dict)
    # How many tokens each response had when generation paused.
    paused: dict[int, int] = field(default_factory=dict)
    # In a round of generation, every response as far as it has got.
    drawn: dict[int, Drawn] = field(default_factory=dict)
    # With an environment: every response's turns, and those that started again because a replay went differently.
    turns: dict[int, tuple[Turn, ...]] = field(default_factory=dict)
    restarted: set[int] = field(default_factory=set)
    drafts: DraftCounts | None = None
    # The tasks of fused trainers, as this device executed them.
    tasks: list[Slot] = field(default_factory=list)
    # For each key that is one number a sample.
    scores: dict[str, dict[int, float]] = field(default_factory=dict)
    scored: dict[int, Scored] = field(default_factory=dict)
    reward_extras: dict[str, list[float]] = field(default_factory=dict)
    # For each saved tensor, its file.
    files: dict[str, str] = field(default_factory=dict)
    state_files: list[StateFile] = field(default_factory=list)
    checksums: Checksums | None = None
