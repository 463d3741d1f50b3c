"""Finds which columns hold what, and reads a row as a prompt and the responses that come with it."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from realplan.planner.spec.data import Data
from realplan.runtime.data.messages import (
    TOOL_ROLES,
    WRITTEN_MESSAGES,
    WRITTEN_OBJECT,
    WRITTEN_STRUCTURE,
    Messages,
    Text,
    as_messages,
    checked_message,
    contents,
    is_blank,
    is_message,
    is_messages,
    parsed,
    without_nulls,
)
from realplan.runtime.data.readers import DataFile, Row, plain_name

# The columns that can hold a prompt together with its response.
_WHOLE = ("messages", "text", "conversations", "conversation")
_PROMPT = ("prompt", "question", "problem", "query", "instruction", "input", *_WHOLE)
# Sets of problems have these beside what a model should write: a worked solution, and the bare result.
_REFERENCE = ("solution", "answer")
_RESPONSE = ("completion", "response", "output", *_REFERENCE)
_TRUTH = ("reward_model", "ground_truth", "answer", "solution", "label")
_SYSTEM = ("system", "system_prompt", "system_message")


class Example(NamedTuple):
    """Holds a prompt and its responses, all as text or all as messages.

    An empty prompt means that the model learns the whole text.
    """

    prompt: Text
    responses: tuple[Text, ...]
    # The row's own arguments for a chat template, its tools among them.
    template_options: Mapping[str, Any] = {}


def expected_names(data: Data) -> set[str]:
    given = (data.prompt_key, data.answer_key, data.chosen_key, data.rejected_key)
    return {*_PROMPT, "chosen", *(plain_name(name) for name in given if name)}


@dataclass(frozen=True)
class Columns:
    """Says which column holds what. Its methods raise ValueError, which the caller places in its file and line."""

    prompt: str | None
    # Empty where the actor generates them, or where they are the end of the prompt's column.
    responses: tuple[str, ...]
    truth: str | None
    system: str | None
    tools: str | None
    template_kwargs: str | None
    responses_needed: int
    as_messages: bool
    # Whether the file can hold only text, as CSV does, so that any list of messages in it is written out.
    has_only_text: bool
    # Whether each object has the keys of all others in its column, as in Parquet.
    has_padded_objects: bool

    @classmethod
    def find(cls, file: DataFile, data: Data, responses_needed: int) -> Self:
        ignored = set(map(plain_name, data.ignore_columns or ()))
        known = {plain_name(name): name for name in file.names if plain_name(name) not in ignored}

        def first(usual: tuple[str, ...]) -> str | None:
            return next((known[name] for name in usual if name in known), None)

        def column(option: str, usual: tuple[str, ...], required: bool = False) -> str | None:
            given = getattr(data, option)
            found = given if given in file.names else first((plain_name(given),) if given else usual)
            if found is None and (given or required):
                present = ", ".join(f"'{name:.40}'" for name in known.values())
                raise ValueError(f"has no column '{given or usual[0]}', only {present}; name one in data.{option}")
            return found

        prompt = column("prompt_key", _PROMPT, required=responses_needed < 2)
        responses: list[str | None] = []
        if responses_needed == 2:
            responses = [column(f"{name}_key", (name,), required=True) for name in ("chosen", "rejected")]
        elif responses_needed == 1:
            whole, response = prompt if data.prompt_key else first(_WHOLE), column("answer_key", _RESPONSE)
            is_answered = whole is not None and _ends_with_assistant(file.rows[0].get(whole))
            is_outranked = whole == prompt or plain_name(response or "") in ("", *_REFERENCE)
            if is_answered and is_outranked and not data.answer_key:
                prompt = whole  # Some sets repeat its first turn, and its result, in columns of their own.
            else:
                responses = [column("answer_key", _RESPONSE, required=plain_name(prompt or "") not in _WHOLE)]
        if not data.prompt_key and prompt and prompt == known.get("instruction") and "input" in known:
            raise ValueError("has both 'instruction' and 'input'; join them in one column, or set data.prompt_key")
        system = first(_SYSTEM)
        return cls(
            prompt=prompt,
            responses=tuple(filter(None, responses)),
            truth=column("answer_key", _TRUTH),
            system=None if system == prompt else system,
            tools=known.get("tools"),
            template_kwargs=known.get("chat_template_kwargs"),
            responses_needed=responses_needed,
            as_messages=data.as_messages,
            has_only_text=file.is_csv,
            has_padded_objects=file.is_parquet,
        )

    def example(self, row: Row) -> Example:
        prompt = self._text(row, self.prompt) if self.prompt else ""
        responses = [self._text(row, name, may_be_number=True) for name in self.responses]
        if self.responses_needed and not responses:
            prompt, responses = "", [prompt]
        if all(isinstance(part, str) for part in (prompt, *responses)):
            if not self.as_messages:
                return self._plain_example(row, str(prompt), list(map(str, responses)))
            if not prompt:
                raise ValueError(
                    "is whole text, in which data.as_messages cannot tell the user's turn from the assistant's; "
                    "remove that option, or store the prompt in a column of its own"
                )
        history, answers = _split(as_messages(prompt, "user"), [as_messages(part, "assistant") for part in responses])
        if self.system and not is_blank(row.get(self.system)) and history[0]["role"] != "system":
            history = [checked_message({"role": "system", "content": row[self.system]}, self.system), *history]
        return Example(history, tuple(answers), self._template_options(row))

    def ground_truth(self, row: Row) -> Any:
        """Return a row's ground truth, which verl keeps inside its `reward_model` column."""
        truth = row.get(self.truth or "")
        inner = parsed(truth, WRITTEN_OBJECT) if plain_name(self.truth or "") == "reward_model" else None
        return inner.get("ground_truth") if isinstance(inner, dict) else truth

    def has_unparsed_messages(self, row: Row) -> bool:
        """Say whether a row has text that looks like a list of messages, and is used as the text that it is."""
        cells = [row.get(column) for column in (self.prompt, *self.responses) if column]
        return any(isinstance(cell, str) and WRITTEN_MESSAGES.match(cell) for cell in cells) and not self._parses(row)

    def superseded(self, row: Row, example: Example) -> list[str]:
        """Return the columns whose text a row's conversation replaces with its own."""
        if isinstance(example.prompt, str):
            return []
        said = "".join(text for part in (example.prompt, *example.responses) for text in contents(part))
        columns = [column for column in (self.system, self.prompt) if column and not is_blank(row.get(column))]
        return [name for name in columns if any(text.strip() not in said for text in contents(self._text(row, name)))]

    def _parses(self, row: Row) -> bool:
        """Say whether a row's written-out messages are parsed. A response to plain text may be a chat log itself."""
        if self.has_only_text or not self.prompt:
            return True
        try:
            return is_messages(parsed(row.get(self.prompt), WRITTEN_MESSAGES))
        except ValueError:
            return False

    def _cell(self, row: Row, column: str) -> Any:
        return without_nulls(row.get(column)) if self.has_padded_objects else row.get(column)

    def _text(self, row: Row, column: str, may_be_number: bool = False) -> Text:
        value = self._cell(row, column)
        value = parsed(value, WRITTEN_MESSAGES) if self._parses(row) else value
        if is_blank(value):
            raise ValueError(f"'{column}' is {'empty' if column in row else 'missing'}; fill it in, or remove the row")
        if isinstance(value, str) or (may_be_number and type(value) in (int, float)):
            return str(value)
        if is_messages(turns := [value] if is_message(value) else value):
            return [checked_message(turn, column) for turn in turns]
        raise ValueError(f"'{column}' must be text, or a list of messages that each have a role and content")

    def _structure(self, row: Row, column: str | None) -> Any:
        value = parsed(self._cell(row, column), WRITTEN_STRUCTURE) if column else None
        return None if is_blank(value) else value

    def _template_options(self, row: Row) -> dict[str, Any]:
        options, tools = self._structure(row, self.template_kwargs) or {}, self._structure(row, self.tools)
        if not isinstance(options, dict):
            raise ValueError(f"'{self.template_kwargs}' must be an object, as in {{\"enable_thinking\": false}}")
        if tools is None:
            return options
        schemas = [parsed(tool, WRITTEN_OBJECT) for tool in tools] if isinstance(tools, list) else [None]
        if not all(isinstance(schema, dict) for schema in schemas):
            raise ValueError(f"'{self.tools}' must be a list of JSON schemas; or name it in data.ignore_columns")
        return {"tools": schemas, **options}

    def _plain_example(self, row: Row, prompt: str, responses: list[str]) -> Example:
        for column in (self.system, self.tools, self.template_kwargs):
            if column and not is_blank(self._cell(row, column)) and row[column] not in ("[]", "{}"):
                raise ValueError(
                    f"'{column}' is for the chat template, which plain text does not go through; "
                    "set data.as_messages: true, or name the column in data.ignore_columns"
                )
        if len(responses) > 1 and not prompt:
            shared = _shared_words(responses)
            prompt, responses = responses[0][:shared], [part[shared:] for part in responses]
        return Example(prompt, tuple(responses))


def shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (not paths)


def _ends_with_assistant(cell: Any) -> bool:
    with suppress(ValueError):  # Reading the row will name the fault.
        turns = parsed(cell, WRITTEN_MESSAGES)
        return bool(turns) and is_messages(turns) and checked_message(turns[-1], "")["role"] == "assistant"
    return True


def _shared_words(texts: list[str]) -> int:
    """Return the length of the prompt that whole texts share. The space after it belongs to the responses."""
    shared = re.match(r"(.*\S)\s", shared_start(texts), re.DOTALL)
    if not shared:
        raise ValueError("has no prompt, and its responses begin differently; name its column in data.prompt_key")
    return len(shared[1])


def _split(prompt: Messages, responses: list[Messages]) -> tuple[Messages, list[Messages]]:
    """Split messages into a prompt and responses.

    A response that does not begin with the assistant ends with the answer. It goes on from a prompt that the assistant
    has just spoken in, and is otherwise a whole conversation.
    """
    if any(response[0]["role"] != "assistant" for response in responses):
        history = responses[0][:-1]
        if any(whole[:-1] != history for whole in responses):
            raise ValueError("its two conversations differ before their last message, and only that one may")
        follows = prompt and history and (prompt[-1]["role"] == "assistant" or history[0]["role"] in TOOL_ROLES)
        prompt = prompt + history if follows and history[: len(prompt)] != prompt else history
        responses = [whole[-1:] for whole in responses]
    if not prompt or any(response[-1]["role"] != "assistant" for response in responses):
        raise ValueError("a conversation to learn from must have a prompt, and end with the assistant's message")
    return prompt, responses
