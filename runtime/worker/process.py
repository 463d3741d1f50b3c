"""A worker process: it joins the world, then answers the controller's requests in order."""

import os
import pickle
import pkgutil
import re
import traceback
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from realplan.planner.errors import RealplanError
from realplan.runtime.device.device import Device
from realplan.runtime.device.memory_meter import MemoryMeter, MemoryReading
from realplan.runtime.launch.node import Failure, Start
from realplan.runtime.launch.workers import Request
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.groups import TIMEOUT, Groups

_BROKEN_CONNECTION = re.compile(r"gloo/transport|Connection (closed|reset) by|NCCL|ncclRemoteError")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|DefaultCPUAllocator")


@dataclass
class Process:
    """What outlives a request. `state` belongs to the requests: an open program, for instance."""

    device: Device
    groups: Groups
    state: Any = None
    meter: MemoryMeter | None = None
    # For each model, the state that one program left in host memory for the next.
    kept: dict[str, Any] = field(default_factory=dict)


def start_meter(process: Process) -> None:
    """Measure the tensors of every request from now on."""
    process.meter = MemoryMeter(process.device)


def stop_meter(process: Process) -> list[MemoryReading]:
    meter, process.meter = process.meter, None
    return list(meter.readings) if meter else []


def memory_bytes(process: Process) -> int | None:
    return process.device.total_bytes()


def serve(index: int, start: Start, requests: SimpleQueue[bytes], connection: Connection) -> None:
    """Returns after a failure, which it has reported."""
    try:
        process = _join(index, start)
        while True:
            request = Request.from_bytes(requests.get())
            with process.meter.watch(request.label) if process.meter else nullcontext():
                answer = pkgutil.resolve_name(request.function)(process, *request.arguments)
            connection.send(pickle.dumps(answer))
    except Exception as error:
        with suppress(OSError):  # The log's disk may be what is full.
            traceback.print_exc()
        connection.send(_failure(error))


def _failure(error: Exception) -> Failure:
    is_ours = isinstance(error, RealplanError)
    description = str(error) if is_ours else f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or _NO_MEMORY.search(description):
        on_gpu = torch.cuda.is_initialized()
        used_bytes = torch.cuda.max_memory_reserved() if on_gpu else psutil.Process().memory_info().rss
        return Failure(description, memory_bytes=used_bytes)
    is_connection = isinstance(error, dist.DistError) or bool(_BROKEN_CONNECTION.search(description))
    return Failure(description, blames_a_peer=is_connection and not is_ours)


def _join(index: int, start: Start) -> Process:
    world = start.world
    device = Device(index, world.devices, world.is_cpu, index if world.shares_one_gpu else world.own.start)
    if world.shares_one_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. They then talk through sockets.
        os.environ.update(NCCL_HOSTID=f"realplan-{index}", NCCL_IB_DISABLE="1", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0")
    device.bind(world.devices_sharing_the_host)
    megatron_compat.prepare_megatron(device.is_cpu)
    store = _store(index, start)
    dist.init_process_group(device.backend, store=store, rank=index, world_size=device.count, timeout=TIMEOUT)
    return Process(device, Groups(device))


def _store(index: int, start: Start) -> Store:
    world = start.world
    if world.meeting_point is None:
        return FileStore(str(start.scratch / "rendezvous"), world.devices)
    listener = start.listener if index == 0 else None
    return TCPStore(*world.meeting_point, world.devices, index == 0, TIMEOUT, master_listen_fd=listener)
