"""Reads the tokens of a model's turn, and writes the tokens that stand between it and the next.

A chat template renders whole conversations, and may rewrite earlier turns: Qwen3's drops their thinking. So it never
sees a real turn. It renders a stand-in, and what it writes after that is all that is encoded:

    <|im_start|>assistant\\nMARK<|im_end|>\\n<|im_start|>user\\nOBSERVATION<|im_end|>\\n<|im_start|>assistant\\n
                               ^ closer  ^ from here on, it follows the tokens that the model drew

The methods raise ValueError for a template that cannot be used.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from realplan.runtime.agents.call_formats import READERS, Attempts, as_call
from realplan.runtime.agents.requests import ToolCall, malformed
from realplan.runtime.data.columns import shared_start
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.data.messages import Message, Messages
from realplan.runtime.data.template import render
from realplan.runtime.data.tokenizer import decode_exactly, encode_continuation

_MARK, _SAID = "turn_of_the_model", "OBSERVATION"
_OPENING = {"role": "user", "content": "?"}
# A noncharacter, which parts the text of a special token so that it is encoded as text.
_SPLIT = "\ufdd0"


class TurnTokens(NamedTuple):
    """Holds the tokens that the model drew in one turn, and those that followed before its next."""

    drawn: list[int]
    observed: list[int]


class Vocabulary:
    """Holds a tokenizer with what all dialogues need to know of its special tokens."""

    def __init__(self, tokenizer: Any, stop_tokens: Collection[int]) -> None:
        special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.tokenizer = tokenizer
        # The tokens with which a model closes its turn, by their text.
        self.closers = {text: index for index, text in special.items() if index in stop_tokens}
        self.any_closer, self.any_special = _any_of(self.closers), _any_of(special.values())
        self._dialogues: dict[str, Dialogue] = {}

    def dialogue(self, dataset: Dataset, row: int) -> "Dialogue":
        """Return the dialogue of a row, which it shares with all that give the chat template the same arguments."""
        options = dataset.template_options(row)
        return self._dialogues.setdefault(repr(options), Dialogue(self, options))


class Dialogue:
    """Follows one kind of prompt. `options` are the chat template's arguments, or None for plain text."""

    def __init__(self, vocabulary: Vocabulary, options: Mapping[str, Any] | None) -> None:
        self._vocabulary, self._tokenizer, self.is_chat = vocabulary, vocabulary.tokenizer, options is not None
        self._options = {**(options or {}), "add_generation_prompt": True, "continue_final_message": False}

    def text_of(self, drawn: list[int]) -> str:
        return str(self._tokenizer.decode(drawn, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def calls_in(self, drawn: list[int]) -> Attempts:
        return self._reader(decode_exactly(self._tokenizer, drawn))

    def after_turn(self, drawn: list[int], observation: str) -> list[int]:
        """Return the tokens that give the model an environment's observation, as the user's message in a chat."""
        if not self.is_chat:
            return self._encode(observation)
        return self._between(drawn, self._turn_exchange(observation))

    def after_calls(self, drawn: list[int], results: Sequence[tuple[str, str]]) -> list[int]:
        """Return the tokens that give the model the results of its calls, each with its tool's name."""
        return self._between(drawn, self._call_exchange(results))

    def observations_in(self, observed: list[int], tools: Sequence[str] = ()) -> list[str]:
        """Return the observation that `after_turn` wrote, or these tools' results, without the template's text."""
        exchange = self._call_exchange([(name, _SAID) for name in tools]) if tools else self._turn_exchange(_SAID)
        first, *separators, last = (part.strip() for part in self._parts(exchange)[2].split(_SAID))
        text = decode_exactly(self._tokenizer, observed)
        rest, said = (text.split(first, 1)[-1] if first else text).rstrip().removesuffix(last), []
        for separator in separators:
            result, _, rest = rest.partition(separator or "\n")
            said.append(result.strip())
        return [*said, rest.strip()]

    def check(self, tools: Sequence[str]) -> str | None:
        """Check that the model would be understood and answered, and return what a template puts after a turn."""
        if not self.is_chat:
            return None
        if hidden := [name for name in tools if not re.search(rf"\b{name}\b", self._cue)]:
            raise ValueError(f"the chat template does not show the tool '{hidden[0]}' to the model")
        exchange = self._call_exchange([(tools[0], _SAID)]) if tools else self._turn_exchange(_SAID)
        if _SAID not in (between := self._parts(exchange)[2]):
            raise ValueError(f"the chat template leaves out the messages of {'tools' if tools else 'the user'}")
        if tools:
            self.calls_in([])
        return between

    @cached_property
    def _cue(self) -> str:
        return render(self._tokenizer, [_OPENING], self._options)

    @cached_property
    def _reader(self) -> Callable[[str], Attempts]:
        """Return the reader that gets a call back from how the template writes it. The tokenizer's own comes first."""
        before, closer, _ = self._parts(self._call_exchange([("probe", _SAID)]))
        # A turn begins where the conversation parts from the one without it, or with the tag in which it does.
        start = re.sub(r"(<[^<>\s]*|\[\w*)\Z", "", shared_start([self._cue, before]))
        turn = before.removeprefix(start) + closer
        readers: list[Callable[[str], Attempts]] = [partial(self._read_with, read) for read in READERS]
        if getattr(self._tokenizer, "response_template", None):
            readers.insert(0, self._declared_calls)
        for reader in readers:
            if reader(turn) == [ToolCall("probe", {"last": _MARK})]:
                return reader
        raise ValueError(
            f"the model writes a tool call as {turn[-200:]!r}, which cannot be parsed unless its tokenizer has a "
            "response_template"
        )

    def _declared_calls(self, turn: str) -> Attempts:
        try:
            message = self._tokenizer.parse_response(turn, prefix=self._cue)
        except Exception as error:  # Each of transformers' parsers raises its own.
            return [malformed(f"the call cannot be parsed: {str(error).partition(chr(10))[0]:.200}")]
        calls = message.get("tool_calls") or []
        return [as_call(call.get("function", call) if isinstance(call, dict) else call) for call in calls]

    def _read_with(self, read: Callable[[str], Attempts], turn: str) -> Attempts:
        """Read what follows the model's thinking, in which it may try calls out."""
        said = self._vocabulary.any_closer.split(turn)[0]
        return read(said.split("</think>", 1)[-1])

    def _turn_exchange(self, observation: str) -> Messages:
        return [{"role": "assistant", "content": _MARK}, self._message("user", observation)]

    def _call_exchange(self, results: Sequence[tuple[str, str]]) -> Messages:
        calls = [ToolCall(name, {}) for name, _ in results[:-1]] + [ToolCall(results[-1][0], {"last": _MARK})]
        messages = [
            self._message("tool", result) | {"name": name, "tool_call_id": _call_id(index)}
            for index, (name, result) in enumerate(results)
        ]
        return [calling_message(calls), *messages]

    def _message(self, role: str, content: str) -> Message:
        """Return a message whose content cannot pass for the template's own tokens, as a fetched page's might."""
        parted = self._vocabulary.any_special.sub(lambda found: found[0][0] + _SPLIT + found[0][1:], content)
        return {"role": role, "content": parted}

    def _between(self, drawn: list[int], exchange: Messages) -> list[int]:
        _, closer, rest = self._parts(exchange)
        closers = self._vocabulary.closers
        # The closer is encoded too, since it may change the token after it.
        first, *others = rest.split(_SPLIT)
        tokens = self._encode(first, after=closer) + [t for part in others for t in self._encode(part)]
        # A turn that ended at a stop string is still open.
        return tokens if drawn and drawn[-1] in closers.values() else [closers[closer], *tokens]

    def _parts(self, exchange: Messages) -> tuple[str, str, str]:
        """Render an exchange, and split it at the token that closes the model's turn."""
        whole = render(self._tokenizer, [_OPENING, *exchange], self._options)
        if (mark := whole.find(_MARK)) < 0:
            part = "tool calls" if "tool_calls" in exchange[0] else "turns"
            raise ValueError(f"the chat template leaves out the assistant's {part}")
        closer = self._vocabulary.any_closer.search(whole, mark)
        if not closer or _SAID in whole[mark : closer.start()]:
            raise ValueError(
                f"the chat template follows the assistant's turn with {whole[mark + len(_MARK) :][:60]!r}, where no "
                "special token ends a response. Add the one that closes a turn to sampling.stop"
            )
        return whole[: closer.start()], closer[0], whole[closer.end() :]

    def _encode(self, text: str, after: str = "\n") -> list[int]:
        """Encode text that goes on from other text, so without the space that SentencePiece puts at a beginning."""
        text = text.encode(errors="replace").decode()  # No tokenizer takes half of a surrogate pair.
        try:
            return encode_continuation(self._tokenizer, after, text)
        except Exception as error:  # The tokenizer's backend raises plain exceptions.
            raise ValueError(f"{text!r:.60} cannot be tokenized ({error})") from None


def calling_message(calls: Sequence[ToolCall], content: str = "") -> Message:
    """Return the assistant's message with these calls, in OpenAI's form."""
    listed = [
        {"type": "function", "id": _call_id(index), "function": call._asdict()} for index, call in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}


def _call_id(index: int) -> str:
    return f"call{index:05}"  # Mistral's template takes exactly nine letters and digits.


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
