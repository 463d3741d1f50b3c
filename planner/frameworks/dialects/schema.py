"""Reads a framework's table of keys. docs/architecture.md describes the file."""

import csv
import json
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, NamedTuple

# In the column of defaults: the framework reads this key, but its own files do not list it.
_UNLISTED = "+"
# OmegaConf's mark for a value that the user must give.
REQUIRED = "???"


class Key(NamedTuple):
    """Describes a key. Its `type` is int, number, bool, flag, text, list or any, or else its choices, as in `a|b`."""

    type: str
    default: Any = None
    is_listed: bool = True


class _Row(NamedTuple):
    name: str
    first: str
    last: str
    variants: list[str]
    key: Key


class Schema:
    """Holds the keys of one version. A name that ends in `*` stands for whatever is passed on to another program."""

    def __init__(self, keys: dict[str, Key]) -> None:
        self.keys = {name: key for name, key in keys.items() if not name.endswith("*")}
        self._open = tuple(name.removesuffix("*") for name in keys if name.endswith("*"))

    def get(self, name: str) -> Key | None:
        if name in self.keys:
            return self.keys[name]
        if name in self._sections:
            return Key("any", {})
        return Key("any", is_listed=False) if name.startswith(self._open) else None

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: key.default for name, key in self.keys.items() if key.is_listed}

    @cached_property
    def _sections(self) -> set[str]:
        return {name[:index] for name in self.keys for index, letter in enumerate(name) if letter == "."}


@cache
def schema_of(framework: str, versions: Sequence[str], version: str, variants: Collection[str] | None) -> Schema:
    """Return the keys of one of a framework's `versions`. Without `variants`, those of every variant count."""
    wanted = versions.index(version)
    return Schema(
        {
            row.name: row.key
            for row in _rows(framework)
            if versions.index(row.first or versions[0]) <= wanted <= versions.index(row.last or versions[-1])
            and (variants is None or not row.variants or any(variant in variants for variant in row.variants))
        }
    )


@cache
def _rows(framework: str) -> list[_Row]:
    text = files(__package__).joinpath("keys", f"{framework}.csv").read_text(encoding="utf-8")
    return [
        _Row(name, first, last, variants.split(), _key(kind, default))
        for name, first, last, variants, kind, default in list(csv.reader(text.splitlines()))[1:]
    ]


def _key(kind: str, default: str) -> Key:
    return Key(kind, is_listed=False) if default == _UNLISTED else Key(kind, json.loads(default or "null"))
