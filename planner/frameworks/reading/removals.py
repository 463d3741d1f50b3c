"""Reads advice that takes flags away, as in `--context-parallel-size 1, and remove --colocate`."""

from collections.abc import Sequence
from dataclasses import replace

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import Dialect


def split_removals(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the settings to add, and the flags to remove."""
    if words and words[0] == "remove":
        return (), words[1:]
    for index, word in enumerate(words):
        if word.endswith(",") and [*words[index + 1 : index + 3]] == ["and", "remove"]:
            return [*words[:index], word.removesuffix(",")], words[index + 3 :]
    return words, ()


def without_flags(dialect: Dialect, config: Config, flags: Sequence[str]) -> Config:
    if not flags:
        return config
    has = {f"--{each.key}" for each in config.written}
    if missing := [flag for flag in flags if flag not in has]:
        raise InputError(f"{config.origin}: has no flag '{missing[0]:.60}' to remove; 'remove' comes last, with flags")
    kept = tuple(each for each in config.written if f"--{each.key}" not in flags)
    return dialect.reread(replace(config, written=kept))
