"""Reads a run's records as streams, in bounded memory. The run may be going on, or have been killed in mid-write."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from realplan.planner.errors import InputError
from realplan.planner.io.files import parse_json_object

TRACE_NAME = "trace.json"
# The trace in brief: a line for each step since the run last resumed or switched plans, with its calls' times.
CALL_TIMES_NAME = "call_times.jsonl"

_MOST_LINE_CHARS = 2**26
# No event is longer than a block.
_BLOCK_CHARS = 2**20
_TRACE_OPENING = re.compile(r'\s*\{\s*"traceEvents"\s*:\s*\[')
_SEPARATOR = re.compile(r"[\s,]*")


def lines_from(path: Path, first_step: int) -> Iterator[dict[str, Any]]:
    """Yield the lines of a JSONL file from a step on, but for a last one that is unfinished."""
    with _opened(path) as file:
        for number, text in enumerate(iter(partial(file.readline, _MOST_LINE_CHARS), ""), start=1):
            if len(text) == _MOST_LINE_CHARS:
                raise InputError(f"{path}, line {number}: is too long for a run's record")
            if text.isspace():
                continue
            try:
                line = parse_json_object(text, path, number)
            except InputError:
                if text.endswith("\n"):
                    raise
                return
            if not isinstance(step := line.get("step"), int) or step >= first_step:
                yield line


def values_of(path: Path, first_step: int, name: str) -> list[float]:
    """Return a number from each line of a JSONL file that has one, from a step on."""
    return [value for line in lines_from(path, first_step) if isinstance(value := line.get(name), int | float)]


def trace_events(path: Path) -> Iterator[Any]:
    """Yield a trace's events, but for a last one that is unfinished. All may be on one line."""
    with _opened(path) as file:
        text = file.read(_BLOCK_CHARS)
        if not (opening := _TRACE_OPENING.match(text)):
            raise InputError(f"{path}: is not a run's trace, which begins with traceEvents")
        text = text[opening.end() :]
        while True:
            events, text = _leading_values(text)
            yield from events
            if text.startswith("]") or not (block := file.read(_BLOCK_CHARS)):
                return
            if len(text) > _BLOCK_CHARS:
                raise InputError(f"{path}: is not a run's trace, because {text[:40]!r} begins no event")
            text += block


def _leading_values(text: str) -> tuple[list[Any], str]:
    """Return the whole JSON values with which a part of a list begins, and the text after them."""
    decoder, values, end = json.JSONDecoder(), [], 0
    while separator := _SEPARATOR.match(text, end):
        try:
            value, end = decoder.raw_decode(text, separator.end())
        except (ValueError, RecursionError):
            end = separator.end()
            break
        values.append(value)
    return values, text[end:]


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
