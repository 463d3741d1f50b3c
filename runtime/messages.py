"""What the controller and the workers tell each other. It is metadata: no tensor passes through the controller."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from realplan.planner.program.instructions import Instruction, Program
from realplan.planner.spec.job import Data, Job
from realplan.runtime.model.source import ModelSource
from realplan.runtime.packing import Assignment


@dataclass(frozen=True)
class Setup:
    """All that a worker needs to open a program."""

    job: Job
    program: Program
    data: Data
    sources: dict[str, ModelSource]
    stop_tokens: frozenset[int]
    # The length of the learning-rate schedule.
    steps: int
    actor_draft: Path


@dataclass(frozen=True)
class Order:
    """An instruction, bound to a step and to the samples of the calls that it names."""

    instruction: Instruction
    step: int
    assignments: dict[str, Assignment]


@dataclass
class Report:
    """One device's account of an order. Times are on the wall clock."""

    start_s: float = 0.0
    end_s: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    # For each sample's id: its text, its length, its reward.
    samples: dict[int, dict[str, Any]] = field(default_factory=dict)
    # For each saved tensor, its file.
    files: dict[str, str] = field(default_factory=dict)
