"""Calls a reward function that has `timeout_s` in a child process, and kills that when a call overruns.

Nothing else stops a function that takes over SIGALRM, swallows every exception, or sits in C code. The child is a new
interpreter, because neither CUDA nor a worker's threads survive a fork. It calls the function in its main thread.
"""

import faulthandler
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

import psutil

from realplan.planner.errors import InputError, RunError, describe_exit
from realplan.planner.io.streams import outlast
from realplan.planner.spec.rewards import RewardFunction
from realplan.runtime.user.imports import code_of
from realplan.runtime.user.reward_calls import Answer, Calls, Failure, RewardCaller, Watcher, ends_the_run

# The child cancels coroutines itself, which keeps the others running. This is its time to say so.
_CANCELLING_S = 1.0
# A child that closes its connection is usually about to exit, with a status that is worth reporting.
_EXITING_S = 1.0


class _Loss(NamedTuple):
    """Says why a child gave no more answers, and in which call if only one was running."""

    failure: Failure
    call: int | None


class RewardProcess:
    """Answers as a `RewardCaller` does, for calls of one sample each. The child starts when it is first needed."""

    _connection: Connection

    def __init__(self, spec: RewardFunction, steps: int, environment: Mapping[str, str]) -> None:
        assert spec.timeout_s
        self._spec, self._timeout_s, self._environment = spec, spec.timeout_s, environment
        # The file is read once, so that a child which starts late in a run does not pick up edits.
        self._opening = spec, steps, code_of(spec.function)
        self._child: subprocess.Popen[bytes] | None = None

    def close(self) -> None:
        """Kill the child, with whatever it has started."""
        if not self._child:
            return
        descendants = []
        if self._child.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self._child.pid).children(recursive=True)
        self._child.kill()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        self._child.wait()
        self._connection.close()
        self._child = None

    def answer(self, calls: Calls, step: int) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        groups = [list(calls)]
        while groups and not any(ends_the_run(self._spec, answer) for answer in answers.values()):
            if not (group := groups.pop()):
                continue
            answered, loss = self._attempt({call: calls[call] for call in group}, step)
            answers |= answered
            # A coroutine that was cancelled may have left a thread behind.
            if loss or any(answer.outcomes == [Failure.after(self._timeout_s)] for answer in answered.values()):
                self.close()
            left = [call for call in group if call not in answers]
            if not (loss and left):
                continue
            if loss.call is None and len(left) > 1:
                # Any of the coroutines may have held up all the others. Halving finds it.
                groups += [left[len(left) // 2 :], left[: len(left) // 2]]
            else:
                culprit = left[0] if loss.call is None else loss.call
                answers[culprit] = Answer([loss.failure], {})
                groups.append([call for call in left if call != culprit])
        return answers

    def _attempt(self, calls: Calls, step: int) -> tuple[dict[int, Answer], _Loss | None]:
        """Return the answers that the child gives, until it has finished or is lost."""
        if not self._child or self._child.poll() is not None:
            self._start()
        answers: dict[int, Answer] = {}
        running: int | None = None
        try:
            self._connection.send((calls, step))
            while self._connection.poll(self._timeout_s + (_CANCELLING_S if running is None else 0)):
                match self._connection.recv():
                    case "entered", call:
                        running = call
                    case "awaiting", _:
                        running = None
                    case "answered", (call, answer):
                        running, answers[call] = None, answer
                    case "finished", _:
                        return answers, None
        except (EOFError, OSError):
            return answers, _Loss(Failure("crash", f"its process {self._fate()}"), running)
        return answers, _Loss(Failure.after(self._timeout_s), running)

    def _start(self) -> None:
        """Start a child, and wait until it has imported the function, which no sample is charged for."""
        self.close()
        self._connection, far = Pipe()
        with far, _holding_back_sigterm():
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(far.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env={**os.environ, **self._environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        try:
            self._connection.send(self._opening)
            problem = self._connection.recv()
        except (EOFError, OSError):
            problem = f"{self._spec.function}: the process that imports it {self._fate()}"
        if problem:
            self.close()
            raise RunError(problem)

    def _fate(self) -> str:
        assert self._child
        try:
            return describe_exit(self._child.wait(_EXITING_S))
        except subprocess.TimeoutExpired:
            return "closed its connection"


class _Reporter(Watcher):
    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def entered(self, call: int) -> None:
        self._parent.send(("entered", call))

    def awaiting(self) -> None:
        self._parent.send(("awaiting", None))

    def answered(self, call: int, answer: Answer) -> None:
        self._parent.send(("answered", (call, answer)))


@contextmanager
def _holding_back_sigterm() -> Iterator[None]:
    """Block SIGTERM, which a child that starts now then gets only once it is ready for it."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _serve(parent: Connection) -> None:
    faulthandler.enable()
    outlast("stdout", "stderr")
    os.set_inheritable(parent.fileno(), False)
    # A scheduler sends SIGTERM to all of a job's processes, and the run needs this one until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        caller = RewardCaller(*parent.recv())
    except InputError as error:
        parent.send(str(error))
        return
    parent.send(None)
    with suppress(EOFError):
        while True:
            calls, step = parent.recv()
            caller.answer(calls, step, _Reporter(parent))
            parent.send(("finished", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
