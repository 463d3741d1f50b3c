"""Converts between a framework's settings and the words of its command line."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Notes, Settings, Written
from realplan.planner.frameworks.dialects.base import PROGRAM, STRAY, Dialect
from realplan.planner.frameworks.shell.values import first_unknown, option_for, readable
from realplan.planner.io.documents import parse_yaml

_OVERRIDE = re.compile(r"(\+{0,2})([A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
_DELETION = re.compile(r"~([A-Za-z_][\w.@-]*)(?:=.*)?", re.DOTALL)
_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def settings_of(dialect: Dialect, command: Sequence[str], notes: Notes) -> Settings:
    """Return a command's settings. A later one wins."""
    return {each.key: each.value for each in written_in(dialect, command, notes)}


def program_index(dialect: Dialect, command: Sequence[str]) -> int | None:
    return next((i for i, word in enumerate(command) if re.fullmatch(dialect.program, word) and "=" not in word), None)


def written_in(dialect: Dialect, command: Sequence[str], notes: Notes) -> list[Written]:
    """Return the settings in the words after the program, or in all if there is none."""
    start = program_index(dialect, command)
    written = [] if start is None else [Written(PROGRAM, command[start], "--")]
    is_waiting = is_listing = False
    for word in command[0 if start is None else start + 1 :]:
        if flag := _FLAG.fullmatch(word):
            written.append(Written(flag[1], True if flag[2] is None else flag[2], "--"))
            is_waiting = flag[2] is None
            is_listing = is_waiting and flag[1] in dialect.list_flags
        elif dialect.syntax == "overrides" and (override := _OVERRIDE.fullmatch(word)):
            prefix, key, text = override.groups()
            written += [Written(name, value, prefix, word) for name, value in _override(key, text)]
            is_waiting = False
        elif dialect.syntax == "overrides" and (deletion := _DELETION.fullmatch(word)):
            written.append(Written(deletion[1], None, "~", word))
            is_waiting = False
        elif word in ("-cn", "-cp"):
            written.append(Written("config-name" if word == "-cn" else "config-path", True, "--"))
            is_waiting = True
        elif is_waiting or is_listing:
            written[-1] = written[-1]._replace(value=word if is_waiting else f"{written[-1].value} {word}")
            is_waiting = False
        elif first_unknown(word) == readable(word) and not readable(word).startswith("$(seq"):
            way_out = option_for(readable(word)) or "add its settings after --"
            notes.assume(f"{readable(word)}, among the settings, is taken to be empty ({way_out}).")
        elif start is not None and (dialect.syntax == "overrides" or not word.isascii()):
            notes.assume(f"'{readable(word):.80}' is not a setting, and is left out.")
            if dialect.syntax == "overrides" and not first_unknown(word):
                written.append(Written(STRAY, word, "--"))
    return written


def _override(key: str, text: str) -> Iterator[tuple[str, Any]]:
    if re.fullmatch(r"\{.*:.*\}", text):
        try:
            yield from flattened(parse_yaml(re.sub(r":(?=\S)", ": ", text), key), key)
        except InputError:
            yield key, text
    else:
        yield key, text[1:-1].replace(f"\\{text[0]}", text[0]) if re.fullmatch(r"""(['"]).*\1""", text) else text


def flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, item in value.items():
        yield from flattened(item, f"{key}.{name}" if key else str(name))


def words_of(dialect: Dialect, settings: Settings) -> list[str]:
    """Return settings as this version's command line has them.

    A flag that is off, and a setting without a value, are left out.
    """
    words = [settings[PROGRAM]] if PROGRAM in settings else []
    # Hydra takes no option between two overrides.
    for key, value in sorted(settings.items(), key=lambda setting: setting[0] != "config-name"):
        if key == PROGRAM or value is None:
            continue
        if dialect.syntax == "flags":
            flag = f"--{dialect.spelling(key)}"
            items = value if isinstance(value, list) else [value]
            words += [flag] * value if isinstance(value, bool) else [flag, *map(str, items)]
        else:
            words.append(f"{dialect.word(dialect.spelling(key))}={_in_hydras_grammar(value)}")
    return words


def _in_hydras_grammar(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydras_grammar, value))}]"
    return str(value) if re.fullmatch(r"[\w./:+@-]+", str(value)) else "'" + str(value).replace("'", r"\'") + "'"
