"""Reads JSONL, JSON, CSV and Parquet as rows, each of which remembers where it came from."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.io.files import likely_cause, parse_json_values, read_text
from realplan.planner.units import MIB
from realplan.runtime.data.messages import is_message

Row = dict[str, Any]

MAX_FILE_MIB = 2048

_FORMATS = "JSONL, JSON, CSV or Parquet"
_PACKED = {b"\x1f\x8b": "compressed", b"PK\x03\x04": "a zip archive or a spreadsheet", b"\xff\xff\xff\xff": "Arrow"}
_ARROW_JSON = "extension<arrow.json>"
_CSV_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"
# A header is looked for among this many first rows, below any title.
_TITLE_ROWS = 20


@dataclass(frozen=True)
class DataFile:
    path: Path
    rows: list[Row]
    # What `numbers` counts in the file: lines, or rows where it has none.
    unit: str
    numbers: list[int]
    # What messages call the file.
    label: str
    is_parquet: bool = False

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    @property
    def is_csv(self) -> bool:
        return self.unit == "line" and self.path.suffix.lower() in _CSV_SUFFIXES

    def where(self, index: int) -> str:
        return f"{self.label}, {self.unit} {self.numbers[index]}"


def plain_name(column: str) -> str:
    """Normalise a column's name, so that `Ground Truth ` and `ground_truth` are one."""
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def read_table(path: Path, expected: Collection[str]) -> DataFile:
    """Read a data file.

    The content decides between Parquet and JSON. A CSV file's header is its first row with an `expected` name.
    """
    if path.exists() and not path.is_file():  # A pipe would give each worker other rows.
        raise InputError(f"{path}: is not a regular file; name files of {_FORMATS}, or a data set's folder as data.hub")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); data is files of {_FORMATS}") from None
    for magic, kind in _PACKED.items():
        if start.startswith(magic):
            raise InputError(f"{path}: is {kind}; save its rows as {_FORMATS}")
    if start == b"PAR1":
        unit, numbered = "row", list(enumerate(_parquet_rows(path), start=1))
    elif path.suffix.lower() in _CSV_SUFFIXES:
        unit, numbered = "line", list(_csv_rows(read_text(path, MAX_FILE_MIB), path, expected))
    else:
        unit, numbered = _json_rows(read_text(path, MAX_FILE_MIB), path)
    if not numbered:
        raise InputError(f"{path}: holds no rows")
    rows, numbers = [row for _, row in numbered], [number for number, _ in numbered]
    table = DataFile(path, rows, unit, numbers, str(path), is_parquet=start == b"PAR1")
    for index, row in enumerate(table.rows):
        if not isinstance(row, dict):
            raise InputError(f'{table.where(index)}: expected a JSON object, as in {{"prompt": "..."}}')
    return table


def _parquet_rows(path: Path) -> list[Row]:
    import pyarrow.parquet  # type: ignore[import-untyped, unused-ignore]

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read()
        rows: list[Row] = table.to_pylist()
        for column in (column for column in table.schema if _ARROW_JSON in str(column.type)):
            for row in rows:
                row[column.name] = _with_json_parsed(row[column.name], column.type)
        return rows
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: is not a whole Parquet file ({error}); copy or write it again") from None


def _with_json_parsed(value: Any, arrow_type: Any) -> Any:
    """Parse the parts that have Arrow's JSON type, in which `datasets` stores messages and tools of mixed shapes."""
    if isinstance(value, dict):
        return {key: _with_json_parsed(part, arrow_type.field(key).type) for key, part in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_with_json_parsed(part, arrow_type.value_type) for part in value]
    return json.loads(value) if isinstance(value, str) and _ARROW_JSON in str(arrow_type) else value


def _json_rows(text: str, path: Path) -> tuple[str, list[tuple[int, Any]]]:
    """Read objects one after another, an array of them, or an object that holds nothing but such an array."""
    values = list(
        parse_json_values(text, path, f"data is {_FORMATS}, with no comments, and a CSV file's name ends in .csv")
    )
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and len(whole) == 1:
        (inner,) = whole.values()
        is_rows = isinstance(inner, list) and all(isinstance(row, dict) and not is_message(row) for row in inner)
        whole = inner if is_rows else None
    return ("row", list(enumerate(whole, start=1))) if isinstance(whole, list) else ("line", values)


def _csv_rows(text: str, path: Path, expected: Collection[str]) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(MAX_FILE_MIB * MIB - 1)
    delimiter, title_rows = _find_header(text, expected)
    _, header = next(islice(_records(text, delimiter, path), title_rows, None), (0, []))
    # A space after the delimiter is part of the text, unless the header has one too.
    is_spaced = any(name.startswith(" ") for name in header[1:])
    records = islice(_records(text, delimiter, path, is_spaced), title_rows, None)
    line, header = next(records, (0, []))
    names = [name.strip() for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path}, line {line}: the column '{repeated[0]}' is named twice; rename one")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    for line, cells in records:
        if len(cells) < width or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells and the header {width}"
                + (likely_cause(cells[0]) or f"; put quotes around text that holds {delimiter!r} or a line break")
            )
        if [cell.strip() for cell in cells] != names:  # Files that were joined repeat the header.
            yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _find_header(text: str, expected: Collection[str]) -> tuple[str, int]:
    """Return the delimiter, and how many rows come before the header."""
    start = text[:MIB]
    candidates = [
        (index, -len(cells), delimiter)
        for delimiter in _DELIMITERS
        for index, cells in enumerate(
            islice(filter(_has_text, csv.reader(io.StringIO(start), delimiter=delimiter)), _TITLE_ROWS)
        )
        if any(plain_name(cell) in expected for cell in cells)
    ]
    index, _, delimiter = min(candidates, key=lambda candidate: candidate[:2], default=(0, 0, ""))
    return delimiter or max(_DELIMITERS, key=start.lstrip().partition("\n")[0].count), index


def _records(text: str, delimiter: str, path: Path, is_spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, each with its first line."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=is_spaced, strict=True), 1
    try:
        for cells in reader:
            if _has_text(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: is not valid CSV ({error}); write a quote inside quotes as ""'
        ) from None


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)
