"""A worker process: it joins the world, then answers the controller's requests in order."""

import pkgutil
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist

from realplan.planner.spec.errors import RealplanError
from realplan.runtime.device import Device
from realplan.runtime.launcher import Failure, Request, World
from realplan.runtime.memory import MemoryMeter, Reading
from realplan.runtime.model import compat
from realplan.runtime.model.groups import TIMEOUT, Groups


@dataclass
class Process:
    """What outlives a request. `state` belongs to the requests: an open program, for instance."""

    device: Device
    groups: Groups
    state: Any = None
    meter: MemoryMeter | None = None


def start_meter(process: Process) -> None:
    """Measure the tensors of every request from now on."""
    process.meter = MemoryMeter(process.device)


def stop_meter(process: Process) -> list[Reading]:
    meter, process.meter = process.meter, None
    return list(meter.readings) if meter else []


def serve(index: int, world: World, requests: SimpleQueue[bytes], connection: Connection) -> None:
    """Returns after a failure, which it has reported."""
    try:
        process = _join(Device(index, world.devices, world.is_cpu), world)
        while True:
            request = Request.from_bytes(requests.get())
            with process.meter.watch(request.label) if process.meter else nullcontext():
                answer = pkgutil.resolve_name(request.function)(process, *request.arguments)
            connection.send(answer)
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, RealplanError) else f"{type(error).__name__}: "
        connection.send(Failure(f"{kind}{error}"))


def _join(device: Device, world: World) -> Process:
    device.bind(world.devices_sharing_the_host)
    compat.prepare_megatron(device.is_cpu)
    store = dist.FileStore(str(world.rendezvous), device.count)  # type: ignore[attr-defined]
    dist.init_process_group(device.backend, store=store, rank=device.index, world_size=device.count, timeout=TIMEOUT)
    return Process(device, Groups(device))
