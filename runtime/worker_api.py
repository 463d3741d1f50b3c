"""Lists all that a run asks of its workers."""

from abc import ABC, abstractmethod
from pathlib import Path

from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.device.memory_meter import MemoryReading
from realplan.runtime.launch.requests import Service
from realplan.runtime.protocol import BoundInstruction, Report, Setup


class WorkerApi(Service, ABC):
    implementation = "realplan.runtime.worker.service:WorkerService"

    @abstractmethod
    def open_program(self, setup: Setup) -> None:
        """Create the process groups and the empty copies that a program needs."""

    @abstractmethod
    def execute(self, bound: BoundInstruction) -> Report:
        """Execute one instruction of the open program."""

    @abstractmethod
    def close_program(self) -> None:
        """Release the program's memory, so that another can be opened."""

    @abstractmethod
    def hold_state(self, step: int) -> bool:
        """Keep the trained state where it is from now on, and say whether it is that after this step."""

    @abstractmethod
    def rescue_state(self, step: int, folder: Path) -> list[StateFile] | None:
        """Write the held state into a checkpoint. Return None if it has changed meanwhile."""

    @abstractmethod
    def find_damage(self, checkpoint: Path) -> str | None:
        """Check this worker's share of a checkpoint's files, and say what is wrong with them."""

    @abstractmethod
    def free_host_bytes(self) -> int:
        """Return the host memory that this worker could still use."""

    @abstractmethod
    def memory_bytes(self) -> int | None:
        """Return the size of the GPU's memory, or None on a CPU."""

    @abstractmethod
    def start_meter(self) -> None:
        """Measure the tensors of every request from now on."""

    @abstractmethod
    def stop_meter(self) -> list[MemoryReading]:
        """Return a reading for each request since the meter started."""
