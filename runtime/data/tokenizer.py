"""Loads tokenizers, and encodes an example as a model expects to see it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from realplan.planner.errors import InputError
from realplan.runtime.data.messages import Text, as_messages, contents
from realplan.runtime.data.template import Rendered, ends_with_answer, render

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"']*)\1\s*\)""")
# These arguments of a template are about the actor's prompt, and not about a finished exchange.
_ACTORS_OPTIONS = ("chat_template", "add_generation_prompt", "continue_final_message")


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


def encode_rendered(tokenizer: Any, rendered: Rendered) -> tuple[Encoded, tuple[range, ...]]:
    """Return an example's tokens, and the spans of its response that are not learned. Raises ValueError."""
    prompt = _encode(tokenizer, rendered.prompt, special=not rendered.is_chat)
    responses = [
        encode_continuation(tokenizer, rendered.prompt, text) + ([tokenizer.eos_token_id] if needs_end_token else [])
        for text, needs_end_token in rendered.responses
    ]
    if rendered.earlier_turns:
        return _with_earlier_turns(tokenizer, rendered, prompt, responses[0])
    if responses and not rendered.prompt and not rendered.is_chat:
        # Nothing predicts a text's first token, which is the tokenizer's start token unless the text brings it.
        whole = responses[0] if responses[0][:1] == prompt[:1] else prompt[:1] + responses[0]
        return Encoded(whole[:1], [whole[1:]]), ()
    return Encoded(prompt, responses), ()


def encode_for_scoring(
    tokenizer: Any, prompt: Text, response: str, template_options: Mapping[str, Any] | None = None
) -> list[int]:
    """Encode a finished exchange, for a reward model with a tokenizer of its own."""
    messages, options = as_messages(prompt, "user"), template_options or {}
    if ends_with_answer(messages):
        prefill = messages[-1].get("content", "") if options.get("continue_final_message") else ""
        messages, response = messages[:-1], prefill + response
    if tokenizer.chat_template:
        options = {key: value for key, value in options.items() if key not in _ACTORS_OPTIONS}
        return _encode(tokenizer, render(tokenizer, [*messages, {"role": "assistant", "content": response}], options))
    separator = "" if response[:1].isspace() else " "
    return _encode(tokenizer, "\n\n".join(contents(messages)) + separator + response, special=True)


def _with_earlier_turns(
    tokenizer: Any, rendered: Rendered, prompt: list[int], response: list[int]
) -> tuple[Encoded, tuple[range, ...]]:
    """Begin the response at the first token that is learned. A token belongs to the turn in which it ends."""
    offsets = tokenizer(rendered.prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    is_learned = [any(end - 1 in turn for turn in rendered.earlier_turns) for _, end in offsets["offset_mapping"]]
    first = is_learned.index(True)
    untrained = []
    for learned, run in groupby(range(len(prompt) - first), key=lambda place: is_learned[first + place]):
        if not learned:
            places = list(run)
            untrained.append(range(places[0], places[-1] + 1))
    return Encoded(prompt[:first], [prompt[first:] + response]), tuple(untrained)


def _encode(tokenizer: Any, text: str, special: bool = False) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a surrogate pair, which is no character; remove it") from None
    # Text that was formatted beforehand has its start token already.
    special = special and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return list(tokenizer.encode(text, add_special_tokens=special, verbose=False))


def encode_continuation(tokenizer: Any, prompt: str, response: str) -> list[int]:
    """Return the response's tokens as they are after this prompt, unless a token would span the two."""
    start, whole = _encode(tokenizer, prompt), _encode(tokenizer, prompt + response)
    return whole[len(start) :] if whole[: len(start)] == start else _encode(tokenizer, response)


def decode_exactly(tokenizer: Any, tokens: list[int]) -> str:
    """Return the text of tokens, with the special ones and with every space."""
    return str(tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False))
