"""Describes a sample, which is one prompt with one response, without any of its tensors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from realplan.planner.spec.dataflow import Call, Key


class NoiseKey(NamedTuple):
    """Holds what a sample's sampling noise is keyed on, beside the seed, the call and the token's position."""

    # The step that took the sample from the data. Held-out batches count down from -1, so that every validation has
    # the same noise, which no step of training has.
    step: int
    # The sample's place among those that were taken with it.
    slot: int


class VersionSpan(NamedTuple):
    """Marks the response tokens from `start` up to the next span, which one version of the weights drew."""

    start: int
    # How many steps had trained those weights.
    version: int


class Turn(NamedTuple):
    """Describes what the model said at one go, and what its environment made of that."""

    # The tokens that were drawn, and those of the observation that follows them. The last turn has none of those.
    drawn: int
    observed: int = 0
    reward: float = 0.0
    tool_calls: int = 0
    # For each call that failed, how it did.
    failures: tuple[str, ...] = ()
    # The time in the user's code. It is None for a turn that was cut off, which nothing answers.
    time_s: float | None = None
    # The time for which the sequence was parked.
    wait_s: float = 0.0

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Turn":
        turn = cls(*fields)
        return turn._replace(failures=tuple(turn.failures))


class Sample(NamedTuple):
    """Holds all that the controller and the workers need to know to place a sample, draw its tokens and train on it."""

    # The key of its tensors and of all that is reported of it. It counts the samples that were taken from the data.
    id: int
    # Its row of the data file.
    row: int
    prompt_tokens: int
    response_tokens: int = 0
    # Counts the prompts that were taken. The samples of a group are responses to one of them, and `member` says which.
    group: int = 0
    member: int = 0
    noise_key: NoiseKey = NoiseKey(0, 0)
    # The loss mask, as disjoint spans of the response that no loss sees. It must leave at least one token.
    untrained: tuple[range, ...] = ()
    # Empty where the data brings the response, or none has been drawn yet.
    versions: tuple[VersionSpan, ...] = ()
    # Generation cut the response off at the longest length, or before an observation that would have reached it.
    truncated: bool = False
    # With an environment, the turns that are over.
    turns: tuple[Turn, ...] = ()

    @property
    def slot(self) -> int:
        """Return the number by which files and messages name the sample, beside its step."""
        return self.noise_key.slot

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def trained_tokens(self) -> int:
        return self.response_tokens - sum(map(len, self.untrained))

    @property
    def oldest_version(self) -> int:
        """Return the version of the weights that drew the first token of a generated response."""
        return self.versions[0].version

    @property
    def reward_of_turns(self) -> float:
        return sum(turn.reward for turn in self.turns)

    def with_turns(self, turns: Iterable[Turn]) -> "Sample":
        """Return the sample with these turns, and with their observations as its loss mask."""
        turns, observations, stop = tuple(turns), [], 0
        for turn in turns:
            stop += turn.drawn + turn.observed
            observations.append(range(stop - turn.observed, stop))
        return self._replace(turns=turns, untrained=tuple(filter(None, observations)))

    def values_of(self, key: Key) -> int:
        """Return how many numbers the sample has under a key."""
        return {"sequence": self.tokens, "response": self.response_tokens, "sample": 1}[key.extent]


def first_id_of_step(step: int, call: Call) -> int:
    """Return the id of a call's first sample in a step. A checkpoint's files count from it."""
    return (step - 1) * call.sequences


# Alone in a micro-batch, it lets a replica with too few samples take part in a pass. Nothing reads its result.
FILLER = Sample(id=-1, row=-1, prompt_tokens=1, response_tokens=1)
