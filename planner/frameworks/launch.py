"""Edits a launch: finds the fewest words that give its settings other values, and reads the result."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.changes import Change, applied, settings_in
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.command_line import words_of, written_in

# One setting may follow another by default, which may follow a third.
_ROUNDS = 3


@dataclass(frozen=True)
class EditableLaunch:
    """Holds a script's config in one version. An edit gives a key a value, or with None takes its setting away."""

    dialect: Dialect
    config: Config

    def edited(self, edits: Settings) -> Config:
        """Return the config that the printed changes make."""
        return self.changed(self.changes(edits))

    def changed(self, changes: Sequence[Change]) -> Config:
        words = applied(self.dialect, self._words, changes)
        written = written_in(self.dialect, words, Notes())
        return self.dialect.config(self.config.origin, self._in_files, self.config.variables, written)

    def edits_for(self, wanted: Settings) -> Settings:
        """Return the edits after which all these settings hold, without those that hold by themselves."""
        edits: Settings = {}
        for _ in range(_ROUNDS):
            config = self.edited(edits)
            # An edit may select another engine, which has other keys and defaults.
            for key, value in wanted.items():
                if key not in edits and not self._holds(config, key, value):
                    edits[key] = value
                    config = self.edited(edits)
        for key in list(edits):
            fewer = {other: value for other, value in edits.items() if other != key}
            config = self.edited(fewer)
            is_same_variant = [*self.dialect.variants_of(config)] == [*self.dialect.variants_of(self.edited(edits))]
            if is_same_variant and all(self._holds(config, *pair) for pair in wanted.items()):
                edits = fewer
        return {key: edits[key] for key in wanted if key in edits} | dict.fromkeys(self.stranded(edits))

    def stranded(self, edits: Settings) -> list[str]:
        """Return the script's keys that the framework takes now, and would refuse after these edits."""
        before, after = (Audit(self.dialect, config).refused for config in (self.config, self.edited(edits)))
        keys = (self.dialect.older_names.get(key, key) for key in after if key not in before)
        return [key for key in keys if key in self.config.given]

    def changes(self, edits: Settings) -> list[Change]:
        changes = [change for key, value in edits.items() for change in self._changes_of(key, value)]
        # Hydra's own flags cannot stand between its overrides.
        return sorted(changes, key=lambda change: self.dialect.syntax == "overrides" and _is_flag(change.new))

    def _changes_of(self, key: str, value: Any) -> Iterator[Change]:
        """Yield the changes for one edit. The script may have the key under each of its names."""
        names = [name for name in self._settings if self._current(name) == key]
        name = names.pop() if names else self.dialect.spelling(key)
        yield from (Change(other, words, ()) for other in names for words in self._occurrences(other))
        old = self._settings.get(name, ())
        if value is None and self._is_set_elsewhere(key):
            # A word cannot take away what a file sets, but it can put the default back.
            value = "null" if self.config.defaults.get(key) is None else self.config.defaults[key]
        new = words_of(self.dialect, {name: value})
        if old and new and self.dialect.syntax == "overrides" and not _is_flag(old) and old[0][0] not in "+~":
            new = [f"{name}={new[0].partition('=')[2]}"]
        if new:
            yield Change(name, old, tuple(new))
        else:
            yield from (Change(name, words, ()) for words in self._occurrences(name))

    def _occurrences(self, name: str) -> list[tuple[str, ...]]:
        """Return the words of each setting of a key. Only the last holds, but an earlier one would take its place."""
        return [words for key, words in settings_in(self.dialect, self._words) if key == name]

    def _holds(self, config: Config, key: str, value: Any) -> bool:
        if key not in config.given and not self.dialect.has_key(key, config):
            return True
        try:
            found = config.get(key)
        except InputError:
            return False
        if value is None:
            return key not in config.given or _plain(found) == _plain(config.defaults.get(key))
        return config.is_on(key) == value if isinstance(value, bool) else _plain(found) == _plain(value)

    def _current(self, name: str) -> str:
        """Return the key that a name in the script stands for, though it be an older one or cut short."""
        return self._keys.get(name) or self.dialect.older_names.get(name, name)

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {name.removeprefix("--"): key for key, name in self.config.spellings.items() if key in self.config.given}

    def _is_set_elsewhere(self, key: str) -> bool:
        settings = (each for each in self.config.written if each.prefix is None or each.key not in self._settings)
        return any(self._current(each.key) == key for each in settings)

    @cached_property
    def _in_files(self) -> Settings:
        return {each.key: each.value for each in self.config.written if each.prefix is None}

    @cached_property
    def _settings(self) -> dict[str, tuple[str, ...]]:
        return {key: words for key, words in settings_in(self.dialect, self._words) if key}

    @cached_property
    def _words(self) -> list[str]:
        words: list[str] = []
        for word, run in groupby((each for each in self.config.written if each.prefix is not None), lambda e: e.word):
            for each in [*run][: 1 if word else None]:
                if word or each.key == PROGRAM:
                    words.append(word or each.value)
                elif each.value is True:
                    words.append(f"--{each.key}")
                else:
                    is_list = each.key in self.dialect.list_flags
                    words += [f"--{each.key}", *(each.value.split() if is_list else [each.value])]
        return words


def _is_flag(words: Iterable[str]) -> bool:
    return next(iter(words), "").startswith("--")


def _plain(value: Any) -> object:
    """Return a value in a form that is the same for all ways of writing it."""
    text = re.sub(r"[\s'\"]", "", str(value)).lower()
    try:
        return float(text)
    except ValueError:
        return "null" if text == "none" else text
