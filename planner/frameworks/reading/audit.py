"""Sets every key of a config against the table of one version, so that none passes unread."""

import difflib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from realplan.planner.errors import is_mistyped
from realplan.planner.frameworks.config import Config, Written
from realplan.planner.frameworks.dialects.base import LAUNCHER_KEYS, Dialect, describe_versions
from realplan.planner.frameworks.dialects.schema import Key, Schema
from realplan.planner.frameworks.shell.values import first_unknown, readable

# A key that is this like a known one is taken for a slip. `n_agent`, beside `agent`, is just short of it.
_NEAR = 0.85
# A section that no version has is named once, if it has more keys than this.
_MOST_OF_A_SECTION = 12
# So are a file's keys of other versions.
_MOST_OF_OTHER_VERSIONS = 3


@dataclass(frozen=True)
class Audit:
    """Holds what one version makes of a config's keys. With `is_stock`, the user has said that it is no fork."""

    dialect: Dialect
    config: Config
    is_stock: bool = False

    @cached_property
    def unknown(self) -> dict[str, Written]:
        """Return the settings whose keys this version lacks."""
        return {each.key: each for each in self._written if not self._schema.get(each.key)}

    @cached_property
    def refused(self) -> list[str]:
        """Return the unknown keys with which the version, as it was released, would not start."""
        return [key for key, each in self.unknown.items() if self.dialect.refuses_unknown(each, self.config)]

    @cached_property
    def faults(self) -> list[str]:
        """Describe the known keys that are written wrongly."""
        return [*self.dialect.faults_of_syntax(self.config), *self._faults_of_listing, *self._wrong_types()]

    @cached_property
    def violations(self) -> list[str]:
        wrong = (key for key in self.refused if self.is_stock or self._advice(key))
        faults = (fault for fault in self.faults if fault not in self._left_to_a_fork)
        return [*(f"{self._name(key)} {self._whose(key)}" for key in wrong), *faults, *self._out_of_range()]

    def remarks(self) -> list[str]:
        """Say whose each unknown key may be, unless it is a violation."""
        unsure = [key for key in self.unknown if not (key in self.refused and (self.is_stock or self._advice(key)))]
        others = [key for key in unsure if self.unknown[key].prefix is None and self._is_of_another_version(key)]
        summary = []
        if len(others) > _MOST_OF_OTHER_VERSIONS:
            unsure = [key for key in unsure if key not in others]
            summary.append(
                f"{len(others)} keys, such as {self._name(others[0])}, are of other versions than "
                f"{self.dialect.release.name}, so the config may be of a commit between releases, or of a fork"
            )
        sizes = Counter(key.partition(".")[0] for key in unsure)
        foreign = [name for name, size in sizes.items() if size > _MOST_OF_A_SECTION and not self._versions_with(name)]
        return [
            *summary,
            *(f"{self._name(key)} {self._whose(key)}" for key in unsure if key.partition(".")[0] not in foreign),
            *(f"{self._name(name)}, with its {sizes[name]} keys, {self._whose(name)}" for name in foreign),
            *(f"Unless the fork's files differ, {fault}" for fault in self._left_to_a_fork),
        ]

    @cached_property
    def _faults_of_listing(self) -> list[str]:
        return list(self.dialect.faults_of_listing(self.config))

    @cached_property
    def _left_to_a_fork(self) -> list[str]:
        """Return the faults that other files would mend, if a key shows that the config is for a fork."""
        forks_keys = (key for key in self.refused if not self._versions_with(key) and not self._advice(key))
        return self._faults_of_listing if self._faults_of_listing and not self.is_stock and any(forks_keys) else []

    @cached_property
    def _schema(self) -> Schema:
        return self.dialect.schema(self.config)

    @property
    def _written(self) -> list[Written]:
        return [self._as_one_value(each) for each in self.config.written if each.key not in LAUNCHER_KEYS]

    def _as_one_value(self, setting: Written) -> Written:
        """Return a dictionary as one value, where it is given to a key that has no keys under it."""
        name, _, text = setting.word.lstrip("+").partition("=")
        key = self._schema.keys.get(name)
        is_one = text.startswith("{") and key and key.default != {} and not self._schema.get(setting.key)
        return setting._replace(key=name, value=text) if is_one else setting

    def _name(self, key: str) -> str:
        return self.dialect.dashes + readable(key)

    def _whose(self, key: str) -> str:
        title, version = self.dialect.title, self.dialect.release.name
        if advice := self._advice(key):
            return f"is no key of {title} {version} here; {advice}"
        if others := self._versions_with(key):
            return f"is a key of {title} {describe_versions(others)}, and not of {version}"
        return f"is no key of any known {title}, so it may be a fork's"

    def _is_of_another_version(self, key: str) -> bool:
        return bool(self._versions_with(key)) and not self._advice(key)

    def _versions_with(self, key: str) -> list[Dialect]:
        return [other for other in self.dialect.versions() if other.schema().get(key)]

    def _advice(self, key: str) -> str | None:
        """Say how to mend a key that belongs to another variant of this version, or that is a slip."""
        if self.dialect.schema().get(key):
            return self.dialect.advice_on_variant(key, self.config)
        if not self._versions_with(key) and (nearest := nearest_key(key, self._schema)):
            return f"did you mean {self._name(nearest)}?"
        return None

    def _wrong_types(self) -> Iterator[str]:
        for name, value in {each.key: each.value for each in self._written}.items():
            if (key := self._schema.get(name)) and (expected := _expected(key, value)):
                yield f"{self._name(name)} takes {expected}, not '{readable(str(value)):.60}'"

    def _out_of_range(self) -> Iterator[str]:
        """Describe the values that a framework passes on unchecked, and that its engine or optimizer then refuses."""
        for key in self.dialect.top_p_keys:
            if wrong := [value for value in self.config.known_numbers(key) if not 0 < value <= 1]:
                yield f"{self._name(key)} must be above 0 and at most 1, not {wrong[0]:g}"
        for key in self.dialect.rate_keys:
            if wrong := [value for value in self.config.known_numbers(key) if value < 0]:
                yield f"{self._name(key)} must be at least 0, not {wrong[0]:g}"


def nearest_key(key: str, schema: Schema) -> str | None:
    """Return the known key from which this one differs by a slip in one of its parts."""
    parts, likeness = key.split("."), {}
    for known in (known for known in schema.keys if abs(len(known) - len(key)) <= 2):
        theirs = known.split(".")
        if known.replace("_", "-").replace(".", "-").lower() == key.replace("_", "-").replace(".", "-").lower():
            return known
        if (
            len(theirs) == len(parts)
            and len(pairs := [p for p in zip(parts, theirs, strict=True) if p[0] != p[1]]) == 1
        ):
            [(ours, other)] = pairs
            likeness[known] = 1.0 if is_mistyped(ours, other) else difflib.SequenceMatcher(None, ours, other).ratio()
    return max((known for known in likeness if likeness[known] >= _NEAR), key=likeness.__getitem__, default=None)


def _expected(key: Key, value: object) -> str | None:
    """Say what a key takes, if this value is not that. Nulls, references and unknown text pass."""
    text = str(value)
    if text.lower() in ("none", "null", "???") or "${" in text or first_unknown(text):
        return None
    if "|" in key.type:
        return None if text in key.type.split("|") else f"one of {key.type.replace('|', ', ')}"
    if key.type == "bool":
        return None if text.lower() in ("true", "false", "0", "1") else "true or false"
    if key.type == "flag":
        return None if isinstance(value, bool) else "no value"
    if parse := {"int": int, "number": float}.get(key.type):
        try:
            parse(text)
        except ValueError:
            return "a whole number" if parse is int else "a number"
    return None
