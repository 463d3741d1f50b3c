"""Answers the profiler's requests in a worker process."""

from realplan.planner.cost.profile.file import EngineSteps, LinkOperation
from realplan.profiler import links, vllm_steps
from realplan.profiler.layer_bench import Readings
from realplan.profiler.layers import LayerTimer
from realplan.profiler.series import Series
from realplan.profiler.vllm_series import VllmSeries
from realplan.profiler.worker_api import ProfilerApi
from realplan.runtime.worker.process import Process


class ProfilerService(ProfilerApi):
    def __init__(self, process: Process) -> None:
        self._process = process

    def start(self) -> tuple[str, int | None]:
        self._timer = LayerTimer(self._process)
        return self._process.device.describe(), self._process.device.total_bytes()

    def measure_series(self, series: Series) -> dict[int, Readings]:
        return self._timer.measure_series(series)

    def release_layers(self) -> None:
        self._timer.release()

    def measure_vllm(self, series: VllmSeries) -> EngineSteps | None:
        return vllm_steps.measure_vllm(self._process, series)

    def measure_link(self, operation: LinkOperation, groups: list[range]) -> list[tuple[int, float]]:
        return links.measure_link(self._process, operation, groups)

    def measure_nccl_memory(self, devices: range) -> tuple[int, float] | None:
        return links.measure_nccl_memory(self._process, devices)
