"""Brings overrides into the form of `--set`, and looks up the keys that they name."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.io.documents import SHORTHANDS, SOURCES, to_one_line

Overrides = Iterable[str] | Mapping[str, Any]


def as_assignments(overrides: Overrides) -> tuple[str, ...]:
    """Return `KEY=VALUE` strings. In a mapping, `{"cluster": {"nodes": 4}}` leaves the section's other keys alone."""
    if not isinstance(overrides, Mapping):
        return (overrides,) if isinstance(overrides, str) else tuple(overrides)
    values: dict[str, Any] = {}
    for key, value in overrides.items():
        is_section = "." not in str(key) and isinstance(value, Mapping) and value
        values |= {f"{key}.{name}": part for name, part in value.items()} if is_section else {key: value}
    return tuple(f"{key}={_as_yaml(key, value)}" for key, value in values.items())


def _as_yaml(key: str, value: Any) -> str:
    try:
        return to_one_line(json.loads(json.dumps(value, default=_plain)))
    except (TypeError, ValueError):
        raise InputError(f"overrides: {key}: a job's file cannot hold {value!r:.60}") from None


def _plain(value: Any) -> Any:
    """Return a numpy value or a path as what JSON has for it."""
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def value_at(document: Mapping[str, Any], key: str) -> Any:
    """Return what a document gives for a dotted key, or None."""
    value: Any = document
    names = key.split(".")
    for parent, name in zip(["", *names], names, strict=False):
        if isinstance(value, Mapping):
            value = value.get(name)
        elif isinstance(value, list) and name.isdecimal():
            value = value[int(name)] if int(name) < len(value) else None
        elif name not in (SHORTHANDS.get(parent), *SOURCES):
            return None
    return value
