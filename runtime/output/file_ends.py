"""Writes at the end of a file, so that a full disk leaves the file as it was."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def replace_end(path: Path, old: str, new: Iterable[str]) -> None:
    """Replace the text with which a file ends by the parts of `new`. On `OSError`, the old end comes back."""
    size = path.stat().st_size
    start = size - len(old.encode())
    try:
        _write_from(path, start, new)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
            _write_from(path, start, [old])
        raise


def _write_from(path: Path, start: int, parts: Iterable[str]) -> None:
    with path.open("r+b") as file:
        file.seek(start)
        file.writelines(part.encode() for part in parts)
