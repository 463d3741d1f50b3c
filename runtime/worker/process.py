"""Runs a worker process, which joins the others and then answers the controller's requests in order."""

import os
import pickle
import pkgutil
import re
import threading
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from realplan.planner.errors import RealplanError
from realplan.runtime.device.device import Device
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.launch.node import Failure, Message, SpawnConfig, UrgentAnswer
from realplan.runtime.launch.requests import Answer, RemoteCall, Request, Service
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.groups import TIMEOUT, Groups

_BROKEN_CONNECTION = re.compile(r"gloo/transport|Connection (closed|reset) by|NCCL|ncclRemoteError")
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|DefaultCPUAllocator")


@dataclass
class Process:
    """Holds the state of a worker that outlives a request."""

    device: Device
    groups: Groups
    meter: MemoryMeter | None = None
    # For each model, the state that one program left in host memory for the next.
    kept: dict[str, Any] = field(default_factory=dict)
    _services: dict[type[Service], Service] = field(default_factory=dict)

    def answer(self, call: RemoteCall[Answer]) -> Answer:
        """Make a call: of a service's method on this worker's implementation, or of a plain function on the process."""
        if not (service := call.service):
            return call.function(self, *call.arguments, **call.keywords)
        if service not in self._services:
            self._services[service] = pkgutil.resolve_name(service.implementation)(self)
        method: Callable[..., Answer] = getattr(self._services[service], call.function.__name__)
        return method(*call.arguments, **call.keywords)


def serve(
    index: int, config: SpawnConfig, requests: SimpleQueue[bytes], urgent: SimpleQueue[bytes], connection: Connection
) -> None:
    """Answer requests until one fails, and report that failure. Another thread answers urgent ones, even then."""
    sending = threading.Lock()

    def send(message: Message) -> None:
        with sending:
            connection.send(message)

    try:
        process = _join(index, config)
        threading.Thread(target=_serve_urgently, args=(process, urgent, send), daemon=True).start()
        while True:
            request: Request[Any] = pickle.loads(requests.get())
            with process.meter.watch(request.label) if process.meter else nullcontext():
                answer = process.answer(request.call)
            send(pickle.dumps(answer))
    except Exception as error:
        traceback.print_exc()
        send(replace(_failure(error), has_ended=False))


def _serve_urgently(process: Process, requests: SimpleQueue[bytes], send: Callable[[Message], None]) -> None:
    """Answer each request, with None if it raises."""
    while True:
        request, answer = pickle.loads(requests.get()), None
        try:
            answer = process.answer(request.call)
        except Exception:
            traceback.print_exc()
        send(UrgentAnswer(pickle.dumps(answer)))


def _failure(error: Exception) -> Failure:
    is_ours = isinstance(error, RealplanError)
    description = str(error) if is_ours else f"{type(error).__name__}: {error}"
    if isinstance(error, MemoryError) or _NO_MEMORY.search(description):
        on_gpu = torch.cuda.is_initialized()
        used_bytes = torch.cuda.max_memory_reserved() if on_gpu else psutil.Process().memory_info().rss
        return Failure(description, memory_bytes=used_bytes)
    is_connection = isinstance(error, dist.DistError) or bool(_BROKEN_CONNECTION.search(description))
    return Failure(description, blames_a_peer=is_connection and not is_ours)


def _join(index: int, config: SpawnConfig) -> Process:
    world = config.world
    device = Device(index, world.devices, world.is_cpu, index if world.shares_one_gpu else world.local_devices.start)
    if world.shares_one_gpu:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. They then talk through sockets.
        os.environ.update(NCCL_HOSTID=f"realplan-{index}", NCCL_IB_DISABLE="1", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0")
    device.bind(world.devices_sharing_the_node)
    megatron_compat.prepare_megatron(device.is_cpu)
    store = _store(index, config)
    dist.init_process_group(device.backend, store=store, rank=index, world_size=device.count, timeout=TIMEOUT)
    return Process(device, Groups(device))


def _store(index: int, config: SpawnConfig) -> Store:
    world = config.world
    if world.meeting_point is None:
        return FileStore(str(config.scratch / "rendezvous"), world.devices)
    listener = config.listener if index == 0 else None
    return TCPStore(*world.meeting_point, world.devices, index == 0, TIMEOUT, master_listen_fd=listener)
