"""Loads tokenizers, and encodes an example as a model expects to see it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from realplan.planner.errors import InputError
from realplan.runtime.data.columns import Example, Messages, Text

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")


class Encoded(NamedTuple):
    prompt: list[int]
    responses: list[list[int]]


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(folder: Path, now: datetime | None = None) -> Any:
    """Load a model's tokenizer.

    A chat template that prints the date gets `now`, so that a prompt keeps its tokens for a whole run.
    """
    if not has_tokenizer(folder):
        raise InputError(f"{folder}: holds no tokenizer; save the model's tokenizer beside its weights")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer backend raises its own.
        raise InputError(f"{folder}: its tokenizer cannot be loaded ({str(error).splitlines()[0]})") from None
    if now and isinstance(tokenizer.chat_template, str):
        # transformers passes templates only plain data, so the call itself is replaced. What is saved keeps it.
        dated = _DATE_CALL.sub(lambda call: json.dumps(now.strftime(call["format"])), tokenizer.chat_template)
        tokenizer.apply_chat_template = partial(tokenizer.apply_chat_template, chat_template=dated)
    return tokenizer


def encode_example(tokenizer: Any, example: Example, template_options: Mapping[str, Any]) -> Encoded:
    """Encode text as it is, and messages through the chat template. Raises ValueError."""
    prompt, responses = example
    if isinstance(prompt, str):
        start = _encode(tokenizer, prompt, special=True)
        ends = [_continuation(tokenizer, prompt, str(response)) + _end_token(tokenizer) for response in responses]
        # Nothing predicts a text's first token.
        return Encoded(start, ends) if start or not ends else Encoded(ends[0][:1], [ends[0][1:]])
    continues = bool(template_options.get("continue_final_message"))
    if not responses and not continues and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]  # The data's own answer, which the actor must not see.
    rendered = _render(tokenizer, prompt, {"add_generation_prompt": not continues, **template_options})
    ends = []
    for response in responses:
        assert isinstance(response, list)
        whole = _render(tokenizer, prompt + response, {**template_options, "add_generation_prompt": False})
        if whole.startswith(rendered):
            ends.append(_continuation(tokenizer, rendered, whole.removeprefix(rendered)))
        else:  # The template cues an answer differently from how it shows an earlier one.
            ends.append(_continuation(tokenizer, rendered, _contents(response)) + _end_token(tokenizer))
    return Encoded(_encode(tokenizer, rendered), ends)


def encode_for_scoring(tokenizer: Any, prompt: Text, response: str) -> list[int]:
    """Encode a finished exchange, for a reward model with a tokenizer of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    if tokenizer.chat_template:
        return _encode(tokenizer, _render(tokenizer, [*messages, {"role": "assistant", "content": response}], {}))
    separator = "" if response[:1].isspace() else " "
    return _encode(tokenizer, _contents(messages) + separator + response, special=True)


def _encode(tokenizer: Any, text: str, special: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is no character; remove it") from None
    # Text that was formatted beforehand has its start token already.
    special = special and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))


def _continuation(tokenizer: Any, prompt: str, response: str) -> list[int]:
    """Return the response's tokens as they are after this prompt, unless a token would span the two."""
    start, whole = _encode(tokenizer, prompt), _encode(tokenizer, prompt + response)
    return whole[len(start) :] if whole[: len(start)] == start else _encode(tokenizer, response)


def _end_token(tokenizer: Any) -> list[int]:
    return [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]


def _contents(messages: Messages) -> str:
    return "\n\n".join(str(message.get("content", "")) for message in messages)


def _render(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    if not tokenizer.chat_template and "chat_template" not in options:
        raise ValueError("holds messages, and the model has no chat template; use plain text, or an instruct model")
    try:
        return str(tokenizer.apply_chat_template(messages, **{**options, "tokenize": False}))
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"the chat template cannot render these messages ({error})") from None
