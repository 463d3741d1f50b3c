"""The local launcher: it starts a worker process for each device, and carries the controller's messages."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Self

from realplan.planner.spec.errors import RunError

_GRACE_S = 2.0
# For glibc, as CUDA's allocator does. Faulting a model's pages in again takes longer than sending them.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclass(frozen=True)
class World:
    devices: int
    is_cpu: bool
    devices_sharing_the_host: int
    # What the requests will import.
    modules: tuple[str, ...]
    rendezvous: Path
    logs: Path
    sockets: tuple[int, ...]

    def log(self, device: int) -> Path:
        return self.logs / f"device-{device}.log"


@dataclass(frozen=True)
class Request:
    """A call of `module:function` in a worker. It goes by name, so that the controller need not import Megatron."""

    function: str
    arguments: tuple[Any, ...] = ()
    # What to say that the device was doing, should it fail.
    label: str = "while starting"

    def to_bytes(self) -> bytes:
        return pickle.dumps(self)

    @staticmethod
    def from_bytes(content: bytes) -> "Request":
        request: Request = pickle.loads(content)
        return request


@dataclass(frozen=True)
class Failure:
    description: str


class LocalWorkers:
    """A context in which the workers live. Each answers its requests in order, and none outlives this process."""

    def __init__(
        self,
        devices: int,
        is_cpu: bool,
        logs: Path,
        modules: Sequence[str],
        devices_sharing_the_host: int | None = None,
    ) -> None:
        self.devices = devices
        self._cleanup = ExitStack()
        self._connections, self._far_ends = zip(*(Pipe() for _ in range(devices)), strict=True)
        self._unanswered: list[deque[str]] = [deque() for _ in range(devices)]
        rendezvous = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="realplan-"))) / "rendezvous"
        sockets = tuple(end.fileno() for end in self._far_ends)
        sharing = devices_sharing_the_host or devices
        self._world = World(devices, is_cpu, sharing, tuple(modules), rendezvous, logs.resolve(), sockets)

    def __enter__(self) -> Self:
        self._world.logs.mkdir(parents=True, exist_ok=True)
        with self._world.log(0).open("ab") as log:
            starter = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "realplan.runtime.starter"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=self._world.sockets,
                env=_environment(self._world.is_cpu),
                # Ctrl-C then reaches only the controller, and one signal reaches all the workers.
                start_new_session=True,
            )
        self._cleanup.callback(self._stop, starter)
        for end in self._far_ends:
            end.close()
        if starter.stdin:
            with starter.stdin:
                pickle.dump(self._world, starter.stdin)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def send(self, devices: Sequence[int], request: Request) -> None:
        content = request.to_bytes()
        for device in devices:
            self._unanswered[device].append(request.label)
            with suppress(OSError):  # `receive` reports a worker that has gone.
                self._connections[device].send_bytes(content)

    def receive(self) -> tuple[int, Any]:
        """The next answer from any device. A death is reported before the errors that it causes in others."""
        answers = []
        for connection in wait(self._connections):
            assert isinstance(connection, Connection)
            device = self._connections.index(connection)
            if _has_closed(connection):
                raise self._failure(device, "its process ended, perhaps killed for want of memory")
            answers.append(device)
        answer = self._connections[answers[0]].recv()
        if isinstance(answer, Failure):
            raise self._failure(answers[0], answer.description)
        self._unanswered[answers[0]].popleft()
        return answers[0], answer

    def ask_all(self, request: Request) -> list[Any]:
        self.send(range(self.devices), request)
        answers = dict(self.receive() for _ in range(self.devices))
        return [answers[device] for device in range(self.devices)]

    def _failure(self, device: int, description: str) -> RunError:
        doing = next(iter(self._unanswered[device]), "while waiting")
        return RunError(f"device {device} failed {doing}: {description} (see {self._world.log(device)})")

    def _stop(self, starter: subprocess.Popen[bytes]) -> None:
        for connection in self._connections:
            connection.close()
        with suppress(subprocess.TimeoutExpired):
            starter.wait(_GRACE_S)
        # Also ends whatever a reward function started.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(starter.pid, signal.SIGKILL)
        starter.wait()


def _has_closed(connection: Connection) -> bool:
    """For a connection that is ready to read."""
    with socket.socket(fileno=os.dup(connection.fileno())) as peeker:
        try:
            return not peeker.recv(1, socket.MSG_PEEK)
        except ConnectionError:
            return True


def _environment(is_cpu: bool) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        # Megatron relies on kernels starting in the order in which they were issued.
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        # Calls of very different sizes take turns on a device, which would fragment fixed segments.
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "TOKENIZERS_PARALLELISM": "false",
        "TORCHDYNAMO_DISABLE": "1",
    }
    defaults |= KEEP_FREED_MEMORY if is_cpu else {}
    fixed = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "PYTHONPATH": os.pathsep.join(sys.path)}
    return defaults | dict(os.environ) | fixed | ({"CUDA_VISIBLE_DEVICES": ""} if is_cpu else {})
