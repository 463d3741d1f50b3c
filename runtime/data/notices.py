"""Counts the rows that can be trained on, but probably not as their author meant, and warns of each kind once."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from realplan.planner.report.terminal import printable
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job
from realplan.runtime.data.columns import Columns, Example
from realplan.runtime.data.messages import Messages, contents, is_blank
from realplan.runtime.data.readers import Row
from realplan.runtime.data.table import Table
from realplan.runtime.data.template import Rendered, earlier_turns, ends_with_answer, render

logger = logging.getLogger("realplan")

# The arguments that transformers acts on, whatever the template says.
_LIBRARY_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message", "tokenize")
_SAID = ("content", "reasoning_content", "thinking")
_MEDIA = ("image", "images", "video", "videos", "audio")
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|mean|average):?\s*", re.IGNORECASE)
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class Notices:
    def __init__(self, data: Data, job: Job, tokenizer: Any, table: Table) -> None:
        self._data, self._job, self._tokenizer, self._table = data, job, tokenizer, table
        self._rows: dict[str, list[int]] = defaultdict(list)

    def look_at(self, row: int, columns: Columns, example: Example, rendered: Rendered, prompt: list[int]) -> None:
        doubts = [*self._of_cells(self._table.rows[row], columns, example), *self._of_tokens(example, prompt)]
        if isinstance(example.prompt, str):
            doubts += self._of_text(example.prompt, rendered, columns)
        else:
            answers = [message for response in example.responses if isinstance(response, list) for message in response]
            doubts += self._of_turns(example.prompt, answers, example)
            doubts += self._of_template(example.prompt, answers, example, rendered)
        for doubt in dict.fromkeys(doubts):
            self._rows[doubt].append(row)

    def log(self) -> None:
        for doubt, rows in self._rows.items():
            count = f"{len(rows):,} of {len(self._table.rows):,}"
            first = self._table.where(rows[0]).removeprefix(f"{self._table.path}, ")
            logger.warning("%s", printable(f"{self._table.path}: in {count} rows, {doubt} The first is {first}."))

    def _of_cells(self, row: Row, columns: Columns, example: Example) -> Iterator[str]:
        if columns.has_unparsed_messages(row):
            yield (
                "text that looks like a list of messages is used as text. "
                "To have the chat template applied, store the lists themselves."
            )
        if columns.has_only_text and _SUMMARY.fullmatch(row.get(columns.prompt or "", "")):
            yield "what seems to be a spreadsheet's total is used as a prompt. Remove the row."
        for column in filter(row.get, _MEDIA):
            yield f"the model does not see '{column}', since only text is trained on."
        for column in columns.superseded(row, example):
            yield f"'{column}' is not used, because the conversation has its own, which differs."
        if self._job.reward_functions and columns.truth and is_blank(columns.ground_truth(row)):
            yield f"the ground truth in '{columns.truth}' is empty. Fill it in, or remove the row."
        if len(example.responses) == 2 and example.responses[0] == example.responses[1]:
            yield "the chosen and the rejected response are the same, which teaches nothing."

    def _of_tokens(self, example: Example, prompt: list[int]) -> Iterator[str]:
        if prompt[:2] == [self._tokenizer.bos_token_id] * 2:
            yield f"the first token, {self._tokenizer.bos_token}, stands twice. Remove it from the text."
        if example.prompt and prompt[-1] == self._tokenizer.eos_token_id:
            yield (
                f"the end token, {self._tokenizer.eos_token}, is appended to the prompt, so the response follows a "
                "finished text. Look for it in the text, in the chat template, or in the tokenizer's add_eos_token."
            )

    def _of_text(self, prompt: str, rendered: Rendered, columns: Columns) -> Iterator[str]:
        if prompt and columns.prompt and self._tokenizer.chat_template and not self._marker_in(prompt):
            yield (
                "the prompt is plain text, and the model's chat template is not applied. "
                "For an instruct model, set data.as_messages: true."
            )
        if prompt and self._data.chat_template_kwargs:
            yield "data.chat_template_kwargs is not used, because the prompt is plain text."
        if prompt and rendered.responses and all(text.startswith(prompt) for text, _ in rendered.responses):
            yield "the response begins with the whole prompt, which the model then sees twice."
        if not prompt and self._data.train_on:
            yield "data.train_on does not apply, because plain text has no turns. All of the text is learned."

    def _of_turns(self, prompt: Messages, answers: Messages, example: Example) -> Iterator[str]:
        continues = {**self._data.chat_template_kwargs, **example.template_options}.get("continue_final_message")
        if continues and prompt[-1]["role"] != "assistant":
            yield (
                f"continue_final_message makes the actor go on with the {prompt[-1]['role']}'s message. "
                "Give it only to the rows with a prefill, in a column chat_template_kwargs."
            )
        if not answers and not continues and ends_with_answer(prompt):
            yield (
                "the assistant's last message is removed from the prompt. If it is a prefill for the actor to go on "
                "with, set data.chat_template_kwargs: {continue_final_message: true}."
            )
        if answers and ends_with_answer(prompt):
            yield "the prompt ends with the assistant's message, and the response follows as another one."
        if answers and answers[-1].get("weight") == 0:
            yield "the last message is learned, although its weight is 0. Remove it."
        if self._job.responses_in_data == 1 and not self._data.train_on and earlier_turns(prompt):
            yield (
                "only the last of the assistant's turns is learned. "
                "Set data.train_on to all_turns for all of them, or to last_turn if that is meant."
            )
        if self._data.train_on != "all_turns" and any(message["role"] != "assistant" for message in answers):
            advice = " With data.train_on: all_turns they are not." if len(example.responses) == 1 else ""
            yield f"the response holds messages of a user or a tool, which are learned too.{advice}"

    def _of_template(self, prompt: Messages, answers: Messages, example: Example, rendered: Rendered) -> Iterator[str]:
        options = {**self._data.chat_template_kwargs, **example.template_options}
        template = str(options.get("chat_template") or self._tokenizer.chat_template)
        calls = ["tool_calls"] if any(message.get("tool_calls") for message in prompt + answers) else []
        for name in (*options, *calls):
            if name not in _LIBRARY_OPTIONS and not re.search(rf"\b{re.escape(str(name))}\b", template):
                yield f"the chat template makes no use of '{name!s:.40}', so the model does not see it."
        # An answer's own end token is not doubled.
        end = self._tokenizer.eos_token or ""
        texts = contents(prompt) + [text.rstrip().removesuffix(end) for text in contents(answers)]
        if marker := self._marker_in("\n".join(texts)):
            yield (
                f"a message holds {marker}, so the chat template seems to be applied twice. "
                "Store the bare messages, or give the formatted text without data.as_messages."
            )
        shown = _squeezed(rendered.prompt + "".join(text for text, _ in rendered.responses))
        for message in prompt:
            if message["role"] in ("system", "developer", "user") and _squeezed(message["content"]) not in shown:
                yield f"the chat template leaves out or changes the text of a message of the {message['role']}."
        learned = answers + [prompt[index] for index in earlier_turns(prompt) if rendered.earlier_turns]
        if any(_squeezed(str(turn.get(key, ""))) not in shown for turn in learned for key in _SAID):
            yield (
                "the chat template drops a part of a turn, such as an earlier one's <think> block, and it is learned "
                "without. To learn that too, give each turn a row of its own, or use a template that keeps it."
            )

    def _marker_in(self, text: str) -> str | None:
        return next((marker for marker in self._markers if marker in text), None)

    @cached_property
    def _markers(self) -> list[str]:
        """Return what the chat template puts around a message. A plain tag counts only if it is a special token."""
        special = {token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special}
        with suppress(ValueError):
            found = _MARKER.findall(render(self._tokenizer, [{"role": "user", "content": "?"}], {}))
            return [marker for marker in found if marker in special or not re.fullmatch(r"</?\w+>", marker)]
        return []


def _squeezed(text: str) -> str:
    """Remove white space, which templates trim and add."""
    return "".join(text.split())
