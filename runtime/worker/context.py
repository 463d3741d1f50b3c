"""Holds what the parts of a worker share while a program is open."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from realplan.planner.program.instructions import Copy, Run
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.runtime.data.stops import StopStrings
from realplan.runtime.generation.engine import GenerationEngine
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.model.weights import Shard
from realplan.runtime.protocol import Setup
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.sample import Sample
from realplan.runtime.worker.sample_store import SampleStore
from realplan.runtime.worker.sample_text import SampleText


class EngineCopy(Protocol):
    """Stands for a copy of the weights that another engine holds, and generates with."""

    @property
    def model(self) -> Shard:
        """Return this rank's part of the weights."""

    def engine(
        self, run: Run, job: Job, stop_tokens: Collection[int], stop_strings: StopStrings | None
    ) -> GenerationEngine:
        """Return an engine that has taken the weights as they are now."""


@dataclass(frozen=True)
class WorkerContext:
    setup: Setup
    device: int
    copies: Mapping[Copy, ModelCopy]
    store: SampleStore
    texts: SampleText
    vllm: EngineCopy | None

    def replica(self, layout: Layout) -> int:
        return layout.position(self.device).replica

    def leader(self, layout: Layout) -> int:
        """Return the device that keeps the outputs of this device's replica."""
        return layout.leader(self.replica(layout))

    def leads(self, layout: Layout) -> bool:
        return self.device in layout.mesh and self.leader(layout) == self.device

    def samples(self, layout: Layout, assignment: Assignment) -> list[Sample]:
        """Return the samples of this device's replica."""
        return assignment.samples(self.replica(layout))
