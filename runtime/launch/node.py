"""The workers of one machine: their processes, and the pipes to them. Each launcher drives one of these a node."""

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import Empty, SimpleQueue

import psutil

STACKS_SIGNAL = signal.SIGUSR1
_GRACE_S = 10.0
_STACKS_WAIT_S = 0.5
_LOG_END_BYTES = 2000


@dataclass(frozen=True)
class World:
    """What a machine's workers need to join the others."""

    devices: int
    own: range
    is_cpu: bool
    devices_sharing_the_host: int
    # What the requests will import.
    modules: tuple[str, ...]
    # Without a folder, the logs go when the workers do.
    logs: Path | None
    # The address and port where device 0 listens. Workers on one machine meet in a file instead.
    meeting_point: tuple[str, int] | None = None
    # For tests of NCCL on a machine with one GPU.
    shares_one_gpu: bool = False


@dataclass(frozen=True)
class Start:
    """What the starter is given. The numbers are file descriptors."""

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
    node: str
    pid: int


@dataclass(frozen=True)
class Terminated:
    """A worker got SIGTERM, as all of a job's processes do from a scheduler. It carries on."""


@dataclass(frozen=True)
class Failure:
    description: str
    # The error came from a connection, so the fault is probably at its other end.
    blames_a_peer: bool = False
    # The most that it used, where memory may be the cause.
    memory_bytes: int | None = None
    log_end: str = ""


# Bytes are the pickled answer to a request.
Message = bytes | Started | Terminated | Failure


@dataclass(frozen=True)
class Snapshot:
    is_stopped: bool
    # As faulthandler writes them.
    stacks: str


class Node:
    """No method waits for a worker, so one that hangs cannot hang the controller."""

    def __init__(
        self, world: World, environment: Mapping[str, str], listener: int | None = None, name: str | None = None
    ) -> None:
        self._messages = SimpleQueue[tuple[int, Message]]()
        self._pids: dict[int, int] = {}
        self._control, far_control = Pipe()
        near, far = zip(*(Pipe() for _ in world.own), strict=True)
        self._connections: dict[int, Connection] = dict(zip(world.own, near, strict=True))
        self._senders = {device: ThreadPoolExecutor(1) for device in world.own}
        scratch, sockets = Path(tempfile.mkdtemp(prefix="realplan-")), tuple(end.fileno() for end in far)
        self._start = Start(world, name or socket.gethostname(), scratch, far_control.fileno(), sockets, listener)
        first_log = self._start.log(world.own[0])
        first_log.parent.mkdir(parents=True, exist_ok=True)
        with first_log.open("ab") as log:
            self._starter = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "realplan.runtime.launch.spawn"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[far_control.fileno(), *sockets, *([] if listener is None else [listener])],
                env=environment,
                # Ctrl-C then reaches only the controller, and one signal reaches all the workers.
                start_new_session=True,
            )
        for end in (far_control, *far):
            end.close()
        assert self._starter.stdin
        with self._starter.stdin:
            pickle.dump(self._start, self._starter.stdin)
        self._readers = [threading.Thread(target=self._read_worker, args=(d,), daemon=True) for d in world.own]
        self._readers.append(threading.Thread(target=self._read_starter, daemon=True))
        for reader in self._readers:
            reader.start()

    def send(self, devices: Sequence[int], content: bytes) -> None:
        for device in devices:
            self._senders[device].submit(self._connections[device].send_bytes, content)

    def poll(self, timeout_s: float) -> list[tuple[int, Message]]:
        """All that has arrived, each with its device."""
        messages = []
        with suppress(Empty):
            messages.append(self._messages.get(timeout=timeout_s))
            while True:
                messages.append(self._messages.get_nowait())
        return messages

    def snapshots(self) -> dict[int, Snapshot]:
        """Each worker writes its stacks to its log from a signal handler, which needs no help from Python."""
        sizes = {device: self._start.log(device).stat().st_size for device in self._pids}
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
        """Returns when the workers have gone."""
        connections = [self._control, *self._connections.values()]
        for connection in connections:
            # Unlike closing, this wakes the threads that use it.
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        with suppress(subprocess.TimeoutExpired):
            self._starter.wait(_GRACE_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._starter.pid, signal.SIGKILL)
        self._starter.wait()
        for sender in self._senders.values():
            sender.shutdown(cancel_futures=True)
        for reader in self._readers:
            reader.join()
        for connection in connections:
            connection.close()
        shutil.rmtree(self._start.scratch, ignore_errors=True)

    def _read_worker(self, device: int) -> None:
        """The starter reports a worker's end, because it knows the cause."""
        with suppress(EOFError, OSError):
            while True:
                self._pass_on(device, self._connections[device].recv())

    def _read_starter(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._pass_on(*self._control.recv())
        self._pass_on(self._start.world.own[0], Failure("the process that starts this node's workers ended"))

    def _pass_on(self, device: int, message: Message) -> None:
        if isinstance(message, Started):
            self._pids[device] = message.pid
        elif isinstance(message, Failure):
            message = replace(message, log_end=self._log_from(device, -_LOG_END_BYTES))
        self._messages.put((device, message))

    def _log_from(self, device: int, offset: int) -> str:
        """A negative offset counts from the end."""
        with suppress(OSError), self._start.log(device).open("rb") as log:
            log.seek(offset if offset >= 0 else max(0, log.seek(0, os.SEEK_END) + offset))
            return log.read().decode(errors="replace")
        return ""
