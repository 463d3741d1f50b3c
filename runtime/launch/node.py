"""Starts the worker processes of one node, and holds the pipes to them. A launcher drives one `Node` on each."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe
from pathlib import Path
from queue import Empty, SimpleQueue

import psutil

from realplan.runtime.launch.pipes import Pipes

STACKS_SIGNAL = signal.SIGUSR1
_GRACE_S = 10.0
_STACKS_WAIT_S = 0.5
_LOG_END_BYTES = 2000


@dataclass(frozen=True)
class World:
    """Holds what a node's workers need to join the others."""

    devices: int
    local_devices: range
    is_cpu: bool
    devices_sharing_the_node: int
    # Imported before the first request.
    modules: tuple[str, ...]
    # Without a folder, the logs go when the workers do.
    logs: Path | None
    # The address and port where device 0 listens. Workers on a single node meet in a file instead.
    meeting_point: tuple[str, int] | None = None
    # For tests of NCCL on a machine with one GPU.
    shares_one_gpu: bool = False


@dataclass(frozen=True)
class SpawnConfig:
    """Holds the input of the process that forks a node's workers. The numbers are file descriptors."""

    world: World
    node: str
    scratch: Path
    control: int
    sockets: tuple[int, ...]
    listener: int | None

    def log(self, device: int) -> Path:
        return (self.world.logs or self.scratch) / f"device-{device}.log"


@dataclass(frozen=True)
class Started:
    """A worker's process exists."""

    node: str
    pid: int


@dataclass(frozen=True)
class Terminated:
    """A worker got SIGTERM, as all of a job's processes do from a scheduler. It carries on."""


@dataclass(frozen=True)
class Failure:
    """A worker raised an exception, or its process ended."""

    description: str
    # The error came from a connection, so the fault is probably at its other end.
    blames_a_peer: bool = False
    # The most that it used, where memory may be the cause.
    memory_bytes: int | None = None
    log_end: str = ""
    # A worker that only raised still has its memory, and answers urgent requests.
    has_ended: bool = True


@dataclass(frozen=True)
class UrgentAnswer:
    """A worker's second thread has answered a request, whatever the first is doing."""

    content: bytes


# Bytes are the pickled answer to a request.
Message = bytes | UrgentAnswer | Started | Terminated | Failure


@dataclass(frozen=True)
class Snapshot:
    """Describes the state of a worker's process when a request is overdue."""

    is_stopped: bool
    # As faulthandler writes them.
    stacks: str


class Node:
    """Runs one node's worker processes. No method waits for a worker, so one that hangs cannot hang the controller."""

    def __init__(
        self, world: World, environment: Mapping[str, str], listener: int | None = None, name: str | None = None
    ) -> None:
        self._messages = SimpleQueue[tuple[int, Message]]()
        self._pids: dict[int, int] = {}
        self._control, far_control = Pipe()
        near, far = zip(*(socket.socketpair() for _ in world.local_devices), strict=True)
        for end in far:
            end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        scratch, sockets = Path(tempfile.mkdtemp(prefix="realplan-")), tuple(end.fileno() for end in far)
        self._config = SpawnConfig(
            world, name or socket.gethostname(), scratch, far_control.fileno(), sockets, listener
        )
        first_log = self._config.log(world.local_devices[0])
        first_log.parent.mkdir(parents=True, exist_ok=True)
        with first_log.open("ab") as log:
            self._spawner = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "realplan.runtime.worker.spawn"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[far_control.fileno(), *sockets, *([] if listener is None else [listener])],
                env=environment,
                # Ctrl-C then reaches only the controller, and one signal reaches all the workers.
                start_new_session=True,
            )
        far_control.close()
        for end in far:
            end.close()
        assert self._spawner.stdin
        with self._spawner.stdin:
            pickle.dump(self._config, self._spawner.stdin)
        self._pipes = Pipes(dict(zip(world.local_devices, near, strict=True)), self._pass_on, self._fail_unread)
        self._reader = threading.Thread(target=self._read_spawner, daemon=True)
        self._reader.start()

    def send(self, devices: Sequence[int], content: bytes) -> None:
        for device in devices:
            self._pipes.send(device, content)

    def poll(self, timeout_s: float) -> list[tuple[int, Message]]:
        """Return all messages that have arrived, each with its device."""
        messages = []
        with suppress(Empty):
            messages.append(self._messages.get(timeout=timeout_s))
            while True:
                messages.append(self._messages.get_nowait())
        return messages

    def snapshots(self) -> dict[int, Snapshot]:
        """Have each worker write its stacks to its log, from a signal handler that needs no help from Python."""
        sizes = {device: self._config.log(device).stat().st_size for device in self._pids}
        stopped = set()
        for device in sizes:
            with suppress(psutil.Error):
                process = psutil.Process(self._pids[device])
                if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    stopped.add(device)
                else:
                    process.send_signal(STACKS_SIGNAL)
        time.sleep(_STACKS_WAIT_S)
        return {device: Snapshot(device in stopped, self._log_from(device, size)) for device, size in sizes.items()}

    def stop(self) -> None:
        """End the workers, and return when they have gone."""
        # Unlike closing, this wakes the thread that reads it.
        with suppress(OSError), socket.socket(fileno=os.dup(self._control.fileno())) as duplicate:
            duplicate.shutdown(socket.SHUT_RDWR)
        self._pipes.close()
        with suppress(subprocess.TimeoutExpired):
            self._spawner.wait(_GRACE_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._spawner.pid, signal.SIGKILL)
        self._spawner.wait()
        self._reader.join()
        self._control.close()
        shutil.rmtree(self._config.scratch, ignore_errors=True)

    def _read_spawner(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._pass_on(*self._control.recv())
        self._pass_on(self._config.world.local_devices[0], Failure("the process that starts this node's workers ended"))

    def _pass_on(self, device: int, message: Message) -> None:
        if isinstance(message, Started):
            self._pids[device] = message.pid
        elif isinstance(message, Failure):
            message = replace(message, log_end=self._log_from(device, -_LOG_END_BYTES))
        self._messages.put((device, message))

    def _fail_unread(self, device: int, error: Exception) -> None:
        self._pass_on(device, Failure(f"its message cannot be read ({type(error).__name__}: {error})"))

    def _log_from(self, device: int, offset: int) -> str:
        """Return a worker's log from an offset on. A negative one counts from the end."""
        with suppress(OSError), self._config.log(device).open("rb") as log:
            log.seek(offset if offset >= 0 else max(0, log.seek(0, os.SEEK_END) + offset))
            return log.read().decode(errors="replace")
        return ""
