"""Carries the controller's requests to the workers, and notices one that fails or hangs."""

import os
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from realplan.runtime.launch.diagnosis import FailureReporter, PendingRequest, WorkerError
from realplan.runtime.launch.node import Failure, Message, Node, Snapshot, Started, Terminated, UrgentAnswer, World
from realplan.runtime.launch.requests import URGENT, Answer, Request

# Makes glibc keep freed memory, as CUDA's allocator does.
# Faulting a model's pages in again takes longer than sending them.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# By default OpenMP's threads spin 30 times as long, and on a busy machine keep the thread they wait for off its core.
_BRIEF_SPINNING = {"GOMP_SPINCOUNT": "10000"}
_FOR_GPUS = {
    # Calls of very different sizes take turns on a device, which would fragment fixed segments.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
    # NCCL would register a CUDA graph's buffers, which crashes on expandable segments before Blackwell.
    "NCCL_GRAPH_REGISTER": "0",
}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_POLL_S = 0.25
# After a failure, how long to listen for what the others had finished, and for a peer that was the cause.
_SETTLING_S, _PEER_WAIT_S = 0.25, 5.0


class Workers(ABC):
    """Keeps workers alive for as long as its context lasts.

    Each answers its requests in order, and none outlives this process.
    """

    def __init__(self, devices: int, logs: Path | None) -> None:
        self.devices, self.logs = devices, logs and logs.resolve()
        self.were_terminated = False
        self._reporter = FailureReporter([deque() for _ in range(devices)], self.logs)
        self._answers: deque[tuple[int, bytes]] = deque()
        self._urgent_answers: dict[int, bytes] = {}
        self._failures: list[tuple[int, Failure]] = []
        self._error: WorkerError | None = None
        # Counts only the time spent listening, so that a controller that was suspended blames nobody.
        self._clock_s = 0.0
        self._deadlines_s: dict[PendingRequest, float] = {}

    @abstractmethod
    def __enter__(self) -> Self: ...

    @abstractmethod
    def __exit__(self, *_: object) -> None: ...

    @abstractmethod
    def _post(self, devices: Sequence[int], content: bytes) -> None: ...

    @abstractmethod
    def _poll(self, timeout_s: float) -> list[tuple[int, Message]]: ...

    @abstractmethod
    def _snapshots(self) -> dict[int, Snapshot]: ...

    def send(self, devices: Sequence[int], request: Request[Any]) -> None:
        self.send_each([(devices, request)])

    def send_each(self, versions: Sequence[tuple[Sequence[int], Request[Any]]]) -> None:
        """Send devices their own versions of one request, which have the same label and limit."""
        devices, first = [device for group, _ in versions for device in group], versions[0][1]
        pending = PendingRequest(first.label, first.limit_s, unanswered=set(devices), absent=set(devices))
        for device in devices:
            self._reporter.pending[device].append(pending)
            if len(self._reporter.pending[device]) == 1:
                self._reach(device)
        for group, request in versions:
            self._post(group, request.to_bytes())

    def receive(self) -> tuple[int, Any]:
        """Return the next answer from any device. Those that came before a failure are returned before it is raised."""
        while not self._answers:
            if self._error:
                raise self._error
            self._listen()
            if self._failures:
                self._error = self._reporter.failure(*self._first_cause())
            elif overdue := self._overdue():
                self._error = self._reporter.hang(overdue[0], self._snapshots())
        device, answer = self._answers.popleft()
        return device, pickle.loads(answer)

    def ask_all(self, request: Request[Answer]) -> list[Answer]:
        """Send a request to every device, and return their answers in order."""
        self.send(range(self.devices), request)
        answers = dict(self.receive() for _ in range(self.devices))
        return [answers[device] for device in range(self.devices)]

    @property
    def stuck(self) -> set[int]:
        """Return the devices that have failed or hang, and so answer nothing more in order."""
        return {device for device, _ in self._failures}.union(*(request.unanswered for request in self._overdue()))

    @property
    def ended(self) -> set[int]:
        """Return the devices whose process has gone."""
        return {device for device, failure in self._failures if failure.has_ended}

    def late_answers(self) -> Iterator[tuple[int, Any]]:
        """Listen for a moment after a failure, and yield what the other devices have answered."""
        self._listen()
        while self._answers:
            yield self.receive()

    def ask_urgently(self, devices: Sequence[int], request: Request[Answer]) -> list[Answer] | None:
        """Ask devices that may have failed, or be waiting for one that has. Return None unless all answer in time."""
        self._post(devices, URGENT + request.to_bytes())
        answers, deadline_s = self._urgent_answers, self._clock_s + request.limit_s
        while len(answers) < len(devices):
            if self._clock_s > deadline_s or self.ended.intersection(devices):
                return None
            self._listen()
        return [pickle.loads(answers.pop(device)) for device in devices]

    def _overdue(self) -> list[PendingRequest]:
        return [sent for sent, deadline_s in self._deadlines_s.items() if deadline_s < self._clock_s]

    def _listen(self) -> None:
        start_s = time.monotonic()
        messages = self._poll(_POLL_S)
        self._clock_s += min(time.monotonic() - start_s, 2 * _POLL_S)
        for device, message in messages:
            match message:
                case Started():
                    self._reporter.processes[device] = message
                case Terminated():
                    self.were_terminated = True
                case Failure():
                    self._failures.append((device, message))
                case UrgentAnswer(content):
                    self._urgent_answers[device] = content
                case bytes():
                    self._answers.append((device, message))
                    self._leave(device)

    def _reach(self, device: int) -> None:
        """Note that a device is at its next request, whose time starts once all its devices are."""
        request = self._reporter.pending[device][0]
        request.absent.remove(device)
        if not request.absent:
            self._deadlines_s[request] = self._clock_s + request.limit_s

    def _leave(self, device: int) -> None:
        request = self._reporter.pending[device].popleft()
        request.unanswered.remove(device)
        if not request.unanswered:
            del self._deadlines_s[request]
        if self._reporter.pending[device]:
            self._reach(device)

    def _first_cause(self) -> tuple[int, Failure]:
        """Wait for the failure that caused the others: a death breaks connections, whose errors can arrive first."""
        start_s = self._clock_s
        while True:
            device, failure = min(self._failures, key=lambda failed: failed[1].blames_a_peer)
            if self._clock_s - start_s >= (_PEER_WAIT_S if failure.blames_a_peer else _SETTLING_S):
                return device, failure
            self._listen()


class LocalWorkers(Workers):
    """Runs workers on this node alone. They meet through a file, and listen on loopback only, on free ports."""

    def __init__(
        self,
        devices: int,
        is_cpu: bool,
        logs: Path | None,
        modules: Sequence[str],
        devices_sharing_the_node: int | None = None,
        shares_one_gpu: bool = False,
    ) -> None:
        super().__init__(devices, logs)
        sharing = devices_sharing_the_node or devices
        self._world = World(devices, range(devices), is_cpu, sharing, tuple(modules), self.logs, None, shares_one_gpu)

    def __enter__(self) -> Self:
        self._node = Node(self._world, environment(self._world.is_cpu) | interface_settings(LOOPBACK))
        return self

    def __exit__(self, *_: object) -> None:
        self._node.stop()

    def _post(self, devices: Sequence[int], content: bytes) -> None:
        self._node.send(devices, content)

    def _poll(self, timeout_s: float) -> list[tuple[int, Message]]:
        return self._node.poll(timeout_s)

    def _snapshots(self) -> dict[int, Snapshot]:
        return self._node.snapshots()


def interface_settings(interface: str) -> dict[str, str]:
    """Return the variables that bind gloo and NCCL to one interface. Without the sign, NCCL takes a prefix."""
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def environment(is_cpu: bool) -> dict[str, str]:
    """Return the environment of the workers that this process starts."""
    defaults = {
        # Megatron relies on kernels starting in the order in which they were issued.
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "TORCHDYNAMO_DISABLE": "1",
    }
    defaults |= KEEP_FREED_MEMORY if is_cpu else _FOR_GPUS
    if is_cpu and "OMP_WAIT_POLICY" not in os.environ:
        defaults |= _BRIEF_SPINNING
    # NGC's containers turn TF32 on, which would round a job in fp32 almost as bf16 does.
    fixed = {"CUDA_VISIBLE_DEVICES": ""} if is_cpu else {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}
    fixed["PYTHONPATH"] = os.pathsep.join(sys.path)
    return defaults | dict(os.environ) | fixed
