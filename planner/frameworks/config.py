"""Holds a framework's settings, however they were given, and what reading them brings to light."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from realplan.planner.errors import InputError
from realplan.planner.frameworks.effects import Effect
from realplan.planner.frameworks.shell.values import first_unknown, option_for, readable

Settings = dict[str, Any]

_REFERENCE = re.compile(r"\$\{(?:oc\.(select|env):)?\s*([\w.]+)\s*(?:,([^{}]*))?\}")
_OFF = re.compile(r"none|false|(0+\.?0*)?|-1|\[\]|\{\}", re.IGNORECASE)
_MOST_REFERENCES = 64
_LARGEST = 2**31


class Written(NamedTuple):
    """Holds a setting as the user wrote it. The prefix is a flag's `--` or one of Hydra's, and None in a file."""

    key: str
    value: Any
    prefix: str | None = None
    # The whole word of an override, which may set several keys.
    word: str = ""


@dataclass
class Notes:
    """Collects what reading a config brings to light.

    `violations` are of the framework's own rules. `starved` says why its rollout engine would not start, which
    needs at least `starved_by` times the memory that it is given.
    """

    assumptions: list[str] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)
    unmodelled: dict[str, Effect] = field(default_factory=dict)
    # Those of the assumptions that say how the layout changes the experiment.
    side_effects: list[str] = field(default_factory=list)
    # The scripts and YAML files that were read.
    files: list[Path] = field(default_factory=list)
    starved: str | None = None
    starved_by: float = 1.0

    def assume(self, assumption: str) -> None:
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)

    def side_effect(self, remark: str) -> None:
        self.assume(remark)
        self.side_effects.append(remark)

    def require(self, holds: object, violation: str) -> None:
        if not holds and violation not in self.violations:
            self.violations.append(violation)


@dataclass(frozen=True)
class Config:
    """Holds a framework's settings.

    Keys are dotted, and have their current names. `spellings` are the older ones, if the config uses those.
    """

    origin: str
    given: Settings
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    written: tuple[Written, ...] = ()
    # The framework's own config in the checkout that the launch runs from, if that is here.
    checkout: Mapping[str, Any] = field(default_factory=dict)

    def changed(self, changes: Settings) -> "Config":
        return replace(self, given=self.given | changes)

    def name(self, key: str) -> str:
        return self.spellings.get(key, key)

    def get(self, key: str) -> Any:
        """Return a setting, with OmegaConf's references followed. Words from a command line stay text."""
        value, around = self._raw(key), key
        for _ in range(_MOST_REFERENCES):
            if not isinstance(value, str) or not (match := _REFERENCE.search(value)):
                return None if str(value).lower() in ("none", "null", "???") else value
            resolver, target, fallback = match.groups()
            if target.startswith("."):
                name = target.lstrip(".")
                target = ".".join([*around.split(".")[: len(name) - len(target)], name])
            found = self.variables.get(target) if resolver == "env" else self._raw(target)
            if found is None and fallback is None and target not in (*self.given, *self.defaults):
                way_out = f"give it with --env {target}=VALUE" if resolver == "env" else "write the value in its place"
                raise self.error(key, f"refers to {target}, which is not set; {way_out}")
            found = fallback.strip(" '\"") if found is None and fallback else found
            value, around = found if match[0] == value else value.replace(match[0], str(found)[:1000], 1), target
        raise self.error(key, "refers to itself; write the value in its place")

    def _raw(self, key: str) -> Any:
        return self.given[key] if key in self.given else self.defaults.get(key)

    def text(self, key: str) -> str:
        value = self._known(key)
        return "" if value is None else str(value)

    def choice(self, key: str, *choices: str) -> str:
        if (value := self.text(key)) not in choices:
            raise self.error(key, f"can be checked for {', '.join(choices)}, but not for '{value}'")
        return value

    def flag(self, key: str) -> bool:
        text = self.text(key).lower()
        if text not in ("", "true", "false", "0", "1"):
            raise self.error(key, f"expected true or false, not '{text:.60}'")
        return text in ("true", "1")

    def number(self, key: str) -> float:
        value = self._known(key)
        try:
            if not isinstance(value, bool) and math.isfinite(number := float(value or 0)) and abs(number) <= _LARGEST:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.error(key, f"expected a number, not {value!r:.60}")

    def known_numbers(self, key: str) -> list[float]:
        """Return a setting's numbers, or none if they are unknown. One that changes no cost must not stop a check."""
        try:
            return [float(word) for word in self.text(key).split()]
        except (InputError, ValueError):
            return []

    def optional(self, key: str) -> int | None:
        """Return a count, where null, 0 and -1 all mean that there is none."""
        if not (number := self.number(key)).is_integer():
            raise self.error(key, f"expected a whole number, not {number:g}")
        return int(number) if number > 0 else None

    def count(self, key: str) -> int:
        if count := self.optional(key):
            return count
        raise self.error(key, "is missing; add it" if self.get(key) is None else "must be at least 1")

    def is_on(self, key: str) -> bool:
        """Say whether a setting of any type asks for something."""
        return not _OFF.fullmatch(str(self.get(key)))

    def differs(self, key: str, value: object) -> bool:
        """Say whether giving a setting this value would change anything."""
        if isinstance(value, bool):
            return self.is_on(key) != value
        if value is None and key not in self.given:
            return False
        return str(self.get(key)) != str(None if value == "null" else value)

    def _known(self, key: str) -> Any:
        value = self.get(key)
        if isinstance(value, str) and (unknown := first_unknown(value)):
            if option := option_for(unknown):
                raise self.error(key, f"depends on {unknown}, which is not set; give it with {option}")
            raise self.error(key, f"depends on {unknown}, which only running gives; add the setting after --")
        return value

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.origin}: {self.name(key)}: {readable(problem)}")

    def note_unmodelled(self, notes: Notes, settings: Mapping[str, tuple[str, Effect]]) -> None:
        """Note the settings that are on and not modelled. `settings` has patterns of keys, with what those turn on."""
        for pattern, (meaning, effect) in settings.items():
            if key := next(filter(self.is_on, filter(re.compile(pattern).fullmatch, self.given)), None):
                notes.unmodelled[f"{meaning} ({self.name(key)})"] = effect
