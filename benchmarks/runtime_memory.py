"""The runtime's memory: flat over 200 steps, and metadata only at the controller. Exits with 1 if either fails.

Run it as `python -m benchmarks.runtime_memory`. With a plan's path, it prints that plan's peak beside the prediction.
"""

import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

import realplan
from realplan.planner.plan import Plan
from realplan.planner.spec.units import GIB, MIB
from realplan.runtime.controller import WORKER_MODULE
from realplan.runtime.launcher import LocalWorkers, Request
from realplan.runtime.memory import Reading
from realplan.runtime.preflight import prepare
from realplan.runtime.run_folder import RunFolder
from realplan.runtime.training import train_on
from tests import tiny

STEPS, WARM_UP_STEPS = 200, 20
RESIDENT_GROWTH_LIMIT = 0.02
REALLOCATING = {"default": {"devices": "0-1", "offload": True}, "actor_train": {"devices": "0-1", "pp": 2}}


class WatchedWorkers(LocalWorkers):
    """Notes whether any message holds an array: unpickling one names the module that rebuilds it."""

    messages = with_arrays = 0

    def send(self, devices: Any, request: Request) -> None:
        self._note(request)
        super().send(devices, request)

    def receive(self) -> tuple[int, Any]:
        answer = super().receive()
        self._note(answer)
        return answer

    def _note(self, message: Any) -> None:
        self.messages += 1
        self.with_arrays += bool(re.search(rb"torch\.|numpy\.", pickle.dumps(message)))


@contextmanager
def started(plan: Plan) -> Iterator[tuple[WatchedWorkers, Callable[..., Any]]]:
    """Workers, and a function that trains the plan on them."""
    cluster, devices = plan.job.cluster, plan.program.device_count
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch) / "run")
        prepared = prepare(plan, folder.actor_draft)
        folder.create(plan)
        sharing = max(devices, cluster.devices_per_node)
        with WatchedWorkers(devices, cluster.is_cpu, folder.logs, [WORKER_MODULE], sharing) as workers:
            yield workers, lambda *options: train_on(workers, plan, prepared, folder, *options)


def tensor_readings(plan: Plan, steps: int = 2) -> list[list[Reading]]:
    """For each device, the bytes of live tensors in each instruction. Adam's state exists from the second step."""
    with started(plan) as (workers, train):
        workers.ask_all(Request("realplan.runtime.process:start_meter"))
        train(steps)
        return workers.ask_all(Request("realplan.runtime.process:stop_meter"))


def peak_tensor_bytes(plan: Plan, steps: int = 2) -> int:
    """On the fullest device."""
    return max(reading.peak_bytes for readings in tensor_readings(plan, steps) for reading in readings)


def tensors_are_flat(plan: Plan) -> bool:
    held = {}
    for reading in tensor_readings(plan, STEPS)[0]:
        if step := re.search(r"step (\d+)$", reading.label):
            held[int(step[1])] = reading.final_bytes
    early, late = held[WARM_UP_STEPS], held[STEPS]
    print(f"tensors on device 0 after step {WARM_UP_STEPS}: {early:,} bytes; after step {STEPS}: {late:,}")
    return late == early


def processes_are_flat_and_send_no_tensors(plan: Plan) -> bool:
    resident: list[int] = []

    def note_step(status: str) -> None:
        resident.append(max(child.memory_info().rss for child in psutil.Process().children(recursive=True)))

    with started(plan) as (workers, train):
        train(STEPS, note_step)
    early, late = resident[WARM_UP_STEPS], resident[STEPS - 1]
    print(f"largest worker after step {WARM_UP_STEPS}: {early / MIB:.1f} MiB; at the end: {late / MIB:.1f} MiB")
    print(f"messages that hold a tensor: {workers.with_arrays} of {workers.messages:,}")
    return late < early * (1 + RESIDENT_GROWTH_LIMIT) and not workers.with_arrays


def main() -> None:
    if sys.argv[1:]:
        plan = realplan.load_plan(sys.argv[1])
        measured_gib, predicted_gib = peak_tensor_bytes(plan) / GIB, plan.predict().to_dict()["peak_tensor_gib"]
        print(f"peak of tensors: {measured_gib:.3f} GiB measured, {predicted_gib:.3f} GiB predicted")
        return
    with tempfile.TemporaryDirectory() as inputs:
        job = tiny.job(tiny.save_inputs(Path(inputs)), training={"steps": STEPS})
        plan = realplan.load_plan({"job": job, "calls": REALLOCATING})
        sys.exit(0 if all([tensors_are_flat(plan), processes_are_flat_and_send_no_tensors(plan)]) else 1)


if __name__ == "__main__":
    main()
