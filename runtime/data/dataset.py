"""Reads a job's data as tokens within the job's caps, and gives the seeded order in which steps take its rows."""

import logging
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from realplan.planner.errors import InputError
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job
from realplan.runtime.data.columns import Columns, Example, expected_names
from realplan.runtime.data.notices import Notices
from realplan.runtime.data.readers import DataFile
from realplan.runtime.data.table import Table
from realplan.runtime.data.template import Rendered, render_example
from realplan.runtime.data.tokenizer import Encoded, encode_for_scoring, encode_rendered

logger = logging.getLogger("realplan")

# For each row that is used: its index, the tokens of its prompt, and those of each response that it brings.
RowLengths = list[tuple[int, int, tuple[int, ...]]]
# For each row that has any, the spans of its response that are not learned.
LossMasks = dict[int, tuple[range, ...]]


class _Reading(NamedTuple):
    example: Example
    rendered: Rendered
    encoded: Encoded
    untrained: tuple[range, ...]


class Dataset:
    def __init__(self, data: Data, job: Job, tokenizer: Any, tools: Sequence[dict[str, Any]] = ()) -> None:
        """`tools` are the schemas of the job's own, which every prompt shows."""
        self._data, self._job, self._tokenizer, self._tools = data, job, tokenizer, list(tools)
        self.table = Table(data, expected_names(data))
        self.names = list(dict.fromkeys(name for file in self.table.files for name in file.names))
        self.columns_by_file = [self._find_columns(file) for file in self.table.files]

    @cached_property
    def reward_columns(self) -> list[str]:
        """Return the columns that a reward is offered, which are all but the prompt."""
        return [name for name in self.names if any(name != columns.prompt for columns in self.columns_by_file)]

    def columns_of(self, row: int) -> Columns:
        return self.columns_by_file[self.table.file_of(row)]

    def example(self, row: int) -> Example:
        example = self.columns_of(row).example(self.table.rows[row])
        if not self._tools:
            return example
        if isinstance(example.prompt, str):
            raise ValueError("is plain text, and tools are shown by the chat template; set data.as_messages: true")
        if "tools" in {**self._data.chat_template_kwargs, **example.template_options}:
            raise ValueError(
                "has tools of its own, beside environment.tools; name their column in data.ignore_columns, "
                "or remove them from the template's arguments"
            )
        return example._replace(template_options={**example.template_options, "tools": self._tools})

    def template_options(self, row: int) -> dict[str, Any] | None:
        """Return the arguments that the chat template gets for a row, or None if its prompt is plain text."""
        prompt, _, options = self.example(row)
        return None if isinstance(prompt, str) else {**self._data.chat_template_kwargs, **options}

    def ground_truth(self, row: int) -> Any:
        return self.columns_of(row).ground_truth(self.table.rows[row])

    def tokens(self, row: int) -> Encoded:
        """Return a row's tokens, cut to the caps.

        An overlong prompt keeps its end, where the question and the cue to answer are, and a response its start.
        """
        (prompt, responses), caps = self._read(row).encoded, self._job.lengths
        return Encoded(prompt[-caps.prompt.max :], [response[: caps.response.max] for response in responses])

    def tokens_for_scoring(self, row: int, response: str, tokenizer: Any) -> list[int]:
        """Return a row's prompt with a response, as a reward model's own template and tokenizer have them."""
        example = self.example(row)
        continues = self._data.chat_template_kwargs.get("continue_final_message")
        options = {"continue_final_message": continues, **example.template_options}
        return encode_for_scoring(tokenizer, example.prompt, response, options)

    def usable_lengths(self) -> RowLengths:
        """Check every row, warn of those that are too long or doubtful, and return the lengths of those in use."""
        return self._checked[0]

    def loss_masks(self) -> LossMasks:
        return self._checked[1]

    @cached_property
    def _checked(self) -> tuple[RowLengths, LossMasks]:
        caps, notices = self._job.lengths, Notices(self._data, self._job, self._tokenizer, self.table)
        usable: RowLengths = []
        masks: LossMasks = {}
        overlong = {"prompt": 0, "response": 0}
        for row in range(len(self.table.rows)):
            example, rendered, (prompt, responses), untrained = self._read(row)
            notices.look_at(row, self.columns_of(row), example, rendered, prompt)
            if part := self._overlong_part(row, prompt, responses):
                overlong[part] += 1
            if not part or self._data.overlong == "cut":
                lengths = tuple(min(len(response), caps.response.max) for response in responses)
                usable.append((row, min(len(prompt), caps.prompt.max), lengths))
                # A response begins with a token that is learned, so a cut always leaves one.
                if spans := [range(span.start, min(span.stop, lengths[0])) for span in untrained]:
                    masks[row] = tuple(filter(None, spans))
        self._report_overlong(overlong, len(usable))
        notices.log()
        return usable, masks

    def _overlong_part(self, row: int, prompt: list[int], responses: list[list[int]]) -> str | None:
        for part, tokens in {"prompt": len(prompt), "response": max(map(len, responses), default=0)}.items():
            if tokens > (cap := getattr(self._job.lengths, part).max):
                if self._data.overlong == "error":
                    raise InputError(
                        f"{self.table.where(row)}: the {part} has {tokens} tokens, and lengths.{part} is {cap}; "
                        "raise it, or set data.overlong to drop or cut"
                    )
                return part
        return None

    def _report_overlong(self, overlong: dict[str, int], usable: int) -> None:
        causes = ", and ".join(
            f"{count:,} with a {part} above lengths.{part}, {getattr(self._job.lengths, part).max} tokens"
            for part, count in overlong.items()
            if count
        )
        if overlong["response"] and self._data.train_on == "all_turns":
            causes += " (a response is all that follows the first prompt)"
        if not usable:
            raise InputError(f"{self.table.path}: every row is too long: {causes}; raise it, or set data.overlong: cut")
        if causes:
            fate = "cut" if self._data.overlong == "cut" else "dropped"
            count = f"{sum(overlong.values()):,} of {len(self.table.rows):,}"
            logger.warning("%s: %s %s rows: %s.", self.table.path, fate, count, causes)

    def _find_columns(self, file: DataFile) -> Columns:
        try:
            return Columns.find(file, self._data, self._job.responses_in_data)
        except ValueError as error:
            raise InputError(f"{file.label}: {error}") from None

    def _read(self, row: int) -> _Reading:
        try:
            self.ground_truth(row)  # Refuses one that cannot be parsed.
            example, all_turns = self.example(row), self._data.train_on == "all_turns"
            rendered = render_example(self._tokenizer, example, self._data.chat_template_kwargs, all_turns)
            encoded, untrained = encode_rendered(self._tokenizer, rendered)
            parts = (encoded.prompt, *encoded.responses)
            if not all(parts):
                raise ValueError("the tokenizer makes no token of its prompt or its response")
            if (highest := max(map(max, parts))) >= self._job.shapes["actor"].vocab:
                token = self._tokenizer.convert_ids_to_tokens(highest)
                raise ValueError(f"token {highest}, {token!r}, is beyond the model's vocabulary; check its tokenizer")
        except ValueError as error:
            raise InputError(f"{self.table.where(row)}: {error}") from None
        except Exception as error:  # The tokenizer's backend raises plain exceptions.
            raise InputError(f"{self.table.where(row)}: cannot be tokenized ({error})") from None
        return _Reading(example, rendered, encoded, untrained)


def positions_of_step(step: int, prompts: int, available: int, seed: int) -> list[int]:
    """Return which of the usable rows a step takes.

    Steps count from 1, and read on through one shuffle after another, so no prompt is skipped.
    """
    draws = (divmod(draw, available) for draw in range((step - 1) * prompts, step * prompts))
    return [int(_shuffle(seed, epoch, available)[place]) for epoch, place in draws]


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, available: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(available)
