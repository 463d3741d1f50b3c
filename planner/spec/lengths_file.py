"""Reads a file of token counts, as a run, pandas, numpy or a spreadsheet writes it."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.io.files import likely_cause, parse_json_object, read_text

MAX_FILE_MIB = 1024

_DELIMITERS = ",;\t|"
_NAME = re.compile(r"(?!nan$|null$|none$)[^\W\d]", re.IGNORECASE)
# Three zeros after a point may be thousands, as in 1.000.
_COUNT = re.compile(r"\d{1,9}(\.(?!000$)0+)?|\d(\.\d+)?e\+?0?\d", re.IGNORECASE)
# What pandas calls its index, and the column of a series without a name.
_INDEXES, _UNNAMED = ("", "index", "unnamed: 0"), "0"
_SUMMARIES = ("total", "sum", "mean", "average")


def read_lengths(path: Path, part: str) -> list[int]:
    """Read the lengths of a part, `prompt` or `response`. Raises ValueError, as a validator must."""
    try:
        lengths = [_count(cell, line, path, number, part) for number, line, cell in _cells(path, part)]
    except InputError as error:
        raise ValueError(str(error)) from None
    except csv.Error as error:
        raise ValueError(f"{path}: is not a table ({error})") from None
    if not lengths:
        raise ValueError(f"{path}: holds no lengths")
    return lengths


def read_turns(path: Path) -> dict[str, float]:
    """Return the mean `turns` and `observation` of a run's rollouts, or nothing for any other file of lengths."""
    samples = turns = observed = 0
    try:
        for number, line in enumerate(read_text(path, MAX_FILE_MIB).split("\n"), start=1):
            record = parse_json_object(line, path, number) if line.lstrip().startswith("{") else {}
            match record:
                case {"turns": int(count), "response_tokens": int(tokens), "trained_tokens": int(trained)}:
                    samples, turns, observed = samples + 1, turns + count, observed + tokens - trained
    except InputError:  # `read_lengths` says what is wrong.
        return {}
    return {"turns": turns / samples, "observation": observed / (turns - samples)} if turns > samples else {}


def _cells(path: Path, part: str) -> Iterator[tuple[int, str, str]]:
    """Yield each line with its number and its length's cell: a JSON object's key, a table's column, or all of it."""
    lines = [(at, line) for at, line in enumerate(read_text(path, MAX_FILE_MIB).split("\n"), start=1) if line.strip()]
    first = lines[0][1].removeprefix("#") if lines else ""
    delimiter = max(_DELIMITERS, key=first.count)
    names = [] if first.lstrip().startswith("{") else _split(first, delimiter)
    has_header = any(map(_NAME.match, names)) or names in ([_UNNAMED], ["", _UNNAMED])
    column = _column(names, path, part) if has_header else 0
    for number, line in lines[has_header:]:
        if line.lstrip().startswith("{"):
            yield number, line, str(parse_json_object(line, path, number).get(f"{part}_tokens"))
        elif not has_header:
            yield number, line, line.strip().strip('"')
        elif any(cells := _split(line, delimiter)) and cells != names and cells[0].lower() not in _SUMMARIES:
            yield number, line, cells[column] if len(cells) == len(names) else ""


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _column(names: list[str], path: Path, part: str) -> int:
    """Return the column that is named for the part's tokens, or else for tokens, or else the only one."""
    other = "prompt" if part == "response" else "response"
    plain = {at: name.lower() for at, name in enumerate(names) if name.lower() not in _INDEXES}
    free = {at: name for at, name in plain.items() if part in name or other not in name}
    for pattern in (rf"^{part}[ _/-](tokens|len|lengths?)$", "tokens|length", ""):
        found = [at for at, name in free.items() if re.search(pattern, name)]
        if len(found) == 1 and (pattern or len(plain) == 1):
            return found[0]
    raise ValueError(f"{path}: has the columns {', '.join(plain.values())!r:.200}; call the one to read {part}_tokens")


def _count(cell: str, line: str, path: Path, number: int, part: str) -> int:
    if _COUNT.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    hint = likely_cause(line) or ("; only the first line may be a header" if re.search("[a-z]{4}", line) else "")
    raise ValueError(
        f"{path}, line {number}: expected one whole number of tokens, or one JSON object with '{part}_tokens', "
        f"not {line.strip()!r:.60}{hint}"
    )
