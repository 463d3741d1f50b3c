"""Answers a run's requests in a worker process."""

import time
from pathlib import Path

import psutil

from realplan.runtime.checkpoints import storage
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.device.memory_meter import MemoryMeter, MemoryReading
from realplan.runtime.protocol import BoundInstruction, Report, Setup
from realplan.runtime.worker.process import Process
from realplan.runtime.worker.worker import Worker
from realplan.runtime.worker_api import WorkerApi


class WorkerService(WorkerApi):
    worker: Worker

    def __init__(self, process: Process) -> None:
        self._process = process

    def open_program(self, setup: Setup) -> None:
        self.worker = Worker(self._process, setup)

    def execute(self, bound: BoundInstruction) -> Report:
        start_s = time.time()
        report = self.worker.execute(bound) or Report()
        self._process.device.synchronize()
        report.start_s, report.end_s = start_s, time.time()
        return report

    def close_program(self) -> None:
        self.worker.close()
        del self.worker

    def hold_state(self, step: int) -> bool:
        self.worker.moving.acquire()  # For good: the run is over.
        return self.worker.is_after(step)

    def rescue_state(self, step: int, folder: Path) -> list[StateFile] | None:
        self._process.device.use_new_stream()
        files = [file for copy in self.worker.trained for file in self.worker.write_state(copy, folder)]
        return files if self.worker.is_after(step) else None

    def find_damage(self, checkpoint: Path) -> str | None:
        return storage.find_damage(checkpoint, self._process.device.index, self._process.device.count)

    def free_host_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def memory_bytes(self) -> int | None:
        return self._process.device.total_bytes()

    def start_meter(self) -> None:
        self._process.meter = MemoryMeter(self._process.device)

    def stop_meter(self) -> list[MemoryReading]:
        meter, self._process.meter = self._process.meter, None
        return list(meter.readings) if meter else []
