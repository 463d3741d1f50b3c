"""Reads the tool calls in a model's turn, in each of the formats that models write them in.

A reader takes the turn's text, and returns a call or a failure for each call that the text attempts.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from realplan.runtime.agents.requests import ToolCall, malformed
from realplan.runtime.user.failure import Failure

Attempts = list[ToolCall | Failure]

# JSON can be parsed at depths at which it can no longer be pickled.
_DEEPEST = 64
_TAGGED = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PAIR = re.compile(r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
_BARE_OBJECT = re.compile(r'\s*(?:<\|python_tag\|>\s*(?P<tagged>.*)|(?P<bare>\{\s*"(?:name|type)".*))', re.DOTALL)
_NAME_THEN_ARGUMENTS = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


def tagged_json(text: str) -> Attempts:
    """Read `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`, of Hermes, Qwen2.5 and Qwen3."""
    return _in_tags(text, lambda body: as_call(_json(body)))


def tagged_xml(text: str) -> Attempts:
    """Read `<tool_call><function=add><parameter=a>1</parameter></function></tool_call>`, of Qwen3-Coder and Qwen3.5."""

    def read(body: str) -> ToolCall | Failure:
        if not (function := _FUNCTION.fullmatch(body)) or _PARAMETER.sub("", function[2]).strip():
            return malformed("a call is written <function=NAME><parameter=KEY>VALUE</parameter></function>")
        return ToolCall(function[1], dict(_PARAMETER.findall(function[2])))

    return _in_tags(text, read)


def tagged_pairs(text: str) -> Attempts:
    """Read `<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`, of GLM-4.5."""

    def read(body: str) -> ToolCall | Failure:
        if not (name := _PAIR.sub("", body).strip()).isidentifier():
            return malformed("a call is written NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>")
        return ToolCall(name, dict(_PAIR.findall(body)))

    return _in_tags(text, read)


def bare_json(text: str) -> Attempts:
    """Read a whole turn of `{"name": "add", "parameters": {"a": 1}}`, of Llama 3.1 to 3.3."""
    found = _BARE_OBJECT.match(text)
    return [as_call(_json(found["bare"] or found["tagged"]))] if found else []


def marked_list(text: str) -> Attempts:
    """Read `[TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]`, or `[TOOL_CALLS]add[ARGS]{"a": 1}`, of Mistral."""
    calls: Attempts = []
    for body in text.split("[TOOL_CALLS]")[1:]:
        if named := _NAME_THEN_ARGUMENTS.fullmatch(body):
            calls.append(as_call({"name": named[1], "arguments": named[2]}))
        else:
            listed = _json(body)
            calls += map(as_call, listed if isinstance(listed, list) else [listed])
    return calls


READERS = (tagged_json, tagged_xml, tagged_pairs, bare_json, marked_list)


def as_call(written: Any) -> ToolCall | Failure:
    """Return the call that a parsed object describes. Its arguments may still be JSON text."""
    if isinstance(written, Failure):
        return written
    if not isinstance(written, dict) or not isinstance(written.get("name"), str):
        return malformed("a call is an object with the tool's name")
    arguments = written.get("arguments", written.get("parameters", {}))
    arguments = _json(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        return arguments if isinstance(arguments, Failure) else malformed("a call's arguments are an object")
    if _nests_deeper(arguments, _DEEPEST):
        return malformed("a call's arguments are nested too deeply")
    return ToolCall(written["name"], arguments)


def _nests_deeper(value: Any, levels: int) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(levels == 0 or _nests_deeper(part, levels - 1) for part in parts)


def _in_tags(text: str, read: Callable[[str], ToolCall | Failure]) -> Attempts:
    return [read(body) if end else malformed("<tool_call> is not closed") for body, end in _TAGGED.findall(text)]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        return malformed(f"the call is not valid JSON: {error}")
