"""Measures the bytes that a worker's live tensors hold, on a GPU or in a CPU process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._C._profiler import ProfilerActivity, RecordScope

from realplan.runtime.device.device import Device


class MemoryReading(NamedTuple):
    label: str
    peak_bytes: int
    final_bytes: int


class MemoryMeter:
    """Counts from its creation. On a CPU it follows torch's allocator through the profiler, which slows work a little.

    Host buffers for offloading bypass that allocator, so they are not counted, as on a GPU.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._baseline_bytes = 0 if device.is_cpu else device.allocate_workspaces()
        self._live: dict[int, int] = {}
        self.readings: list[MemoryReading] = []

    @contextmanager
    def watch(self, label: str) -> Iterator[None]:
        with (self._watch_cpu if self._device.is_cpu else self._watch_gpu)(label):
            yield

    @contextmanager
    def _watch_gpu(self, label: str) -> Iterator[None]:
        torch.cuda.reset_peak_memory_stats()
        yield
        peak_bytes, final_bytes = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        self.readings.append(
            MemoryReading(label, peak_bytes - self._baseline_bytes, final_bytes - self._baseline_bytes)
        )

    @contextmanager
    def _watch_cpu(self, label: str) -> Iterator[None]:
        config, activities = torch.autograd.profiler.profile(profile_memory=True).config(), {ProfilerActivity.CPU}
        profiler: Any = torch.autograd
        profiler._prepare_profiler(config, activities)
        # Allocations are recorded in any scope, and this one leaves out the far more numerous operators.
        profiler._enable_profiler(config, activities, {RecordScope.LITE_INTERPRETER})
        try:
            yield
        finally:
            events = profiler._disable_profiler().experimental_event_tree()
        peak_bytes = live_bytes = sum(self._live.values())
        for event in sorted(events, key=lambda event: event.start_time_ns):
            if event.name == "[memory]":
                address, size_bytes = event.extra_fields.ptr, event.extra_fields.alloc_size
                live_bytes -= self._live.pop(address, 0)
                if size_bytes > 0:
                    self._live[address] = size_bytes
                    live_bytes += size_bytes
                    peak_bytes = max(peak_bytes, live_bytes)
        self.readings.append(MemoryReading(label, peak_bytes, live_bytes))
