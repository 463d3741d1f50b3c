"""Writes an example out as the text that a model sees, and finds the assistant's turns in it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from realplan.runtime.data.columns import Example, shared_start
from realplan.runtime.data.messages import Messages, contents

# Stands for a turn's content, to show where a template puts it.
_MARK = "\ue000"
_OPEN_TAG = re.compile(r"(<\w+>)\s*\Z")


class RenderedResponse(NamedTuple):
    text: str
    # No template has closed it.
    needs_end_token: bool


class Rendered(NamedTuple):
    prompt: str
    responses: list[RenderedResponse]
    is_chat: bool = False
    # The characters of the prompt that are learned too.
    earlier_turns: tuple[range, ...] = ()


def render_example(tokenizer: Any, example: Example, options: Mapping[str, Any], all_turns: bool = False) -> Rendered:
    """Take text as it is, and put messages through the chat template. Raises ValueError."""
    prompt, options = example.prompt, {**options, **example.template_options}
    if isinstance(prompt, str):
        return Rendered(prompt, [_unclosed(tokenizer, str(response)) for response in example.responses])
    responses = [response for response in example.responses if isinstance(response, list)]
    continues = bool(options.get("continue_final_message"))
    if all_turns:
        prompt, responses = prompt + responses[0][:-1], [responses[0][-1:]]
    elif not responses and not continues and ends_with_answer(prompt):
        prompt = prompt[:-1]  # The data's own answer, which the actor must not see.
    cueing = {"add_generation_prompt": not continues, **options}
    text = render(tokenizer, prompt, cueing)
    ends = [_response(tokenizer, prompt, text, response, options) for response in responses]
    turns = [_turn(tokenizer, prompt, text, index, cueing) for index in earlier_turns(prompt)] if all_turns else []
    return Rendered(text, ends, True, tuple(turns))


def render(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    if not tokenizer.chat_template and "chat_template" not in options:
        raise ValueError("holds messages, and the model has no chat template; use plain text, or an instruct model")
    try:
        return str(tokenizer.apply_chat_template(messages, **{**options, "tokenize": False}))
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"the chat template cannot render these messages ({error})") from None


def ends_with_answer(prompt: Messages) -> bool:
    return len(prompt) > 1 and prompt[-1]["role"] == "assistant"


def earlier_turns(prompt: Messages) -> list[int]:
    """Return the places of the assistant's turns that can be learned. OpenAI's format excludes one by `weight: 0`."""
    return [at for at, turn in enumerate(prompt) if at and turn["role"] == "assistant" and turn.get("weight") != 0]


def _unclosed(tokenizer: Any, text: str) -> RenderedResponse:
    return RenderedResponse(text, bool(tokenizer.eos_token) and not text.rstrip().endswith(tokenizer.eos_token))


def _response(
    tokenizer: Any, prompt: Messages, cue: str, response: Messages, options: Mapping[str, Any]
) -> RenderedResponse:
    whole = render(tokenizer, prompt + response, {**options, "add_generation_prompt": False})
    if whole.startswith(cue):
        end = re.escape(tokenizer.eos_token or "")
        text = whole.removeprefix(cue)
        return RenderedResponse(re.sub(rf"{end}\s*(?={end}\s*\Z)", "", text) if end else text, False)
    # The template cues an answer differently from how it shows one, so the answer follows the cue as it stands.
    if any(message.get("tool_calls") or message.get("reasoning_content") for message in response):
        raise ValueError(
            "the chat template cues an answer differently from how it shows this one, whose tool_calls or "
            "reasoning_content would be lost; write them into its content, or change data.chat_template_kwargs"
        )
    text = "\n\n".join(contents(response))
    if (tag := _OPEN_TAG.search(cue)) and text.startswith(tag[1]):  # The cue has opened <think> already.
        text = text.removeprefix(tag[1]).lstrip("\n")
    return _unclosed(tokenizer, text)


def _has_words(text: str) -> bool:
    """Say whether text holds more than tags, such as those of an empty <think> block."""
    return bool(re.sub(r"<?[^<>\s]*>", "", text).strip())


def _turn(tokenizer: Any, prompt: Messages, text: str, index: int, cueing: Mapping[str, Any]) -> range:
    """Return the characters of `text` that one of the assistant's turns takes, with what closes it."""
    closing = {**cueing, "add_generation_prompt": False}
    cue, upto = render(tokenizer, prompt[:index], cueing), render(tokenizer, prompt[: index + 1], closing)
    if text.startswith(upto) and upto.startswith(cue):
        return range(len(cue), len(upto))
    # Later messages change how the template writes earlier ones, so only the whole conversation shows the place.
    marked = [*prompt[:index], {"role": "assistant", "content": _MARK}]
    before, *after = render(tokenizer, marked + prompt[index + 1 :], cueing).split(_MARK)
    if len(after) == 1:
        closer = render(tokenizer, marked, closing).rpartition(_MARK)[2]
        rest = after[0].removeprefix(shared_start([after[0], closer]))
        span = range(len(shared_start([before, text])), len(text) - len(rest))
        if span and text.endswith(rest) and not _has_words(before[span.start :]):
            return span
    raise ValueError(f"the chat template does not show where message {index + 1} is; use data.train_on: last_turn")
