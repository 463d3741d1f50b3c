"""Reads a file of token counts, as a run, pandas, numpy or a spreadsheet writes it."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.io.files import parse_json_object, read_lines

MAX_FILE_MIB = 1024

Lines = list[tuple[int, str]]

_DELIMITERS = ",;\t|"
_NAME = re.compile(r"(?!nan$|null$|none$)[^\W\d]", re.IGNORECASE)
# Three zeros after a point may be thousands, as in 1.000.
_COUNT = re.compile(r"\d{1,9}(\.(?!000$)0+)?|\d(\.\d+)?e\+?0?\d", re.IGNORECASE)
# What pandas calls its index, and the column of a series without a name.
_INDEXES, _UNNAMED = ("", "index", "unnamed: 0"), "0"


def read_lengths(path: Path, part: str) -> list[int]:
    """Read the lengths of a part, `prompt` or `response`. Raises ValueError, as a validator must."""
    try:
        lines = read_lines(path, MAX_FILE_MIB)
        lengths = [_count(cell, f"{path}, line {number}", part) for number, cell in _cells(lines, path, part)]
    except (InputError, csv.Error) as error:
        raise ValueError(str(error)) from None
    if not lengths:
        raise ValueError(f"{path}: holds no lengths")
    return lengths


def _cells(lines: Lines, path: Path, part: str) -> Iterator[tuple[int, str]]:
    """Yield the cell that holds each line's length: a JSON object's key, a table's column, or the line itself."""
    first = lines[0][1].removeprefix("#").strip() if lines else ""
    delimiter = max(_DELIMITERS, key=first.count)
    names = [] if first.startswith("{") else _split(first, delimiter)
    has_header = any(map(_NAME.match, names)) or names in ([_UNNAMED], ["", _UNNAMED])
    column = _column(names, path, part) if has_header else 0
    for number, line in lines[has_header:]:
        if line.startswith("{"):
            yield number, str(parse_json_object(line, path, number).get(f"{part}_tokens", line))
        elif any(cells := _split(line, delimiter)) and not (has_header and cells == names):
            yield number, cells[column] if len(cells) == (len(names) if has_header else 1) else line


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _column(names: list[str], path: Path, part: str) -> int:
    plain = [re.sub(r"[ /-]", "_", name.lower()) for name in names]
    named = [at for at, name in enumerate(plain) if re.fullmatch(rf"{part}_(tokens|len|lengths?)", name)]
    candidates = named or [at for at, name in enumerate(names) if name.lower() not in _INDEXES]
    if len(candidates) != 1:
        raise ValueError(f"{path}: has the columns {', '.join(names):.200}; call the one to read {part}_tokens")
    return candidates[0]


def _count(cell: str, place: str, part: str) -> int:
    if _COUNT.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    raise ValueError(
        f"{place}: expected one whole number of tokens, or one JSON object with '{part}_tokens', not {cell!r:.60}"
    )
