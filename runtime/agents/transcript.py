"""Splits a response into its turns, and writes those as the messages that TRL's reward functions expect."""

from collections.abc import Sequence

from realplan.runtime.agents.dialogue import Dialogue, TurnTokens, calling_message
from realplan.runtime.agents.requests import ToolCall, tool_named_by
from realplan.runtime.data.messages import Messages
from realplan.runtime.samples.sample import Turn


def split_turns(response: list[int], turns: Sequence[Turn]) -> list[TurnTokens]:
    """Return the tokens of each of these turns, with which a response begins."""
    split, stop = [], 0
    for turn in turns:
        start, middle, stop = stop, stop + turn.drawn, stop + turn.drawn + turn.observed
        split.append(TurnTokens(response[start:middle], response[middle:stop]))
    return split


def transcript_of(dialogue: Dialogue, turns: Sequence[TurnTokens], tools: Sequence[str]) -> Messages:
    """Return the assistant's messages, each followed by the user's observation or by its tools' results."""
    messages: Messages = []
    for drawn, observed in turns:
        text, attempts = dialogue.text_of(drawn), dialogue.calls_in(drawn) if tools else []
        calls = [attempt for attempt in attempts if isinstance(attempt, ToolCall)]
        messages.append(calling_message(calls, text) if calls else {"role": "assistant", "content": text})
        if not observed:
            continue
        names = [tool_named_by(attempt, tools) for attempt in attempts]
        said = dialogue.observations_in(observed, names)
        if tools:
            messages += [{"role": "tool", "name": name, "content": it} for name, it in zip(names, said, strict=True)]
        else:
            messages.append({"role": "user", "content": said[0]})
    return messages
