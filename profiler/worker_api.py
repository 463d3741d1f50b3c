"""Lists all that the profiler asks of its workers."""

from abc import ABC, abstractmethod

from realplan.planner.cost.profile.file import EngineSteps, LayerQuantity, LinkOperation
from realplan.profiler.series import Series
from realplan.profiler.vllm_series import VllmSeries
from realplan.runtime.launch.requests import Service


class ProfilerApi(Service, ABC):
    implementation = "realplan.profiler.service:ProfilerService"

    @abstractmethod
    def start(self) -> tuple[str, int | None]:
        """Prepare all workers together for timing layers, and return the device's description and memory."""

    @abstractmethod
    def measure_series(self, series: Series) -> dict[int, dict[LayerQuantity, float]]:
        """Return readings for a series' sizes, up to the first that is too slow or too large."""

    @abstractmethod
    def release_layers(self) -> None:
        """Give back the memory of the layers that were timed last."""

    @abstractmethod
    def measure_vllm(self, series: VllmSeries) -> EngineSteps | None:
        """Start vLLM on the series' devices, time its steps, and end it. Other devices return None."""

    @abstractmethod
    def measure_link(self, operation: LinkOperation, groups: list[range]) -> list[tuple[int, float]]:
        """Return (bytes, seconds) of an operation in this device's group. A device in none has no points."""

    @abstractmethod
    def measure_nccl_memory(self, devices: range) -> tuple[int, float] | None:
        """Return the bytes that a new group of these devices takes for its collectives, and for each peer of a send."""
