"""Gives a CUDA device and a CPU process one interface for memory, streams and small collectives."""

import mmap
import platform
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from realplan.planner.spec.cluster import usable_cores
from realplan.runtime.device.graphs import CudaGraphRecorder, GraphRecorder
from realplan.runtime.kernels import choose_kernels
from realplan.runtime.kernels.interface import Kernels


@dataclass(frozen=True)
class Device:
    """Stands for a worker's device. `index` is also its rank in the one torch.distributed world."""

    index: int
    count: int
    is_cpu: bool
    # The device that is GPU 0 of this machine.
    first_on_host: int = 0

    @property
    def place(self) -> torch.device:
        return torch.device("cpu") if self.is_cpu else torch.device("cuda", self.index - self.first_on_host)

    @property
    def is_cuda(self) -> bool:
        """Say whether a real GPU does the work, which a rehearsal's device only stands in for."""
        return self.place.type == "cuda"

    @property
    def backend(self) -> str:
        return "gloo" if self.is_cpu else "nccl"

    def bind(self, devices_sharing_the_host: int) -> None:
        torch.set_num_threads(max(1, usable_cores() // devices_sharing_the_host))
        if self.is_cuda:
            torch.cuda.set_device(self.place)
            _streams(self.place)

    def kernels(self, dtype: torch.dtype) -> Kernels:
        return choose_kernels(self.is_cpu, dtype)

    def graph_recorder(self) -> GraphRecorder:
        return CudaGraphRecorder(_streams(self.place).recording) if self.is_cuda else GraphRecorder()

    def upload(self, values: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        """Copy values to the device, without waiting for the work that it has queued."""
        source = torch.from_numpy(values).pin_memory() if self.is_cuda else torch.from_numpy(values)
        return source.to(self.place, non_blocking=True) if into is None else into.copy_(source, non_blocking=True)

    def largest(self, numbers: Sequence[int], group: dist.ProcessGroup) -> list[int]:
        """Return the largest of each number among a group's ranks."""
        return self._reduce(numbers, group, dist.ReduceOp.MAX)

    def total(self, number: int, group: dist.ProcessGroup) -> int:
        return self._reduce([number], group, dist.ReduceOp.SUM)[0]

    def _reduce(self, numbers: Sequence[int], group: dist.ProcessGroup, operation: Any) -> list[int]:
        if group.size() == 1:
            return list(numbers)
        values = self.upload(np.array(numbers, dtype=np.int64))
        dist.all_reduce(values, operation, group)
        return values.tolist()

    def synchronize(self) -> None:
        """Wait for this thread's work, and not for work in the background."""
        if self.is_cuda:
            torch.cuda.current_stream().synchronize()

    def in_background(self, work: Callable[[], None]) -> Future[None]:
        """Run work on another thread, and on a GPU another stream, after the work that this thread has issued."""
        self.synchronize()
        threads = torch.get_num_threads()

        def run() -> None:
            torch.set_num_threads(threads)
            if self.is_cuda:
                torch.cuda.set_device(self.place)
                torch.cuda.set_stream(_streams(self.place).background)
            work()
            self.synchronize()

        return _background().submit(run)

    def use_new_stream(self) -> None:
        """Let this thread work beside streams that will never finish."""
        if self.is_cuda:
            torch.cuda.set_device(self.place)
            torch.cuda.set_stream(torch.cuda.Stream())

    def host_buffer(self, size_bytes: int) -> torch.Tensor:
        """Return host memory, pinned for a GPU. torch's own pinned memory is rounded up, and is never given back."""
        memory = np.frombuffer(mmap.mmap(-1, max(1, size_bytes), flags=mmap.MAP_PRIVATE), dtype=np.uint8)
        if self.is_cuda:
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, len(memory), 0))
            weakref.finalize(memory, _unpin, self.place, memory.ctypes.data).atexit = False
        return torch.from_numpy(memory)[:size_bytes]

    def release_cache(self) -> None:
        if self.is_cuda:
            torch.cuda.empty_cache()

    def allocate_workspaces(self) -> int:
        """Have cuBLAS take the memory that it keeps for this thread and autograd's, and return all that torch holds."""
        with torch.enable_grad():
            square = torch.ones(16, 16, device=self.place, dtype=torch.bfloat16, requires_grad=True)
            torch.autograd.grad(torch.nn.functional.linear(square, square, square[0]).sum(), square)
        del square
        torch.cuda.synchronize()
        return torch.cuda.memory_allocated()

    def leave_free(self, size_bytes: float) -> None:
        """Keep torch's cache out of this much memory, since NCCL allocates late and cannot draw on that cache."""
        if self.is_cuda:
            torch.cuda.set_per_process_memory_fraction(max(0.0, 1 - size_bytes / gpu_bytes(self.place.index)))

    def free_bytes(self) -> int:
        if self.is_cpu:
            return int(psutil.virtual_memory().available) // self.count
        self.release_cache()
        return torch.cuda.mem_get_info()[0]

    def total_bytes(self) -> int | None:
        """Return the GPU's memory, or None for a CPU process, which has only a share of its host's."""
        return None if self.is_cpu else torch.cuda.mem_get_info()[1]

    def describe(self) -> str:
        if self.is_cpu:
            return f"{_processor_name()}, {torch.get_num_threads()} of {usable_cores()} cores for each device"
        return torch.cuda.get_device_name()


@cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1)


class _Streams(NamedTuple):
    background: torch.cuda.Stream
    recording: torch.cuda.Stream


@cache
def _streams(place: torch.device) -> _Streams:
    """Make both at once: torch hands out 32 streams in turn, so one that is made later could be the other."""
    return _Streams(torch.cuda.Stream(place), torch.cuda.Stream(place))


def _unpin(place: torch.device, address: int) -> None:
    torch.cuda.synchronize(place)  # A copy may still be reading the memory.
    torch.cuda.cudart().cudaHostUnregister(address)


def torch_dtype(name: str) -> torch.dtype:
    return torch.float32 if name == "fp32" else torch.bfloat16


def gpu_count() -> int:
    return torch.cuda.device_count()


def gpu_bytes(index: int) -> int:
    return int(torch.cuda.get_device_properties(index).total_memory)


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
