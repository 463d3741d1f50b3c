"""Finds what ends a response: a stop token, or a stop string in its text."""

import json
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.io.files import read_json_object
from realplan.planner.models.hf_config import MAX_CONFIG_MIB
from realplan.planner.models.towers import language_config
from realplan.planner.spec.job import Job, StopText
from realplan.runtime.data.tokenizer import decode_exactly

logger = logging.getLogger("realplan")

# What a tokenizer decodes a part of a character to.
_PARTIAL = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4


def stop_tokens(job: Job, folder: Path, tokenizer: Any) -> frozenset[int]:
    """Check the job's stops, and return the tokens that end a response: the model's own, and the job's."""
    stops, key = {tokenizer.eos_token_id}, f"{job.origin.label}: sampling.stop"
    for path in (folder / "config.json", folder / "generation_config.json"):
        config = read_json_object(path, MAX_CONFIG_MIB) if path.exists() else {}
        for ends in (config.get("eos_token_id"), language_config(config).get("eos_token_id")):
            stops.update(ends if isinstance(ends, list) else [ends])
    for stop in job.sampling.stop:
        meaning = _token_or_string(stop, tokenizer)
        if isinstance(meaning, str):
            if not meaning or _PARTIAL in meaning:
                raise InputError(f"{key}: {meaning!r} is empty or has a broken character; remove it")
            continue
        if not 0 <= meaning < job.shapes["actor"].vocab:
            raise InputError(f"{key}: {stop!r} is not one token of the actor's vocabulary")
        stops.add(meaning)
        if isinstance(stop, str) and (longer := _longer_token(meaning, tokenizer)):
            logger.warning(
                "%s: %r is one token, and ends a response only as that token, not inside one such as %r. "
                "To stop wherever it appears, write {text: %s}; to say that the token is meant, write %d.",
                key,
                stop,
                longer,
                json.dumps(stop, ensure_ascii=False),
                meaning,
            )
    if padding := {stop for stop in job.sampling.stop if isinstance(stop, int)} - {*tokenizer.get_vocab().values()}:
        logger.warning("%s: the tokenizer has no token %d, so it is never drawn.", key, min(padding))
    return frozenset(stops - {None})


def stop_strings(job: Job, tokenizer: Any) -> "StopStrings | None":
    meanings = (_token_or_string(stop, tokenizer) for stop in job.sampling.stop)
    strings = [meaning for meaning in meanings if isinstance(meaning, str)]
    return StopStrings(strings, tokenizer) if strings else None


class StopStrings:
    """Finds strings at the end of a response. It reads only the tokens, so no plan changes where a response ends."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        # A token has at least one byte, and the first that is decoded may lose its space.
        self._window = max(len(string.encode()) for string in strings) + 1
        last = {string[-1] for string in strings}
        self._last_characters = last if all(map(str.isascii, last)) else last | {_PARTIAL}
        self._may_complete = cache(self._has_a_last_character)

    def end(self, tokens: list[int], prompt_tokens: int) -> bool:
        """Say whether the last token completes a string in the response, given that no earlier token did."""
        if not self._may_complete(tokens[-1]):
            return False
        for earlier in range(_CHARACTER_BYTES):
            text = decode_exactly(self._tokenizer, tokens[max(prompt_tokens, len(tokens) - self._window - earlier) :])
            if any(string in text for string in self._strings):
                return True
            # Starting inside a character spoils all the byte tokens that follow it, in SentencePiece.
            if not text.startswith(_PARTIAL):
                break
        return False

    def _has_a_last_character(self, token: int) -> bool:
        # Twice, to see the space that a token has only after another.
        return not self._last_characters.isdisjoint(decode_exactly(self._tokenizer, [token, token]))


def _token_or_string(stop: int | str | StopText, tokenizer: Any) -> int | str:
    """Return what a stop means. A plain string that is one token means that token."""
    if not isinstance(stop, str):
        return stop.text if isinstance(stop, StopText) else stop
    try:
        tokens: list[int] = tokenizer.encode(stop, add_special_tokens=False)
    except Exception:  # A tokenizer of whole words raises its own error for a part of one.
        return stop
    is_unknown = tokens == [tokenizer.unk_token_id] and stop != tokenizer.unk_token
    return tokens[0] if len(tokens) == 1 and not is_unknown else stop


def _longer_token(token: int, tokenizer: Any) -> str | None:
    """Return the text of another token that has this one in it, if there is one."""
    piece = tokenizer.convert_ids_to_tokens(token)
    piece = piece.removeprefix("▁") or piece  # SentencePiece begins every text with a space.
    longer = [index for other, index in tokenizer.get_vocab().items() if piece in other and index != token]
    return decode_exactly(tokenizer, [min(longer)]) if longer else None
