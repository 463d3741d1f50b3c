"""Keeps a process that serves the user's environments and tools, and finds the call that crashed or froze it.

Calls share one process, so one that crashes it, or that holds the interpreter's lock for good, takes the others along.
Each of those is then made again with a second process to itself, and only one that loses that too has failed.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import count

from realplan.planner.errors import RunError
from realplan.planner.spec.environment import Environment
from realplan.runtime.agents.requests import CallResult, Close, Request, Reset
from realplan.runtime.user.child import Child
from realplan.runtime.user.failure import Failure
from realplan.runtime.user.imports import code_of

logger = logging.getLogger("realplan")

# The server times calls itself, which keeps the others running. This is its time to say so.
_REPORTING_S = 2.0
_SERVER = f"{__package__}.server"


class ProcessLostError(Exception):
    def __init__(self, failure: Failure, calls: int) -> None:
        self.failure, self.calls = failure, calls


class Process:
    """Passes requests from any number of threads to one child."""

    def __init__(self, child: Child, timeout_s: float) -> None:
        self._child, self._timeout_s = child, timeout_s
        self._lock, self._sending, self._tickets = threading.Lock(), threading.Lock(), count()
        self._pending: dict[int, Future[CallResult]] = {}
        self._environments: set[int] = set()
        self._has_timed_out = False
        # Why it takes no more requests.
        self.loss: Failure | None = None
        threading.Thread(target=self._receive, daemon=True).start()

    def ask(self, request: Request) -> CallResult:
        """Wait for the answer to a request. Raises ProcessLostError."""
        future: Future[CallResult] = Future()
        with self._lock:
            if self.loss:
                raise ProcessLostError(self.loss, 0)
            self._pending[ticket := next(self._tickets)] = future
            if isinstance(request, Reset):
                self._environments.add(request.number)
            elif isinstance(request, Close):
                self._environments.discard(request.number)
        # A frozen child blocks sending too, so another thread keeps the time.
        watchdog = threading.Timer(self._timeout_s + _REPORTING_S, self.end, [Failure.after(self._timeout_s)])
        watchdog.daemon = True
        watchdog.start()
        try:
            with self._sending, suppress(OSError):
                self._child.connection.send((ticket, request))
            return future.result()
        finally:
            watchdog.cancel()

    @property
    def is_spent(self) -> bool:
        """Say whether all that it holds is what calls that timed out may have left running."""
        return self._has_timed_out and not self._pending and not self._environments

    def end(self, failure: Failure) -> None:
        """Kill the child, and fail the requests that it has not answered."""
        with self._lock:
            self.loss = self.loss or failure
            pending, self._pending = self._pending, {}
        self._child.kill()
        for future in pending.values():
            future.set_exception(ProcessLostError(self.loss, len(pending)))

    def _receive(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                ticket, answer = self._child.connection.recv()
                with self._lock:
                    self._has_timed_out |= isinstance(answer.outcome, Failure) and answer.outcome.is_timeout
                    if future := self._pending.pop(ticket, None):
                        future.set_result(answer)
        self.end(Failure.crash(self._child.fate()))
        with self._sending:
            self._child.connection.close()


class Host:
    def __init__(self, spec: Environment, variables: Mapping[str, str]) -> None:
        self._spec, self._variables = spec, variables
        # The files are read once, so that a process which starts late in a run does not pick up edits.
        self._code = {name: code_of(name) for name in spec.references}
        self._processes: dict[str, Process] = {}
        self._starting, self._alone = threading.Lock(), threading.Lock()
        self._is_closed = False

    def start(self) -> None:
        self._process("shared")

    def run(self, work: Callable[[Process], CallResult], place: str) -> CallResult:
        """Do one sample's work in a process, and again by itself if that is lost with other calls in it."""
        try:
            return work(self._process("shared"))
        except ProcessLostError as error:
            if error.calls == 1:
                return CallResult(error.failure)
            if error.calls and not self._is_closed:
                logger.warning(
                    "%s was one of %d calls in a process that was lost, and is made again by itself: %s",
                    *(place, error.calls, error.failure.description),
                )
        with self._alone:
            try:
                return work(self._process("alone"))
            except ProcessLostError as error:
                return CallResult(error.failure)

    def close(self) -> None:
        with self._starting:
            self._is_closed = True
            for process in self._processes.values():
                process.end(Failure.crash("was closed"))

    def _process(self, use: str) -> Process:
        with self._starting:
            if self._is_closed:
                raise RunError("the environments are closed")
            process = self._processes.get(use)
            if process and process.is_spent:
                process.end(Failure.crash("was replaced after a time-out"))
            if not process or process.loss:
                opening = self._spec.class_, self._code, self._spec.timeout_s
                child = Child(_SERVER, opening, ", ".join(self._code), self._variables)
                process = self._processes[use] = Process(child, self._spec.timeout_s)
            return process
