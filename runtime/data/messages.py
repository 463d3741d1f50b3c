"""Reads a cell as text or as messages, in OpenAI's or ShareGPT's form. Its functions raise ValueError."""

import ast
import json
import re
from typing import Any

from realplan.planner.errors import suggest

Message = dict[str, Any]
Messages = list[Message]
Text = str | Messages

# How structures begin where a CSV file, or an export, holds them as text.
WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from(?=["']\s*:\s*["'](system|human|user|gpt)))["']\s*:"""
)
WRITTEN_STRUCTURE = re.compile(r"\s*[\[{]")
WRITTEN_OBJECT = re.compile(r"\s*\{")
TOOL_ROLES = ("tool", "function", "ipython")

_ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def is_blank(value: Any) -> bool:
    """Say whether a cell holds nothing. pandas writes NaN for that."""
    return value in (None, [], {}) or value != value or (isinstance(value, str) and not value.strip())


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def parsed(value: Any, beginning: re.Pattern[str]) -> Any:
    """Return the structure that a text writes out, as JSON or as Python prints it, if it has this beginning."""
    if not isinstance(value, str) or not beginning.match(value):
        return value
    # numpy prints an array of messages with line breaks for commas.
    for parse in (json.loads, lambda text: ast.literal_eval(text.strip().replace("}\n {", "}, {"))):
        try:
            return parse(value)
        except (ValueError, SyntaxError, RecursionError):
            continue
    raise ValueError(f"{value[:40]!r} begins like JSON, and is not valid")


def without_nulls(value: Any) -> Any:
    """Remove the keys without a value. Parquet gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def checked_message(turn: Message, column: str) -> Message:
    """Return a message as templates expect it. Most would print a misspelt role, or skip content that is not text."""
    # A template takes a key that is present to be in use.
    message = {key: part for key, part in turn.items() if part is not None}
    role = str(turn.get("role") or turn.get("from")).strip().lower()
    if "role" not in message and "from" in message:
        del message["from"]
        role, message["content"] = _SHAREGPT_ROLES.get(role, role), message.pop("value", "")
    if role not in _ROLES:
        raise ValueError(f"'{column}' has a message with the role {role!r:.40}; {suggest(role, _ROLES)}")
    if "content" in message:
        message["content"] = _content(message["content"], role, column)
    if "tool_calls" in message:
        message["tool_calls"] = _tool_calls(message["tool_calls"], column)
    may_be_empty = "content" in message and role in ("system", *TOOL_ROLES)
    if not message.get("content") and not message.get("tool_calls") and not may_be_empty:
        raise ValueError(f"'{column}' has a message of the {role} with no content; fill it in, or remove it")
    return message | {"role": role}


def as_messages(text: Text, role: str) -> Messages:
    if isinstance(text, list):
        return text
    return [{"role": role, "content": text}] if text else []


def contents(text: Text) -> list[str]:
    return [text] if isinstance(text, str) else [message.get("content", "") for message in text]


def _tool_calls(value: Any, column: str) -> Any:
    calls = parsed(value, WRITTEN_STRUCTURE)
    if calls and not (isinstance(calls, list) and all(map(_names_a_function, calls))):
        raise ValueError(f"'{column}' has tool_calls that are not a list of calls, each with its function's name")
    return calls


def _names_a_function(call: Any) -> bool:
    return isinstance(call, dict) and bool(call.get("name") or _names_a_function(call.get("function")))


def _content(content: Any, role: str, column: str) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        others = [part["type"] for part in content if not isinstance(part.get("text"), str)]
        if not others:
            return "".join(part["text"] for part in content)
        if role not in TOOL_ROLES:
            raise ValueError(f"'{column}' has a part of the type {others[0]!r:.40}, and only text is supported")
    if role in TOOL_ROLES or (type(content) in (int, float) and not is_blank(content)):
        return json.dumps(content, ensure_ascii=False, default=str)
    raise ValueError(f"'{column}' has a message whose content is neither text nor a list of text parts")
