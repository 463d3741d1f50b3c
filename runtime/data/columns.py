"""Finds which columns hold what, and reads a row as a prompt and the responses that come with it."""

import ast
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from realplan.planner.errors import suggest
from realplan.planner.spec.data import Data
from realplan.runtime.data.readers import Row, plain_name

Messages = list[dict[str, Any]]
Text = str | Messages

_PROMPT = ("prompt", "question", "problem", "query", "instruction", "input", "messages", "text")
_RESPONSE = ("completion", "response", "answer", "output", "solution")
_TRUTH = ("reward_model", "ground_truth", "answer", "solution", "label")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
# Structures that a CSV file, or an export, holds as text.
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_WRITTEN_OBJECT = re.compile(r"\s*\{")


class Example(NamedTuple):
    """Holds a prompt and its responses, all as text or all as messages.

    An empty prompt means that the model learns the whole text.
    """

    prompt: Text
    responses: tuple[Text, ...]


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
    responses_needed: int
    as_messages: bool
    # Whether the file can hold only text, as CSV does, so that any list of messages in it is written out.
    has_only_text: bool

    @classmethod
    def find(cls, names: Iterable[str], data: Data, responses_needed: int, has_only_text: bool) -> Self:
        known = {plain_name(name): name for name in names}

        def column(option: str, usual: tuple[str, ...], required: bool = False) -> str | None:
            given = getattr(data, option)
            if given in known.values():
                return str(given)
            found = next((known[name] for name in ([plain_name(given)] if given else usual) if name in known), None)
            if found is None and (given or required):
                present = ", ".join(f"'{name:.40}'" for name in known.values())
                raise ValueError(f"has no column '{given or usual[0]}', only {present}; name one in data.{option}")
            return found

        prompt = column("prompt_key", _PROMPT, required=responses_needed < 2)
        if not data.prompt_key and prompt == known.get("instruction") and "input" in known:
            raise ValueError("has both 'instruction' and 'input'; join them in one column, or set data.prompt_key")
        responses: list[str | None] = []
        if responses_needed == 2:
            responses = [column(f"{name}_key", (name,), required=True) for name in ("chosen", "rejected")]
        elif responses_needed == 1:
            if not data.prompt_key and not data.answer_key and known.keys().isdisjoint(_RESPONSE):
                prompt = known.get("messages", prompt)  # Some sets repeat its first turn as `prompt`.
            holds_both = plain_name(prompt or "") in ("messages", "text")
            responses = [column("answer_key", _RESPONSE, required=not holds_both)]
        truth = column("answer_key", _TRUTH)
        return cls(prompt, tuple(filter(None, responses)), truth, responses_needed, data.as_messages, has_only_text)

    def example(self, row: Row) -> Example:
        parses = self._parses(row)
        prompt = _text(row, self.prompt, parses) if self.prompt else ""
        responses = [_text(row, name, parses, may_be_number=True) for name in self.responses]
        if self.responses_needed and not responses:
            prompt, responses = "", [prompt]
        if all(isinstance(part, str) for part in (prompt, *responses)):
            if len(responses) > 1 and not prompt:
                shared = _shared_words(responses)
                prompt, responses = responses[0][:shared], [part[shared:] for part in responses]
            if not self.as_messages:
                return Example(prompt, tuple(responses))
        return _conversation(_as_messages(prompt, "user"), [_as_messages(part, "assistant") for part in responses])

    def has_unparsed_messages(self, row: Row) -> bool:
        """Say whether a row has text that looks like a list of messages, and is used as the text that it is."""
        cells = [row.get(column) for column in (self.prompt, *self.responses) if column]
        return any(isinstance(cell, str) and _WRITTEN_MESSAGES.match(cell) for cell in cells) and not self._parses(row)

    def _parses(self, row: Row) -> bool:
        """Say whether a row's written-out messages are parsed. A response to plain text may be a chat log itself."""
        if self.has_only_text or not self.prompt:
            return True
        try:
            return _is_messages(_structure(row.get(self.prompt), _WRITTEN_MESSAGES))
        except ValueError:
            return False

    def ground_truth(self, row: Row) -> Any:
        """Return a row's ground truth, which verl keeps inside its `reward_model` column."""
        truth = row.get(self.truth or "")
        inner = _structure(truth, _WRITTEN_OBJECT) if plain_name(self.truth or "") == "reward_model" else None
        return inner.get("ground_truth") if isinstance(inner, dict) else truth


def _text(row: Row, column: str, parses: bool, may_be_number: bool = False) -> Text:
    value = _structure(row.get(column), _WRITTEN_MESSAGES) if parses else row.get(column)
    if may_be_number and type(value) in (int, float) and value == value:
        return str(value)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise ValueError(f"'{column}' is {'empty' if column in row else 'missing'}; fill it in, or remove the row")
    if isinstance(value, str):
        return value
    if _is_messages(value):
        return [_message(turn, column) for turn in value]
    raise ValueError(f"'{column}' must be text, or a list of messages that each have a role and content")


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _message(turn: dict[str, Any], column: str) -> dict[str, Any]:
    """Check a message. Most templates would print a misspelt role, or skip its message, without complaint."""
    role = str(turn["role"]).strip().lower()
    if role not in _ROLES:
        raise ValueError(f"'{column}' has a message with the role {turn['role']!r:.40}; {suggest(role, _ROLES)}")
    if not turn.get("content") and not turn.get("tool_calls") and (role, turn.get("content")) != ("system", ""):
        raise ValueError(f"'{column}' has a message of the {role} with no content; fill it in, or remove it")
    # Parquet gives each message the keys of all, and a template takes a key that is present to be in use.
    return {key: part for key, part in turn.items() if part is not None} | {"role": role}


def _structure(value: Any, beginning: re.Pattern[str]) -> Any:
    if not isinstance(value, str) or not beginning.match(value):
        return value
    # numpy prints an array of messages with line breaks for commas.
    for parse in (json.loads, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {"))):
        try:
            return parse(value)
        except (ValueError, SyntaxError, RecursionError):
            continue
    raise ValueError(f"{value[:40]!r} begins like JSON, and is not valid")


def _shared_words(texts: list[Any]) -> int:
    """Return the length of the prompt that whole texts share. The space after it belongs to the responses."""
    shared = re.match(r"(.*\S)\s", os.path.commonprefix(texts), re.DOTALL)  # noqa: RUF071 (not paths)
    if not shared:
        raise ValueError("has no prompt, and its responses begin differently; name its column in data.prompt_key")
    return len(shared[1])


def _as_messages(text: Text, role: str) -> Messages:
    if isinstance(text, list):
        return text
    return [{"role": role, "content": text}] if text else []


def _conversation(prompt: Messages, responses: list[Messages]) -> Example:
    """Split messages into a prompt and responses.

    A response that does not begin with the assistant is a whole conversation, whose last turn is the answer.
    """
    if responses and responses[0][0]["role"] != "assistant":
        if any(whole[:-1] != responses[0][:-1] for whole in responses):
            raise ValueError("its two conversations differ before their last message, and only that one may")
        prompt, responses = responses[0][:-1], [whole[-1:] for whole in responses]
    if not prompt or any(response[-1]["role"] != "assistant" for response in responses):
        raise ValueError("a conversation to learn from must have a prompt, and end with the assistant's message")
    return Example(prompt, tuple(responses))
