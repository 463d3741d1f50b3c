"""Joins the files of a job's data into one list of rows."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from realplan.planner.spec.data import Data
from realplan.runtime.data.readers import plain_name, read_table


class Table:
    """Holds the rows of all files, one file after another."""

    def __init__(self, data: Data, expected: Collection[str]) -> None:
        self._data = data
        # What messages call the rows.
        self.path = data.label
        files = [read_table(path, expected) for path in data.paths]
        self.files = [replace(file, label=data.label) for file in files] if data.hub else files
        self.rows = [row for file in files for row in file.rows]
        self._starts = [0, *accumulate(len(file.rows) for file in files)]

    def file_of(self, row: int) -> int:
        """Return the place in `files` of the one that holds a row."""
        return bisect_right(self._starts, row) - 1

    def where(self, row: int) -> str:
        file = self.file_of(row)
        return self.files[file].where(row - self._starts[file])

    def sources(self) -> dict[int, str]:
        """Return each row's `data_source`, or else, where there are several files, the name of its own."""
        sources = {}
        for file, start, name in zip(self.files, self._starts, _short_names(self._data.paths), strict=False):
            column = next((column for column in file.names if plain_name(column) == "data_source"), "")
            for index, row in enumerate(file.rows, start):
                if row.get(column) not in (None, ""):
                    sources[index] = str(row[column])
                elif len(self.files) > 1:
                    sources[index] = name
        return sources


def content_digest(data: Data) -> str:
    """Hash the data's content, wherever it is. A download counts by its rows, since its bytes name their writer."""
    if data.hub:
        rows = read_table(data.paths[0], ()).rows
        return hashlib.sha256(json.dumps(rows, default=str).encode()).hexdigest()[:16]
    digests = []
    for path in data.paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return "+".join(digests)


def _short_names(paths: tuple[Path, ...]) -> list[str]:
    """Name files by their stems, or by more where stems repeat, as in gsm8k/test and math/test."""
    shared = os.path.commonpath([path.parent for path in paths])
    below = [path.relative_to(shared) for path in paths]
    choices = ([path.stem for path in below], [str(path.with_suffix("")) for path in below], list(map(str, below)))
    return next(names for names in choices if len(set(names)) == len(set(paths)))
