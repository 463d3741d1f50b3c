"""The prompt file: its rows, their tokens, and the seeded order in which steps take them."""

import logging
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from realplan.planner.spec.errors import InputError
from realplan.planner.spec.files import parse_json_object, read_json_object, read_lines
from realplan.planner.spec.hf_config import MAX_CONFIG_MIB
from realplan.planner.spec.job import Data, Job

logger = logging.getLogger("realplan")

MAX_FILE_MIB = 2048
_USUAL_KEYS = ("prompt", "question", "problem", "messages", "input")


def load_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise InputError(f"{folder}: holds no tokenizer; save the model's tokenizer beside its weights")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each tokenizer backend raises its own.
        raise InputError(f"{folder}: its tokenizer cannot be loaded ({str(error).splitlines()[0]})") from None


class Prompts:
    """A JSONL file whose prompts are text, used as it is, or messages, which go through the chat template."""

    def __init__(self, data: Data, max_tokens: int, tokenizer: Any) -> None:
        self.tokenizer, self._data, self._max_tokens = tokenizer, data, max_tokens
        if data.path.suffix.lower() in (".parquet", ".csv", ".tsv"):
            raise InputError(f"{data.path}: only JSONL is supported yet; write one JSON object on each line")
        self._lines = read_lines(data.path, MAX_FILE_MIB)
        if not self._lines:
            raise InputError(f"{data.path}: holds no prompts")
        columns = {name.lower(): name for name in self.row(0)}
        self.key = data.prompt_key or next((columns[key] for key in _USUAL_KEYS if key in columns), _USUAL_KEYS[0])

    def __len__(self) -> int:
        return len(self._lines)

    def row(self, index: int) -> dict[str, Any]:
        number, line = self._lines[index]
        return parse_json_object(line, self._data.path, number)

    def line(self, index: int) -> int:
        return self._lines[index][0]

    def tokens(self, index: int) -> list[int]:
        """An overlong prompt keeps its end, where the question and the template's cue to answer are."""
        return self._encode(index)[-self._max_tokens :]

    def usable_lengths(self, vocab: int) -> dict[int, int]:
        """Check every row. Returns the token count of each that training uses."""
        lengths, overlong = {}, 0
        for index in range(len(self)):
            tokens = self._encode(index)
            if max(tokens) >= vocab:
                raise self._error(index, f"token {max(tokens)} is beyond the model's vocabulary; check its tokenizer")
            if len(tokens) > self._max_tokens and self._data.overlong == "error":
                raise self._error(
                    index, f"the prompt has {len(tokens)} tokens, and lengths.prompt is {self._max_tokens}"
                )
            overlong += len(tokens) > self._max_tokens
            if len(tokens) <= self._max_tokens or self._data.overlong == "cut":
                lengths[index] = min(len(tokens), self._max_tokens)
        if not lengths:
            raise InputError(
                f"{self._data.path}: every prompt is longer than lengths.prompt, {self._max_tokens} tokens"
            )
        if overlong:
            fate = "cut" if self._data.overlong == "cut" else "dropped"
            logger.warning(
                "%s: %s %d of %d prompts, for being longer than %d tokens.",
                self._data.path,
                fate,
                overlong,
                len(self),
                self._max_tokens,
            )
        return lengths

    def _encode(self, index: int) -> list[int]:
        row = self.row(index)
        if self.key not in row:
            raise self._error(index, f"has no '{self.key}', only {', '.join(row)}; name the column in data.prompt_key")
        prompt = row[self.key]
        if isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt) if prompt.strip() else []
        elif isinstance(prompt, list) and all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in prompt):
            tokens = self.tokenizer.encode(self._render(index, prompt), add_special_tokens=False) if prompt else []
        else:
            raise self._error(index, f"'{self.key}' must be text, or a list of messages with a role and content")
        if not tokens:
            raise self._error(index, "the prompt is empty")
        return list(tokens)

    def _render(self, index: int, messages: list[Any]) -> str:
        options = {"add_generation_prompt": True, **self._data.chat_template_kwargs, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template can raise anything.
            raise self._error(index, f"the actor's chat template cannot render these messages ({error})") from None

    def _error(self, index: int, problem: str) -> InputError:
        return InputError(f"{self._data.path}, line {self.line(index)}: {problem}")


def positions_of_step(step: int, prompts: int, available: int, seed: int) -> list[int]:
    """Steps count from 1, and read on through one shuffle after another, so no prompt is skipped."""
    draws = (divmod(draw, available) for draw in range((step - 1) * prompts, step * prompts))
    return [int(_shuffle(seed, epoch, available)[place]) for epoch, place in draws]


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, available: int) -> Any:
    return np.random.default_rng([seed, epoch]).permutation(available)


def stop_tokens(job: Job, folder: Path, tokenizer: Any) -> frozenset[int]:
    """The tokens that end a response: the model's own, and the job's."""
    stops = {tokenizer.eos_token_id}
    for path in (folder / "config.json", folder / "generation_config.json"):
        ends = read_json_object(path, MAX_CONFIG_MIB).get("eos_token_id") if path.exists() else None
        stops.update(ends if isinstance(ends, list) else [ends])
    for stop in job.sampling.stop:
        tokens = [stop] if isinstance(stop, int) else tokenizer.encode(stop, add_special_tokens=False)
        if len(tokens) != 1 or not 0 <= tokens[0] < job.shapes["actor"].vocab:
            raise InputError(f"{job.origin.label}: sampling.stop: {stop!r} is not one token of the actor's vocabulary")
        stops.add(tokens[0])
    return frozenset(stops - {None})
