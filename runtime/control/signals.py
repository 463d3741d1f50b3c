"""Puts off SIGTERM, Ctrl-C and the loss of the terminal until the run has saved."""

import logging
import signal
import threading
import time
from typing import Any, Self

logger = logging.getLogger("realplan")

# `timeout` and some schedulers signal a process and then its group, which is still one request.
_ECHO_S = 1.0


class StopRequest:
    """Holds the first signal back, and delivers it at the end of the context. A second one is delivered at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._signalled_s = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop_listening()
        if self.number and kind is None:
            signal.raise_signal(self.number)

    def listen(self) -> None:
        """Start to hold signals back, now that there is something to save.

        Python lets only the main thread handle signals.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._handle)

    def ask(self, number: int) -> None:
        if self.number is None:
            self.number = number
            name = signal.Signals(number).name
            logger.warning("%s: finishing the steps under way, then saving. Signal again to stop at once.", name)

    def _handle(self, number: int, _: object) -> None:
        self._signalled_s = self._signalled_s or time.monotonic()
        if time.monotonic() - self._signalled_s > _ECHO_S:
            self._stop_listening()
            signal.raise_signal(number)
        self.ask(number)

    def _stop_listening(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
