"""Puts a failure into words: which worker it was, in what, and who was waiting for it."""

import linecache
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from textwrap import indent

from realplan.planner.errors import RunError
from realplan.planner.spec.layout import describe_mesh
from realplan.runtime import user
from realplan.runtime.launch.node import Failure, Snapshot, Started

_FRAME = re.compile(r'File "(.*)", line (\d+) in (\S+)')
_WAITS = re.compile(r"/torch/distributed/|\.wait\(|\.synchronize\(|waiter\.acquire\(")
_CALLS_USER_CODE = user.__name__.replace(".", "/")
_FRAMES_SHOWN = 8


class WorkerError(RunError):
    """A worker failed or hangs. Each layer that the error passes through adds what it knows to `details`."""

    def __init__(self, headline: str, details: Iterable[str] = (), memory_bytes: int | None = None) -> None:
        super().__init__(headline)
        self.details, self.memory_bytes = list(details), memory_bytes

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *(indent(detail, "  ") for detail in self.details)])


@dataclass(eq=False)
class PendingRequest:
    """Tracks a request that some devices have yet to answer."""

    label: str
    limit_s: float
    unanswered: set[int]
    # Those that are still busy with earlier requests.
    absent: set[int]


@dataclass
class FailureReporter:
    """Knows what each worker is doing, and builds the error for one that fails or hangs."""

    # For each device, what it has yet to answer.
    pending: list[deque[PendingRequest]]
    logs: Path | None
    processes: dict[int, Started] = field(default_factory=dict)

    def failure(self, device: int, failure: Failure) -> WorkerError:
        log = f"Its log: {self.logs}/device-{device}.log" if self.logs else _section("Its log ends", failure.log_end)
        headline = f"{self._name(device)} failed {self._doing(device)}: {failure.description}"
        return WorkerError(headline, [*self._others(device), log], failure.memory_bytes)

    def hang(self, overdue: PendingRequest, snapshots: dict[int, Snapshot]) -> WorkerError:
        """Blame a worker that is silent or stopped, and failing that, one that is not waiting for another."""
        frames = {device: _main_frames(snapshot.stacks) for device, snapshot in snapshots.items()}
        stopped = {device for device, snapshot in snapshots.items() if snapshot.is_stopped}

        def most_suspect_first(device: int) -> tuple[bool, bool, bool, int]:
            return device not in stopped, bool(frames.get(device)), _is_waiting(frames.get(device, [])), device

        device = min(overdue.unanswered | stopped, key=most_suspect_first)
        stack = frames.get(device, [])
        if device in stopped:
            state = "its process is stopped"
        elif not stack:
            state = "its process does not respond"
        else:
            state = "every device in it waits for another" if _is_waiting(stack) else "its process is still busy"
        headline = (
            f"{self._name(device)} hangs {self._doing(device)}: {state}, past the limit of {overdue.limit_s:.0f} s"
        )
        details = list(self._others(device))
        if stack:
            lines = [f"{path}:{line} in {function}" for path, line, function in stack[:_FRAMES_SHOWN]]
            details.append(_section("Its stack, innermost first", "\n".join(lines)))
        if self.logs:
            details.append(f"Each running worker's stacks end its log, in {self.logs}")
        details.append("If it was only slow, raise --hang-after-s or --hang-factor.")
        return WorkerError(headline, details)

    def _name(self, device: int) -> str:
        process = self.processes.get(device)
        return f"device {device}" + (f" (node {process.node}, process {process.pid})" if process else "")

    def _doing(self, device: int) -> str:
        return self.pending[device][0].label if self.pending[device] else "while idle"

    def _others(self, culprit: int) -> Iterator[str]:
        groups = defaultdict(list)
        for device, pending in enumerate(self.pending):
            if pending and device != culprit:
                groups[culprit not in pending[0].unanswered, pending[0].label].append(device)
        for (is_apart, label), devices in sorted(groups.items()):
            yield f"{'Elsewhere' if is_apart else 'Waiting for it'}: {describe_devices(devices)} {label}"


def describe_devices(devices: Iterable[int]) -> str:
    ordered = sorted(devices)
    runs = [[device for _, device in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    listing = ", ".join(describe_mesh(range(run[0], run[-1] + 1)) for run in runs)
    return f"device{'s' if len(ordered) > 1 else ''} {listing}"


def _section(title: str, text: str) -> str:
    return f"{title}:\n{indent(text.rstrip(), '  ')}"


def _main_frames(stacks: str) -> list[tuple[str, str, str]]:
    """Return the path, line and function of each frame of the main thread, which faulthandler writes last."""
    return _FRAME.findall(stacks.rpartition("(most recent call first)")[2])


def _is_waiting(frames: list[tuple[str, str, str]]) -> bool:
    """Tell whether the innermost frame waits for a peer. A user's function that waits for its own lock does not."""
    if not frames or any(_CALLS_USER_CODE in path for path, _, _ in frames):
        return False
    path, line, _ = frames[0]
    return bool(_WAITS.search(path + linecache.getline(path, int(line))))
