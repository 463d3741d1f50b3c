"""States what a worker asks of a generation engine, and drives one through a generate call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, Protocol

from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.samples.draft_counts import DraftCounts
from realplan.runtime.samples.sample import Sample, Turn

Ending = Literal["done", "cut off"]


@dataclass
class Rollout:
    """Holds a sample's tokens so far, with the log-probability of each that was drawn.

    An engine extends both in place.
    """

    sample: Sample
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)
    # The engine is done with it once its response has this many tokens, even if that has not ended.
    limit: int | None = None
    # With an environment: the turns that are over, and whether the last of them ended the trajectory.
    turns: list[Turn] = field(default_factory=list)
    ending: Ending | None = None

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.sample.prompt_tokens]

    @property
    def response(self) -> list[int]:
        return self.tokens[self.sample.prompt_tokens :]

    @property
    def turn_start(self) -> int:
        """Return where the turn under way begins in `tokens`. No stop string reaches back before that."""
        return self.sample.prompt_tokens + sum(turn.drawn + turn.observed for turn in self.turns)


class Generator(Protocol):
    """Does one rank's part in a replica that generates.

    All ranks of the replica make the same calls in the same order.
    """

    @property
    def unfinished(self) -> int:
        """Return how many of the rollouts that were added have not stopped."""

    def wake(self, sequences: int, greedy: bool = False) -> None:
        """Take the device memory for up to this many rollouts. With `greedy`, they get the likeliest tokens."""

    def add(self, rollouts: Sequence[Rollout]) -> None:
        """Queue rollouts, each from its prompt or from where it was paused."""

    def step(self) -> bool:
        """Do one engine step, or return False if neither this replica nor one that needs it has anything left."""

    def pause(self) -> list[Rollout]:
        """Take out the rollouts that have not ended, and return them."""

    def sleep(self) -> None:
        """Give back the memory that `wake` took."""


class GenerationEngine(Generator, Protocol):
    """Generates one turn at a time.

    In a job with an environment, a rollout that stops is parked until it is resumed or released.
    """

    @property
    def draft_counts(self) -> DraftCounts:
        """Return what has become of drafts since the engine last woke."""

    def take_weights(self, model: ModelShard) -> None:
        """Generate with these weights from now on. The engine must be asleep, so that no cache outlives its weights."""

    def take_stopped(self) -> list[Rollout]:
        """Return the rollouts that were parked since this was last asked."""

    def resume(self, rollout: Rollout) -> None:
        """Start a parked rollout's next turn. It has gained an observation, or was cut back to its prompt."""

    def release(self, rollout: Rollout) -> None:
        """Forget a parked rollout, which has no further turn here."""


def generate(
    engine: Generator,
    rollouts: Sequence[Rollout],
    must_pause: Callable[[int, int], bool] | None = None,
    greedy: bool = False,
) -> list[Rollout]:
    """Extend rollouts until all have ended, or until `must_pause(steps, unfinished)`. Return the unfinished ones."""
    engine.wake(len(rollouts), greedy)
    try:
        engine.add(rollouts)
        for steps in count():
            if must_pause and must_pause(steps, engine.unfinished):
                break
            # Replicas pause together, so one that has finished goes on asking.
            if not engine.step() and not must_pause:
                break
        return engine.pause()
    finally:
        engine.sleep()
