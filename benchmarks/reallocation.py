"""Reallocating SmolLM2-135M, beside Megatron's swap_model_weights and raw sends of the same bytes.

Run it as `python -m benchmarks.reallocation`. Exits with 1 if a target is missed.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist

import realplan
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.planner.program.sharding.shard_map import box_size
from realplan.planner.program.sharding.transfers import Transfer, transfers_of
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.planner.units import MIB
from realplan.runtime.data.model_source import ModelSource, find_source
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.launch import workers as workers_module
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.worker_api import WorkerApi

DEMO_JOB = Path(__file__).resolve().parents[1] / "plans/demo/job.yaml"
REPEATS = 5
MEGATRON_TARGET, RAW_TARGET = 3.0, 2.5
# The model's 9 heads allow no tp but 3, and Megatron cannot fill a pipeline's second copy of a tied embedding.
CASES = [
    (Layout(range(3), 1, (10, 10, 10)), Layout(range(3), 3, (30,))),
    (Layout(range(2), 1, (15, 15)), Layout(range(2), 1, (30,))),
]


def raw_sends(transfers: list[Transfer], me: int, group: dist.ProcessGroup) -> Callable[[], None]:
    """Send one message for each pair, all posted at once, between buffers that exist."""
    sizes = Counter[tuple[int, int]]()
    for transfer in transfers:
        sizes[transfer.sender, transfer.receiver] += box_size(transfer.source.box)
    operations = [dist.P2POp(dist.irecv, torch.ones(n), s, group) for (s, r), n in sizes.items() if r == me != s]
    operations += [dist.P2POp(dist.isend, torch.ones(n), r, group) for (s, r), n in sizes.items() if s == me != r]

    def send() -> None:
        for request in dist.batch_isend_irecv(operations):
            request.wait()

    return send


def measure(process, job: Job, files: ModelSource, source: Layout, target: Layout) -> dict[str, float]:
    from megatron.core.resharding import refit

    from realplan.runtime.model.gpt import ModelShard
    from realplan.runtime.model.model_copy import ModelCopy
    from realplan.runtime.model.weights import load_weights
    from realplan.runtime.worker.reallocation import Reallocation

    shape, device, group = job.shapes["actor"], process.device, process.groups.transfers
    old, new, theirs, expected = (
        ModelShard(shape, files.numerics, layout, process.groups.of_layout(layout), device, torch.float32)
        for layout in (source, target, target, target)
    )
    for model in (old, expected):
        load_weights(model, files, seed=0)
    transfers, held = transfers_of(shape, source, target, device.count, device.index), ModelCopy(new, device)
    for layer in (*old.decoder.layers, *theirs.decoder.layers):
        layer.mlp.linear_fc1.weight.partition_stride = 2  # As Megatron's own initialisation marks it.
    with mock.patch.object(torch.cuda, "Stream", return_value=None):
        service = refit.get_or_create_service("gloo")

    def ours() -> None:
        """As in a run, the target's memory is allocated each time. Megatron's target keeps its own."""
        held.restore(["weights"])
        Reallocation(Exchange(device, group), transfers, old, new).finish()

    ways = {
        "ours": ours,
        "megatron": lambda: refit.swap_model_weights(old, theirs, service),
        "raw": raw_sends(transfers, device.index, group),
    }
    times_s: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(REPEATS + 1):
        held.release(["weights"], write_back=False)
        for name, way in ways.items():
            dist.barrier()
            start_s = time.perf_counter()
            way()
            dist.barrier()
            times_s[name].append(time.perf_counter() - start_s)
    assert all(map(torch.equal, new.parameters(), expected.parameters()))

    held.release(["weights"], write_back=False)
    meter = MemoryMeter(device)
    with meter.watch("reallocation"):
        ours()
    return {name: median(times[1:]) for name, times in times_s.items()} | {
        "sent_bytes": sum(4 * box_size(t.source.box) for t in transfers if t.sender == device.index != t.receiver),
        "extra_bytes": meter.readings[0].peak_bytes - sum(parameter.nbytes for parameter in new.parameters()),
        "megatron_wrong": sum(
            not torch.equal(*p) for p in zip(theirs.parameters(), expected.parameters(), strict=True)
        ),
    }


def compare(job: Job, source: Layout, target: Layout) -> bool:
    request = Request(remote(measure, job, find_source(job, "actor"), source, target))
    logs = Path(tempfile.gettempdir()) / "realplan-reallocation"

    def ask() -> list[dict[str, float]]:
        with LocalWorkers(len(source.mesh), True, logs, [WorkerApi.module()]) as workers:
            return workers.ask_all(request)

    answers = ask()
    # realplan's workers keep freed memory, which helps Megatron too. As it comes, it has glibc's own settings.
    with mock.patch.object(workers_module, "KEEP_FREED_MEMORY", {}):
        megatron_s = ask()[0]["megatron"]
    ours_s, helped_s, raw_s = (answers[0][name] for name in ("ours", "megatron", "raw"))
    extra_bytes = max(answer["extra_bytes"] for answer in answers)
    print(f"{source} to {target}: {sum(answer['sent_bytes'] for answer in answers) / MIB:.0f} MiB sent")
    print(f"  realplan {ours_s:.3f} s, Megatron {megatron_s:.3f} s, raw sends {raw_s:.3f} s")
    print(f"  Megatron with realplan's malloc settings: {helped_s:.3f} s, {helped_s / ours_s:.2f}x realplan's time")
    print(f"  parameters that Megatron got wrong: {sum(answer['megatron_wrong'] for answer in answers)}")
    checks = {
        f"{megatron_s / ours_s:.2f}x as fast as Megatron; target {MEGATRON_TARGET}": (
            megatron_s / ours_s >= MEGATRON_TARGET
        ),
        f"{ours_s / raw_s:.2f}x the time of raw sends; target {RAW_TARGET}": ours_s / raw_s <= RAW_TARGET,
        f"{extra_bytes / MIB:.0f} MiB beside the target's shard; target {2 * BUCKET_BYTES // MIB}": (
            extra_bytes <= 2 * BUCKET_BYTES
        ),
    }
    for label, met in checks.items():
        print(f"  {label}, {'met' if met else 'MISSED'}")
    return all(checks.values())


def main() -> None:
    job = realplan.load_job(DEMO_JOB)
    results = [compare(job, source, target) for source, target in CASES]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    # Workers find `measure` by its module's name, which must not be __main__.
    from benchmarks import reallocation

    reallocation.main()
