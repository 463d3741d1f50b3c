"""Defines what a worker asks of the process that holds its environments and tools, and what comes back."""

from collections.abc import Collection
from typing import Any, NamedTuple

from realplan.runtime.user.failure import Failure

MALFORMED = "malformed"


class Reset(NamedTuple):
    """Makes an environment, which later requests name by this number."""

    number: int
    row: dict[str, Any]


class Step(NamedTuple):
    number: int
    text: str


class Close(NamedTuple):
    number: int


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


Request = Reset | Step | Close | ToolCall


class Stepped(NamedTuple):
    """Holds what an environment's `step` returned."""

    observation: str
    reward: float
    done: bool


class CallResult(NamedTuple):
    # A tool's result is text, and `Reset` and `Close` have none.
    outcome: Stepped | str | Failure | None
    seconds: float = 0.0


def malformed(problem: str) -> Failure:
    """Return the failure of a call that the model wrote wrongly, and that reached no tool."""
    return Failure(MALFORMED, problem)


def tool_named_by(attempt: ToolCall | Failure, tools: Collection[str]) -> str:
    """Return the name under which a call is answered. One that the model made up never reaches a template."""
    return attempt.name if isinstance(attempt, ToolCall) and attempt.name in tools else "unknown"
