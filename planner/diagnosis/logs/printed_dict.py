"""Reads a dictionary that Python printed, on one line or by `pprint` on hundreds, into dotted keys.

Nothing is evaluated. The lines have prefixes, and other processes write between and into them:

    (TaskRunner pid=7) {'data': {'max_prompt_length': 512,(Worker pid=9) a warning
    (TaskRunner pid=7)           'train_files': ['a.parquet']}}
"""

import re
from collections.abc import Iterator
from typing import Any

from realplan.planner.diagnosis.logs.scanning import Hit, without_colours
from realplan.planner.frameworks.config import Settings

# Copying a log from a terminal may lose the escape character of a colour code, and leave the rest.
_RAY_PREFIX = re.compile(r"(?:\[\d+m)*(\((?:[\w.:]+ )?pid=\d+(?:, ip=[^()\s]+)?\))(?:\S{0,2}\[0m)?")
_OPENING = re.compile(r"\{?'\w+': ")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_TOKEN = re.compile(
    rf"[\s,]*(?:(?P<key>{_STRING}|\d+):\s|(?P<mark>[][{{}}()])|(?P<value>{_STRING}|[\w.+-]+(?=[],}})])))"
)
_CONTINUES = re.compile(r"""\s+['"]|\s+[{[]['"\d]|\s+[\w.+-]+[]}]*,\s*$""")
_CONSTANTS = {"None": None, "True": True, "False": False}
_DEEPEST = 32


def printed_dict(hit: Hit) -> tuple[Settings, int] | None:
    """Return the dictionary that begins on a line, and where in the text it ends. Return None if it never does."""
    settings: Settings = {}
    # The keys of the brackets that are open. A bracket inside a list has none.
    path: list[str | None] = []
    key = None
    for piece, end in _pieces(hit):
        at = 0
        while token := _TOKEN.match(piece, at):
            at = token.end()
            if token["key"]:
                key = token["key"].strip("'\"")
                continue
            names = [*path[1:], key] if key else path[1:]
            name = ".".join(map(str, names)) if all(names) else None
            if token["value"] and key and name:
                settings[name] = _value(token["value"])
            elif token["value"] and name and isinstance(items := settings.get(name), list):
                items.append(_value(token["value"]))
            elif token["mark"] in ("{", "[", "("):
                if token["mark"] == "[" and key and name:
                    settings[name] = []
                path.append(key)
            elif token["mark"]:
                path.pop()
            if not path or len(path) > _DEEPEST:
                return None if path else (settings, end)
            key = None
    return None


def _pieces(hit: Hit) -> Iterator[tuple[str, int]]:
    """Yield the dictionary's part of each line, and where that line ends."""
    first = hit.line
    if not (opening := _OPENING.search(first)):
        return
    writer = _RAY_PREFIX.findall(first, 0, opening.start())[-1:]
    yield "{" + _RAY_PREFIX.split(first[opening.start() :])[0].removeprefix("{"), hit.stop
    start = hit.stop
    while start < hit.horizon:
        stop = hit.text.find("\n", start, hit.horizon) + 1 or hit.horizon
        line, start = without_colours(hit.text[start:stop]), stop
        if hit.marker in line:
            return
        before, *rest = _RAY_PREFIX.split(line)
        if writer:
            own = [text for prefix, text in zip(rest[::2], rest[1::2], strict=True) if prefix in writer]
        else:
            # Any other prefix, such as a time, is as wide as on the first line.
            own = [before[opening.start() :]]
        yield from ((text, stop) for text in own if _CONTINUES.match(text))


def _value(text: str) -> Any:
    """Return a constant, or else text, as a command line would have it."""
    return text[1:-1] if text[0] in "'\"" else _CONSTANTS.get(text, text)
