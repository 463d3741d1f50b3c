"""Finds the files of a run's plan, after its folder has moved with them or without them."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

logger = logging.getLogger("realplan")

# A path that leaves the folder, and after it perhaps the name of a function.
_OUTSIDE = re.compile(r"(\.\.(?:/.*?)?)((?<=\.py):\w+)?", re.DOTALL)
# What is under these keys is the user's own, and never a path.
_OPAQUE = ("kwargs", "chat_template_kwargs", "sampling", "logging")


def with_files_found(document: Any, saved_in: Path, folder: Path) -> Any:
    """Return a plan's keys, with an absolute path for each file that stayed behind.

    The place from which more of the paths lead to a file goes first, so that a namesake does not pass for a run's file.
    """
    paths: set[str] = set()

    def note(path: str) -> str:
        paths.add(path)
        return path

    _with_paths(document, note)
    here, behind = ({path for path in paths if os.path.exists(_seen_from(base, path))} for base in (folder, saved_in))  # noqa: PTH110
    stayed = behind if len(behind) > len(here) else behind - here
    for path in sorted(stayed & here):
        if (used := _seen_from(saved_in, path)) != (namesake := _seen_from(folder, path)):
            logger.warning("This plan's folder has moved from %s, so %s is used and not %s.", saved_in, used, namesake)
    return _with_paths(document, lambda path: _seen_from(saved_in, path) if path in stayed else path)


def _seen_from(folder: Path, path: str) -> str:
    return os.path.normpath(folder / path)


def _with_paths(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: part if key in _OPAQUE else _with_paths(part, change) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, change) for item in value]
    match = isinstance(value, str) and _OUTSIDE.fullmatch(value)
    return change(match[1]) + (match[2] or "") if match else value
