"""Reads a job's data as tokens within the job's caps, and gives the seeded order in which steps take its rows."""

import logging
from functools import lru_cache
from typing import Any

import numpy as np

from realplan.planner.errors import InputError
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job
from realplan.runtime.data.columns import Columns, Example, expected_names
from realplan.runtime.data.readers import DataFile
from realplan.runtime.data.table import Table
from realplan.runtime.data.tokenizer import Encoded, encode_example

logger = logging.getLogger("realplan")

# For each row that is used: its index, the tokens of its prompt, and those of each response that it brings.
RowLengths = list[tuple[int, int, tuple[int, ...]]]


class Dataset:
    def __init__(self, data: Data, job: Job, tokenizer: Any) -> None:
        self._data, self._job, self._tokenizer = data, job, tokenizer
        self.table = Table(data, expected_names(data))
        self.names = list(dict.fromkeys(name for file in self.table.files for name in file.names))
        self.columns_by_file = [self._find_columns(file) for file in self.table.files]

    @property
    def columns(self) -> Columns:
        """Return the columns of the first file."""
        return self.columns_by_file[0]

    def columns_of(self, row: int) -> Columns:
        return self.columns_by_file[self.table.file_of(row)]

    def example(self, row: int) -> Example:
        return self.columns_of(row).example(self.table.rows[row])

    def ground_truth(self, row: int) -> Any:
        return self.columns_of(row).ground_truth(self.table.rows[row])

    def tokens(self, row: int) -> Encoded:
        """Return a row's tokens, cut to the caps.

        An overlong prompt keeps its end, where the question and the cue to answer are, and a response its start.
        """
        (prompt, responses), caps = self._encode(row), self._job.lengths
        return Encoded(prompt[-caps.prompt.max :], [response[: caps.response.max] for response in responses])

    def usable_lengths(self) -> RowLengths:
        """Check every row, say how many were too long, and return the lengths of those that are used."""
        caps, policy, rows = self._job.lengths, self._data.overlong, len(self.table.rows)
        usable: RowLengths = []
        overlong = {"prompt": 0, "response": 0}
        for row in range(rows):
            prompt, responses = self._encode(row)
            longest = {"prompt": len(prompt), "response": max(map(len, responses), default=0)}
            if part := next((part for part in longest if longest[part] > getattr(caps, part).max), None):
                if policy == "error":
                    raise InputError(
                        f"{self.table.where(row)}: the {part} has {longest[part]} tokens, and lengths.{part} is "
                        f"{getattr(caps, part).max}; raise it, or set data.overlong to drop or cut"
                    )
                overlong[part] += 1
            if not part or policy == "cut":
                lengths = tuple(min(len(response), caps.response.max) for response in responses)
                usable.append((row, min(len(prompt), caps.prompt.max), lengths))
        causes = ", and ".join(
            f"{count:,} with a {part} above lengths.{part}, {getattr(caps, part).max} tokens"
            for part, count in overlong.items()
            if count
        )
        if not usable:
            raise InputError(f"{self.table.path}: every row is too long: {causes}; raise it, or set data.overlong: cut")
        if causes:
            fate = "cut" if policy == "cut" else "dropped"
            logger.warning(
                "%s: %s %s of %s rows: %s.", self.table.path, fate, f"{sum(overlong.values()):,}", f"{rows:,}", causes
            )
        if unparsed := sum(self.columns_of(at).has_unparsed_messages(row) for at, row in enumerate(self.table.rows)):
            logger.warning(
                "%s: in %s of %s rows, text that looks like a list of messages is used as text. "
                "To have the chat template applied, store the lists themselves.",
                self.table.path,
                f"{unparsed:,}",
                f"{rows:,}",
            )
        return usable

    def _find_columns(self, file: DataFile) -> Columns:
        try:
            return Columns.find(file.names, self._data, self._job.responses_in_data, file.is_csv)
        except ValueError as error:
            raise InputError(f"{file.label}: {error}") from None

    def _encode(self, row: int) -> Encoded:
        try:
            self.ground_truth(row)  # Refuses one that cannot be parsed.
            encoded = encode_example(self._tokenizer, self.example(row), self._data.chat_template_kwargs)
            parts = (encoded.prompt, *encoded.responses)
            if not all(parts):
                raise ValueError("the tokenizer makes no token of its prompt or its response")
            if (highest := max(map(max, parts))) >= self._job.shapes["actor"].vocab:
                raise ValueError(f"token {highest} is beyond the model's vocabulary; check its tokenizer")
        except ValueError as error:
            raise InputError(f"{self.table.where(row)}: {error}") from None
        except Exception as error:  # The tokenizer's backend raises plain exceptions.
            raise InputError(f"{self.table.where(row)}: cannot be tokenized ({error})") from None
        return encoded


def positions_of_step(step: int, prompts: int, available: int, seed: int) -> list[int]:
    """Return which of the usable rows a step takes.

    Steps count from 1, and read on through one shuffle after another, so no prompt is skipped.
    """
    draws = (divmod(draw, available) for draw in range((step - 1) * prompts, step * prompts))
    return [int(_shuffle(seed, epoch, available)[place]) for epoch, place in draws]


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, available: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(available)
