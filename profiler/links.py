"""Times collectives, sends and copies in a worker. All workers take part at once, as in a run."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.cost.profile.file import LinkOperation
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.profiler.timing import Stopwatch
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.groups import TIMEOUT
from realplan.runtime.model.residency import Residency
from realplan.runtime.worker.process import Process

SIZES_BYTES = tuple(BUCKET_BYTES // 8**power for power in reversed(range(6)))


def measure_link(process: Process, operation: LinkOperation, groups: list[range]) -> list[tuple[int, float]]:
    """Return (bytes, seconds) of an operation in this device's group. A device in none has no points."""
    group, devices = process.groups.create(groups), len(groups[0])
    if group is None:
        return []
    points = []
    for size_bytes in SIZES_BYTES:
        buffer = torch.zeros(size_bytes // 4 // devices * devices, device=process.device.place)
        points.append((buffer.nbytes, _time_s(process, _action(process, operation, buffer, group), size_bytes)))
    # These two go there and back.
    return [(size, time_s / 2 if operation in ("send", "host_copy") else time_s) for size, time_s in points]


def measure_nccl_memory(process: Process, devices: range) -> tuple[int, float] | None:
    """Return the bytes that a new group of these devices takes for its collectives, and for each peer of a send."""
    group, device = dist.new_group(list(devices), timeout=TIMEOUT), process.device
    if device.index not in devices:
        return None
    # NCCL connects only as many channels as a message can fill.
    sent, received = ([torch.zeros(BUCKET_BYTES // 4, device=device.place)] for _ in range(2))
    peers = [peer for peer in devices if peer != device.index]

    def bytes_taken(work: Callable[[], object]) -> int:
        before = device.free_bytes()
        work()
        device.synchronize()
        return before - device.free_bytes()

    collective_bytes = bytes_taken(lambda: dist.all_reduce(sent[0], group=group))
    exchange = Exchange(device, group).prepare(dict.fromkeys(peers, sent), dict.fromkeys(peers, received))
    return collective_bytes, bytes_taken(exchange) / len(peers)


def _time_s(process: Process, action: Callable[[], object], size_bytes: int) -> float:
    watch, repeats = Stopwatch[str](process.device), min(10, BUCKET_BYTES // size_bytes)

    def work() -> None:
        with watch.lap("repeats"):
            for _ in range(repeats):
                action()

    return watch.medians(work, runs=5)["repeats"] / repeats


def _action(
    process: Process, operation: LinkOperation, buffer: Tensor, group: dist.ProcessGroup
) -> Callable[[], object]:
    residency = Residency(process.device)

    def ping_pong() -> None:
        peer = dist.get_global_rank(group, 1 - group.rank())
        for transfer in (dist.isend, dist.irecv) if group.rank() == 0 else (dist.irecv, dist.isend):
            for request in dist.batch_isend_irecv([dist.P2POp(transfer, buffer, peer, process.groups.transfers)]):
                request.wait()

    def offload_and_reload() -> None:
        residency.write_back([buffer])
        residency.release([buffer])
        residency.restore()

    actions: dict[LinkOperation, Callable[[], object]] = {
        "all_reduce": lambda: dist.all_reduce(buffer, group=group),
        "all_gather": lambda: megatron_compat.all_gather(buffer, group),
        "reduce_scatter": lambda: megatron_compat.reduce_scatter(buffer, group),
        "all_to_all": lambda: dist.all_to_all_single(torch.empty_like(buffer), buffer, group=group),
        "send": ping_pong,
        "host_copy": offload_and_reload,
        "device_copy": buffer.clone,
    }
    return actions[operation]
