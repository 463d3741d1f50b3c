"""Lets a process outlast its readers: a pipe that closes, a terminal that hangs up, or a log whose disk is full."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TextIO


class _Lossy:
    """Wraps a stream, and drops what it cannot take."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def outlast(*names: Literal["stdout", "stderr"]) -> None:
    """Ignore failures to write to these streams from now on. It is for those that carry no result."""
    for name in names:
        if (stream := getattr(sys, name)) and not isinstance(stream, _Lossy):
            setattr(sys, name, _Lossy(stream))


@contextmanager
def outlasting_both() -> Iterator[None]:
    """Ignore failures to write to either stream, for a while."""
    streams = sys.stdout, sys.stderr
    outlast("stdout", "stderr")
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams
