"""Writes commands that can be pasted into a shell."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path


def command_line(words: Iterable[str]) -> str:
    """Quote each word. Control characters are spelled out in the `$'...'` of bash and zsh, and so are safe to print."""
    return " ".join(shlex.quote(word) if word.isprintable() else f"$'{''.join(map(_escaped, word))}'" for word in words)


def _escaped(char: str) -> str:
    is_plain = char.isprintable() and char not in "\\'"
    return char if is_plain else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char))


def as_argument(path: Path) -> str:
    """Return a path that a command does not take for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)
