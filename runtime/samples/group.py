"""Describes a prompt's group of responses while it waits in the buffer, over one round of generation or several."""

import math
from typing import NamedTuple

import numpy as np

from realplan.runtime.samples.batch import Generated, Scored
from realplan.runtime.samples.sample import Sample


class Drawn(NamedTuple):
    """Holds a response so far, as the bytes of its int32 tokens and float32 log-probabilities."""

    tokens: bytes = b""
    logprobs: bytes = b""
    # From the job's reward function, once the response has ended.
    reward: float | None = None

    @property
    def length(self) -> int:
        return len(self.tokens) // 4


class Response(NamedTuple):
    sample: Sample
    drawn: Drawn = Drawn()
    # Both are None until it has ended.
    text: Generated | None = None
    scored: Scored | None = None


class Group(NamedTuple):
    # Its place in the shuffled data, over all epochs.
    number: int
    # The step for which it was started.
    step: int
    responses: tuple[Response, ...]

    @property
    def is_finished(self) -> bool:
        return all(response.text for response in self.responses)

    @property
    def has_equal_rewards(self) -> bool:
        """Say whether a loss would see no difference between the rewards of this finished group.

        A reward model's are equal where the responses are. Its own numbers would let a plan's rounding decide.
        """
        rewards = [reward for response in self.responses if (reward := response.drawn.reward) is not None]
        if not rewards:
            return len({response.drawn.tokens for response in self.responses}) == 1
        return len({reward for reward in np.array(rewards, np.float32).tolist() if not math.isnan(reward)}) < 2
