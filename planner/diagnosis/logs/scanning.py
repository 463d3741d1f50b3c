"""Finds the few telling lines of a log of any size, in bounded memory.

Most of a log is noise, so it is never split into lines: `str.find` jumps from one marker to the next.
"""

import fileinput
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from realplan.planner.errors import InputError
from realplan.planner.io.files import refuse_device

_BLOCK_CHARS = 2**22
# A line is cut this far before and after its marker. A config that spans lines must end within `_AHEAD_CHARS`.
_LINE_CHARS, _AHEAD_CHARS = 2**16, 2**20
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Hit(NamedTuple):
    """Holds a line that has a marker, as a span of the text around it."""

    marker: str
    text: str
    start: int
    stop: int

    @property
    def line(self) -> str:
        """Return the line without colour codes. It ends in a newline unless it was cut."""
        return without_colours(self.text[self.start : self.stop])

    @property
    def horizon(self) -> int:
        """Return how far into `text` a config that begins on this line may reach."""
        return min(len(self.text), self.start + _AHEAD_CHARS)


def without_colours(text: str) -> str:
    return _ESCAPE.sub("", text) if "\x1b" in text else text


@contextmanager
def opened(path: Path) -> Iterator[IO[str]]:
    """Open a log as text, in which a progress bar's carriage return ends a line and no byte is an error."""
    try:
        refuse_device(path)
        with fileinput.hook_compressed(path, "r", encoding="utf-8-sig", errors="replace") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error})") from None
    except (EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be unpacked ({error}); unpack what there is, and give that") from None


class Scanner:
    """Yields each line that has one of the markers, which may change on the way. Then `ending` is the text's end."""

    def __init__(self, file: IO[str], markers: Callable[[], Collection[str]]) -> None:
        self._file, self._markers = file, markers
        self.ending = ""

    def __iter__(self) -> Iterator[Hit]:
        text, at = "", 0
        while block := self._file.read(_BLOCK_CHARS):
            text += block
            limit = _line_end(text, len(text) - _AHEAD_CHARS) if len(text) - _AHEAD_CHARS > at else at
            yield from _hits(text, at, limit, self._markers())
            dropped = max(0, limit - _LINE_CHARS)
            text, at = text[dropped:], limit - dropped
        yield from _hits(text, at, len(text), self._markers())
        self.ending = without_colours(text[-_LINE_CHARS:])


def _hits(text: str, at: int, limit: int, markers: Collection[str]) -> Iterator[Hit]:
    """Yield a line once for each marker that begins on it from `at` on and before `limit`."""
    found = []
    for marker in markers:
        position, end = at, limit + len(marker) - 1
        while (position := text.find(marker, position, end)) >= 0:
            found.append((position, marker, stop := _line_end(text, position)))
            position = stop
    for position, marker, stop in sorted(found):
        earliest = max(0, position - _LINE_CHARS)
        yield Hit(marker, text, text.rfind("\n", earliest, position) + 1 or earliest, stop)


def _line_end(text: str, position: int) -> int:
    return text.find("\n", position, position + _LINE_CHARS) + 1 or min(len(text), position + _LINE_CHARS)
