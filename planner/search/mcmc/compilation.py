"""Tells the user when numba compiles the search's kernels, which it does not if its cache has them."""

from contextlib import AbstractContextManager

from numba.core import event

from realplan.planner.report.progress import Status


class _Announcer(event.Listener):  # type: ignore[misc]
    def __init__(self, status: Status) -> None:
        self._status, self._has_told = status, False

    def on_start(self, _: event.Event) -> None:
        if not self._has_told:
            self._has_told = True
            self._status("Compiling the search's kernels for some 20 s, once for each kind of job")

    def on_end(self, _: event.Event) -> None:
        """Leave the status to whatever comes next."""


def announcing_compilation(status: Status) -> AbstractContextManager[None]:
    listening: AbstractContextManager[None] = event.install_listener("numba:compile", _Announcer(status))
    return listening
