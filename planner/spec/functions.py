"""Defines how a job names a Python function or class: as FILE.py:NAME, or as MODULE:NAME in an installed module."""

from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer, SerializationInfo, ValidationInfo

from realplan.planner.io.section import absolute, relative


def file_of(function: str) -> Path | None:
    """Return the file that defines a function, or None if an installed module does."""
    source = function.rpartition(":")[0]
    return Path(source) if source.endswith(".py") else None


def name_of(function: str) -> str:
    return function.rpartition(":")[2]


def _absolute(kind: str, function: str, info: ValidationInfo) -> str:
    source, _, name = function.rpartition(":")
    file, is_module = file_of(function), all(part.isidentifier() for part in source.split("."))
    if not name.isidentifier() or not (file or is_module):
        raise ValueError(f"write the {kind} as FILE.py:NAME or MODULE:NAME, not '{function}'")
    return f"{absolute(file, info)}:{name}" if file else function


def _relative(function: str, info: SerializationInfo) -> str:
    file = file_of(function)
    return f"{relative(file, info)}:{name_of(function)}" if file else function


Function = Annotated[str, AfterValidator(partial(_absolute, "function")), PlainSerializer(_relative)]
Class = Annotated[str, AfterValidator(partial(_absolute, "class")), PlainSerializer(_relative)]
