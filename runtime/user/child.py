"""Starts and ends a child process for the user's code, and connects the two sides.

Nothing but killing its process stops code that takes over SIGALRM, swallows every exception, or sits in C code. The
child is a new interpreter, because neither CUDA nor a worker's threads survive a fork.
"""

import faulthandler
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import psutil

from realplan.planner.errors import InputError, RunError, describe_exit
from realplan.planner.io.streams import outlast

T = TypeVar("T")

# A child that closes its connection is usually about to exit, with a status that is worth reporting.
_EXITING_S = 1.0


class Child:
    """Runs a module, whose main part calls `greet_parent`, and waits until it has imported the user's code."""

    def __init__(self, module: str, opening: tuple[Any, ...], name: str, variables: Mapping[str, str]) -> None:
        self.connection, far = Pipe()
        with far, _holding_back_sigterm():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", module, str(far.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        try:
            self.connection.send(opening)
            problem = self.connection.recv()
        except (EOFError, OSError):
            problem = f"{name}: the process that imports it {self.fate()}"
        if problem:
            self.close()
            raise RunError(problem)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fate(self) -> str:
        """Say what became of a child whose connection has ended."""
        try:
            return describe_exit(self._process.wait(_EXITING_S))
        except subprocess.TimeoutExpired:
            return "closed its connection"

    def kill(self) -> None:
        """Kill the child, with whatever it has started."""
        descendants = []
        if self.is_alive:
            with suppress(psutil.Error):
                descendants = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self.connection.close()


def greet_parent(load: Callable[..., T]) -> tuple[Connection, T]:
    """In the child, load the user's code from the parent's opening, or tell the parent why not and exit."""
    parent = Connection(int(sys.argv[1]))
    faulthandler.enable()
    outlast("stdout", "stderr")
    os.set_inheritable(parent.fileno(), False)
    # A scheduler sends SIGTERM to all of a job's processes, and the run needs this one until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        loaded = load(*parent.recv())
    except InputError as error:
        parent.send(str(error))
        sys.exit()
    parent.send(None)
    return parent, loaded


@contextmanager
def _holding_back_sigterm() -> Iterator[None]:
    """Block SIGTERM, which a child that starts now then gets only once it is ready for it."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
