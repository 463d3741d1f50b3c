"""Lets a command outlast its readers: a pipe that closes, a terminal that hangs up, or a log whose disk is full."""

import sys
from contextlib import suppress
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


def outlast(name: Literal["stdout", "stderr"]) -> None:
    """Ignore failures to write to a stream until the process ends. It is for one that carries no result."""
    if (stream := getattr(sys, name)) and not isinstance(stream, _Lossy):
        setattr(sys, name, _Lossy(stream))
