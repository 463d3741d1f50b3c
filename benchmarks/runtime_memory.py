"""The runtime's memory: as predicted, flat over 200 steps, and never at the controller. Exits with 1 on a miss.

Run it as `python -m benchmarks.runtime_memory`. With a plan's path, it prints that plan's peak beside the prediction.
"""

import gc
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
import torch

import realplan
from realplan.planner.plan import Plan
from realplan.planner.units import GIB, MIB
from realplan.runtime.device.memory_meter import MemoryMeter, MemoryReading
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import RunSettings, train_on
from realplan.runtime.worker.process import Process
from realplan.runtime.worker_api import WorkerApi
from tests import tiny

STEPS, WARM_UP_STEPS = 200, 20
RESIDENT_GROWTH_LIMIT = 0.02
REALLOCATING = {"default": {"devices": "0-1", "offload": True}, "actor_train": {"devices": "0-1", "pp": 2}}


class WatchedWorkers(LocalWorkers):
    """Notes whether any message holds an array: unpickling one names the module that rebuilds it."""

    messages = with_arrays = 0

    def send_each(self, versions: list[tuple[list[int], Request]]) -> None:
        for _, request in versions:
            self._note(request)
        super().send_each(versions)

    def receive(self) -> tuple[int, Any]:
        answer = super().receive()
        self._note(answer)
        return answer

    def _note(self, message: Any) -> None:
        self.messages += 1
        self.with_arrays += bool(re.search(rb"torch\.|numpy\.", pickle.dumps(message)))


@contextmanager
def started(plan: Plan) -> Iterator[tuple[WatchedWorkers, Callable[..., Any]]]:
    """Yield workers, and a function that trains the plan on them."""
    cluster, devices = plan.job.cluster, plan.program.device_count
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")
        prepared = prepare(plan, folder.actor_draft)
        folder.create(plan)
        sharing = max(devices, cluster.devices_per_node)
        with WatchedWorkers(devices, cluster.is_cpu, folder.logs, [WorkerApi.module()], sharing) as workers:
            yield workers, partial(train_on, workers, plan, prepared, folder)


def tensor_readings(plan: Plan, steps: int = 2) -> list[list[MemoryReading]]:
    """Return, for each device, the bytes of live tensors in each instruction."""
    with started(plan) as (workers, train):
        workers.ask_all(Request(remote(WorkerApi.start_meter)))
        train(steps)
        return workers.ask_all(Request(remote(WorkerApi.stop_meter)))


def peak_of(readings: list[list[MemoryReading]]) -> int:
    """Return the fullest device's peak, without saves and checkpoints, which gather files in host memory."""
    writes = ("in 'save", "in 'checkpoint")
    return max(reading.peak_bytes for reading in chain(*readings) if not reading.label.startswith(writes))


class Census(MemoryMeter):
    """Counts the bytes of the tensors that Python holds, in the last step of warming up and in the last of all.

    Over many steps the allocator's count drifts, since it misses the odd small tensor that one of gloo's threads frees.
    """

    @contextmanager
    def watch(self, label: str) -> Iterator[None]:
        yield
        if label.endswith((f"of step {WARM_UP_STEPS}", f"of step {STEPS}")):
            storages = (each.untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
            held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
            self.readings.append(MemoryReading(label, held, held))


def start_census(process: Process) -> None:
    process.meter = Census(process.device)


def tensors_are_flat(plan: Plan) -> bool:
    with started(plan) as (workers, train):
        workers.ask_all(Request(remote(start_census)))
        train(STEPS)
        readings = workers.ask_all(Request(remote(WorkerApi.stop_meter)))[0]
    early, late = bytes_between_steps(readings)
    print(f"tensors on device 0: {early:,} bytes after step {WARM_UP_STEPS}, and {late:,} after step {STEPS}")
    return late <= early


def bytes_between_steps(readings: list[MemoryReading]) -> list[int]:
    held = {}
    for reading in readings:
        if step := re.search(r"step (\d+)$", reading.label):
            held[step[1]] = reading.final_bytes
    return list(held.values())


def capped_plan(inputs: Path) -> Plan:
    """The job expects short responses, from a model that almost never stops."""
    sizes = {"vocab_size": 32_768, "hidden_size": 256, "head_dim": 64, "intermediate_size": 768}
    job = tiny.job(
        inputs,
        algorithm="grpo",
        models={"actor": str(tiny.save_model(inputs / "long", **sizes)), "reward": f"{inputs}/rewards.py:even_share"},
        batch={"prompts": 4, "samples_per_prompt": 4},
        lengths={"prompt": 8, "response": {"mean": 12, "max": 120}},
        sampling={},
    )
    calls = {
        "default": {"devices": "0-1", "micro_batch_tokens": 256},
        "actor_generate": {"devices": "0-1", "pp": 2, "kv_cache_gib": 0.002},
    }
    return realplan.load_plan({"job": job, "calls": calls})


def is_within_prediction(plan: Plan) -> bool:
    measured_mib, predicted = peak_of(tensor_readings(plan)) / MIB, plan.predict().to_dict()
    tensors_mib, limit_mib = (predicted[name] * GIB / MIB for name in ("peak_tensor_gib", "peak_memory_gib"))
    print(f"peak of tensors: {measured_mib:.1f} MiB; predicted {tensors_mib:.1f}, or {limit_mib:.1f} with allowances")
    return measured_mib <= limit_mib


def processes_are_flat_and_send_no_tensors(plan: Plan) -> bool:
    resident: list[int] = []

    def note_step(metrics: dict[str, Any]) -> None:
        resident.append(max(child.memory_info().rss for child in psutil.Process().children(recursive=True)))

    with started(plan) as (workers, train):
        train(STEPS, settings=RunSettings(on_step=note_step))
    early, late = resident[WARM_UP_STEPS], resident[STEPS - 1]
    print(f"largest worker after step {WARM_UP_STEPS}: {early / MIB:.1f} MiB; at the end: {late / MIB:.1f} MiB")
    print(f"messages that hold a tensor: {workers.with_arrays} of {workers.messages:,}")
    return late < early * (1 + RESIDENT_GROWTH_LIMIT) and not workers.with_arrays


def main() -> None:
    if sys.argv[1:]:
        sys.exit(0 if is_within_prediction(realplan.load_plan(sys.argv[1])) else 1)
    with tempfile.TemporaryDirectory() as inputs:
        job = tiny.job(tiny.save_inputs(Path(inputs)), training={"steps": STEPS})
        plan = realplan.load_plan({"job": job, "calls": REALLOCATING})
        results = [
            is_within_prediction(capped_plan(Path(inputs))),
            tensors_are_flat(plan),
            processes_are_flat_and_send_no_tensors(plan),
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    # Workers find `start_census` by its module's name, which must not be __main__.
    from benchmarks import runtime_memory

    runtime_memory.main()
