"""Holds what the frameworks that take their settings from argparse have in common."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, TypeVar

from realplan.planner.frameworks.config import Config, Settings, Written
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect, Release
from realplan.planner.frameworks.dialects.schema import Key, Schema
from realplan.planner.frameworks.shell.values import first_unknown
from realplan.planner.report.terminal import listed

_Release = TypeVar("_Release", bound=Release)
# Whether an assertion holds, and what to say if it does not.
Rule = tuple[object, str]
_MOST_NAMED = 3


def history(first: _Release, *later: tuple[str, str, dict[str, Any]]) -> tuple[_Release, ...]:
    """Return a framework's releases, from the first and each later one's name, commit and changes."""
    releases = [first]
    for name, commit, changes in later:
        releases.append(replace(releases[-1], name=name, commit=commit, **changes))
    return tuple(releases)


class _Parser(Schema):
    """Takes a flag as argparse does: the start of its name will do, where that is allowed."""

    def __init__(self, schema: Schema, abbreviable: tuple[str, ...], ignores_strays: bool) -> None:
        self.keys, self._ignores_strays = schema.keys, ignores_strays
        self._abbreviable = [name for name in schema.keys if name.startswith(abbreviable)]

    def meanings(self, name: str) -> list[str]:
        return [name] if name in self.keys else [other for other in self._abbreviable if other.startswith(name)]

    def get(self, name: str) -> Key | None:
        if not (meanings := self.meanings(name)):
            return None
        key = self.keys[meanings[0]]
        return Key("any") if len(meanings) > 1 or (key.type == "flag" and self._ignores_strays) else key


_parser = cache(_Parser)


class FlagDialect(Dialect):
    syntax = "flags"

    @property
    def abbreviable(self) -> tuple[str, ...]:
        """Return how the flags begin that may be cut short. argparse allows that for all, unless it is told not to."""
        return ("",)

    @property
    def ignores_unknown(self) -> bool:
        """Say whether the parser passes over the words that it does not know."""
        return False

    @cached_property
    def _parser(self) -> _Parser:
        return _parser(super().schema(), self.abbreviable, self.ignores_unknown)

    def schema(self, config: Config | None = None) -> Schema:
        return self._parser

    def config(
        self, origin: str, in_files: Settings, variables: Mapping[str, str] | None = None, words: Iterable[Written] = ()
    ) -> Config:
        words = tuple(words)
        parsed = [self._as_parsed(setting) for setting in words if not self._passes_over(setting.key)]
        config = super().config(origin, in_files, variables, parsed)
        # Another version may make something else of the same words.
        return replace(config, written=(*config.written[: len(in_files)], *words))

    def _passes_over(self, key: str) -> bool:
        """Say whether this is another version's flag, which does nothing here. A fork's flag may do what it says."""
        is_ignored = self.ignores_unknown and not self._parser.get(key)
        return is_ignored and any(key in other.schema().keys for other in self.versions())

    def _as_parsed(self, setting: Written) -> Written:
        if len(meanings := self._parser.meanings(setting.key)) == 1:
            setting = setting._replace(key=meanings[0])
        return setting._replace(value=True) if self.ignores_value(setting) else setting

    def ignores_value(self, setting: Written) -> bool:
        """Say whether a word follows a switch, as in `--colocate false`, and is passed over."""
        key = self._parser.keys.get(setting.key)
        has_word = setting.prefix and isinstance(setting.value, str) and not first_unknown(setting.value)
        return bool(self.ignores_unknown and key and key.type == "flag" and has_word)

    def refuses_unknown(self, setting: Written, config: Config) -> bool:
        return not self.ignores_unknown

    def faults_of_syntax(self, config: Config) -> Iterator[str]:
        for setting in config.written:
            meanings = self._parser.meanings(setting.key)
            if len(meanings) > 1:
                some = listed([f"--{name}" for name in meanings[:_MOST_NAMED]])
                yield f"--{setting.key} is short for several flags, such as {some}"
            elif meanings and setting.value is True and self._parser.keys[meanings[0]].type == "text":
                yield f"--{setting.key} needs a value"

    def has_key(self, key: str, config: Config | None = None) -> bool:
        return key == PROGRAM or self.spelling(key) in self._parser.keys

    def supported(self, settings: Settings) -> Settings:
        """Return the settings for which this version has a flag."""
        return {key: value for key, value in settings.items() if self.has_key(key)}
