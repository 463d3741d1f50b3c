"""Says which overrides Hydra would refuse, by applying them in order to the keys that a program's files list."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Settings, Written
from realplan.planner.frameworks.shell.values import first_unknown, readable

# Hydra's grammar is checked by reducing each quoted text, list, dictionary and cast to this one character.
_REDUCED = "\0"
_ATOM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\$\{[^}]+\}|\\[\\()\[\]{}:=, \t]""", re.DOTALL)
_LETTERS = r"A-Za-z0-9_/\-\\+.$%*@?| \t"
_ELEMENT = rf"(?:{_REDUCED}|[{_LETTERS}:]++)"
_PAIR = rf"[{_LETTERS}]++:{_ELEMENT}"
_CONTAINER = re.compile(
    rf"\[(?:{_ELEMENT}(?:,{_ELEMENT})*)?\]|\{{(?:{_PAIR}(?:,{_PAIR})*)?\}}|\b(?:int|float|str|bool)\({_ELEMENT}\)"
)
_HAS_VALUE = "the key has a value already, so drop the + or write ++"
_HAS_NO_VALUE = "the key has no value to delete"


@dataclass
class Refusals:
    """Holds the plain overrides whose keys are `absent`, and describes the other `faults`.

    `clashes` are those of the faults that would not arise if the files listed other keys.
    """

    absent: list[Written] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    clashes: list[str] = field(default_factory=list)


def refusals(written: Iterable[Written], existing: Mapping[str, Any], groups: Collection[str] = ()) -> Refusals:
    """Return what Hydra refuses of a config's settings.

    `existing` has the dotted keys and the values before any override, and the settings from files add to those.
    `groups` are the keys that choose a file, such as `model_engine`.
    """
    values, found = dict(existing), Refusals()
    for (word, prefix), run in groupby(written, lambda each: (each.word, each.prefix)):
        settings = list(run)
        if prefix is None:
            values |= {each.key: each.value for each in settings}
        elif prefix != "--" and (fault := _apply(word, settings, values, groups, found.absent)):
            found.faults.append(f"Hydra refuses {readable(word):.120}: {fault}")
            if fault in (_HAS_VALUE, _HAS_NO_VALUE):
                found.clashes.append(found.faults[-1])
    return found


def _apply(
    word: str, settings: list[Written], values: Settings, groups: Collection[str], absent: list[Written]
) -> str | None:
    """Apply one word, which sets several keys if its value is a dictionary. Return its fault, if it has one."""
    prefix = settings[0].prefix
    key, _, text = word.lstrip("+~").partition("=")
    if fault := _fault_of_grammar(text):
        return fault
    if key in groups and not prefix and text.lower() == "null":
        return f"{key} chooses a file, so name one"
    if key in groups:
        return f"{key} chooses a file, so drop the {prefix}" if prefix else None
    if re.match(r"hydra[./]|.*[@/]", key):
        return None
    value = _selected(values, key)
    if prefix == "~":
        if value is None:
            return _HAS_NO_VALUE
        is_equal = text.strip("'\"").lower() in ("", "null", str(value).lower())
        if not is_equal and not isinstance(value, dict | list):
            return f"the key's value is {value}"
        _delete(values, key)
    elif prefix == "+" and value is not None and not text.startswith(("[", "{")):
        return _HAS_VALUE
    elif not prefix and (missing := _missing(key, settings, values)):
        absent += missing
    else:
        if not text.startswith("{"):
            _delete(values, key)
        values |= {each.key: None if text.lower() == "null" else each.value for each in settings}
    return None


def _missing(key: str, settings: list[Written], values: Settings) -> list[Written]:
    """Return the settings for which there is no key. A dictionary may replace any value but another dictionary."""
    if key in values and not isinstance(values[key], dict):
        return []
    return [each for each in settings if each.key not in values and not _under(values, each.key)]


def _under(values: Settings, section: str) -> list[str]:
    return [key for key in values if key.startswith(f"{section}.")]


def _delete(values: Settings, key: str) -> None:
    for name in (key, *_under(values, key)):
        values.pop(name, None)


def _selected(values: Settings, key: str) -> Any:
    """Return a key's value, with references followed. It is None for a key that is absent, null or mandatory."""
    if _under(values, key):
        return {}
    if isinstance(value := values.get(key), str) and "${" in value:
        try:
            return Config("", values).get(key)
        except InputError:
            return None
    return None if value == "???" else value


def _fault_of_grammar(text: str) -> str | None:
    if first_unknown(text):
        return None
    rest = _ATOM.sub(lambda atom: _REDUCED if atom[1] else "x", text.lstrip(" \t"))
    rest, count = re.sub(r"(?<![ \t])[ \t]*+([,:\]})])|(?<=[,:\[{(])[ \t]+", r"\1", rest), 1
    while count:
        rest, count = _CONTAINER.subn(_REDUCED, rest)
    if re.fullmatch(f"{_ELEMENT}?", rest):
        return None
    if re.fullmatch(rf"{_ELEMENT}(?:,{_ELEMENT})+", rest):
        return "a comma makes it a sweep, so write a list as [a,b], or put the text in quotes that the shell keeps"
    return "its grammar has no such value, so close its brackets, or put the text in quotes that the shell keeps"
