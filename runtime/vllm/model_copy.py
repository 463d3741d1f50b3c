"""Holds a worker's part of the copy that vLLM generates with, and moves it on and off the device."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from realplan.planner.program.instructions import Run
from realplan.planner.spec.call_entry import Part
from realplan.planner.spec.job import Job
from realplan.runtime.data.stops import StopStrings
from realplan.runtime.vllm.engine import VllmEngine
from realplan.runtime.vllm.shard import VllmShard


@dataclass
class VllmCopy:
    """Stands where a `ModelCopy` would. Its only part is its weights."""

    model: VllmShard
    # A reallocation writes all its weights whenever they come back. Otherwise they wait in host memory.
    is_refilled: bool

    def release(self, parts: Iterable[Part], write_back: bool) -> None:
        if self.is_refilled:
            self.model.free_weights()
        else:
            self.model.offload_weights()

    def restore(self, parts: Iterable[Part]) -> None:
        self.model.wake_weights()
        if self.is_refilled:
            self.model.begin_update()

    def engine(self, run: Run, job: Job, stop_tokens: Collection[int], stop_strings: StopStrings | None) -> VllmEngine:
        """Return an engine that has taken the weights as they are now."""
        engine = VllmEngine(run, job, stop_tokens, self.model, stop_strings)
        engine.take_weights(self.model)
        return engine
