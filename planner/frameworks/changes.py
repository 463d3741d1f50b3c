"""Defines a change to a launch's words, and applies it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.reading.command_line import program_index, written_in

_FLAG = re.compile(r"--[A-Za-z]|-c[np]$")


class Change(NamedTuple):
    """Holds the words of one setting, as a launch has them and as it should. Either may be empty."""

    key: str
    old: tuple[str, ...]
    new: tuple[str, ...]


def applied(dialect: Dialect, words: Sequence[str], changes: Sequence[Change]) -> list[str]:
    """Return a launch's words with some changes made. What is new goes at the end, and a repeated key goes whole."""
    replacements = {change.key: change.new for change in changes if change.old}
    result: list[str] = []
    for key, setting in settings_in(dialect, words):
        if key in replacements:
            result += replacements[key]
            replacements[key] = ()
        else:
            result += setting
    return result + [word for change in changes if not change.old for word in change.new]


def settings_in(dialect: Dialect, words: Sequence[str]) -> Iterator[tuple[str | None, tuple[str, ...]]]:
    """Split a launch into settings, each with its key. The program, and a word that sets several keys, have none."""
    program = program_index(dialect, words)
    start = 0 if program is None else program + 1
    yield None, tuple(words[:start])
    while start < len(words):
        end = start + 1
        if _FLAG.match(words[start]) and "=" not in words[start]:
            most = len(words) if dialect.syntax == "flags" else min(end + 1, len(words))
            while end < most and not _FLAG.match(words[end]):
                end += 1
        keys = [each.key for each in written_in(dialect, words[start : start + 1], Notes())]
        is_one = len(keys) == 1 and "={" not in words[start]
        yield keys[0] if is_one else None, tuple(words[start:end])
        start = end
