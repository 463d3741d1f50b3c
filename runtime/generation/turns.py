"""Takes rollouts through their turns, on top of any generation engine.

A rollout whose turn has ended is parked while its environment answers, and the others go on. The observation's tokens
are then appended to those that were drawn, so no turn is ever encoded again. Noise is keyed on a token's position, so
it does not matter when an answer comes.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from realplan.planner.program.instructions import Run
from realplan.runtime.generation.engine import GenerationEngine, Rollout
from realplan.runtime.model.weights import Shard
from realplan.runtime.samples.sample import Turn

# How long an idle replica waits for an answer at a time: if other replicas need it in a collective, and if none does.
_BRIEF_WAIT_S, _LONG_WAIT_S = 0.001, 1.0


class Answer(NamedTuple):
    """Holds what an environment made of a sample's turn."""

    sample: int
    # It is None if the earlier turns went differently in a new environment, so that the sample must start again.
    turn: Turn | None
    observation: Sequence[int] = ()
    done: bool = False


class Answerer(Protocol):
    """Stands for the environments of one generate call. All ranks of a replica get the same answers at once."""

    def ask(self, rollout: Rollout) -> None:
        """Hand over the turn that a rollout has just ended."""

    def answers(self, wait_s: float) -> list[Answer]:
        """Return the answers that have come, after waiting up to so long for the first."""

    def end(self, rollout: Rollout) -> None:
        """Let go of the environment of a rollout that has ended."""


class TurnTaker:
    """Implements `Generator` for one call, whose responses take turns up to `longest` tokens with their observations.

    `has_stopped` says whether a turn's tokens end in a stop token or string.
    """

    def __init__(
        self,
        run: Run,
        model: Shard,
        engine: GenerationEngine,
        answerer: Answerer,
        has_stopped: Callable[[list[int]], bool],
        longest: int,
    ) -> None:
        self._model, self._engine, self._answerer = model, engine, answerer
        self._has_stopped, self._longest = has_stopped, longest
        self._idle_wait_s = _BRIEF_WAIT_S if run.pauses or run.layout.ep > 1 else _LONG_WAIT_S
        self._parked: dict[int, Rollout] = {}
        # The ids of the samples that started again, and the time in which all that were left were parked.
        self.restarted: set[int] = set()
        self.idle_s = 0.0

    @property
    def unfinished(self) -> int:
        return self._engine.unfinished + len(self._parked)

    def wake(self, sequences: int, greedy: bool = False) -> None:
        self._engine.wake(sequences, greedy)

    def add(self, rollouts: Sequence[Rollout]) -> None:
        self._engine.add(rollouts)

    def step(self) -> bool:
        model, began_s = self._model, time.perf_counter()
        is_busy = self._engine.step()
        for rollout in self._engine.take_stopped():
            self._end_turn(rollout)
        if is_busy:
            self._take_answers(wait_s=0)
            return True
        if self._parked:
            self._take_answers(self._idle_wait_s)
            self.idle_s += time.perf_counter() - began_s
        # Replicas that share experts go on together until none has a turn to come.
        return any(model.device.largest([self.unfinished], model.groups.ep))

    def pause(self) -> list[Rollout]:
        """Wait for the answers that are under way, so that each turn goes on with its observation."""
        while self._parked:
            self._take_answers(_LONG_WAIT_S)
        return self._engine.pause()

    def sleep(self) -> None:
        self._engine.sleep()

    def _end_turn(self, rollout: Rollout) -> None:
        drawn = rollout.tokens[rollout.turn_start :]
        if self._has_stopped(drawn):
            self._parked[rollout.sample.id] = rollout
            self._answerer.ask(rollout)
        elif len(rollout.response) < self._longest:
            self._engine.release(rollout)  # A later round goes on with this turn.
        else:
            self._end(rollout, Turn(len(drawn)), is_done=False)

    def _take_answers(self, wait_s: float) -> None:
        for answer in self._answerer.answers(wait_s) if self._parked else ():
            rollout = self._parked.pop(answer.sample)
            if answer.turn is None:
                self._restart(rollout)
            elif answer.done or len(rollout.response) + len(answer.observation) >= self._longest:
                self._end(rollout, answer.turn, answer.done)
            else:
                self._observe(rollout, answer.turn, answer.observation)

    def _observe(self, rollout: Rollout, turn: Turn, observation: Sequence[int]) -> None:
        rollout.turns.append(turn._replace(observed=len(observation)))
        rollout.tokens += observation
        rollout.logprobs += [0.0] * len(observation)
        if rollout.limit is None or len(rollout.response) < rollout.limit:
            self._engine.resume(rollout)
        else:
            self._engine.release(rollout)

    def _restart(self, rollout: Rollout) -> None:
        """Go back to the prompt. The limit stays, so a sample that restarts in every round still gets to its end."""
        del rollout.tokens[rollout.sample.prompt_tokens :], rollout.logprobs[:], rollout.turns[:]
        self.restarted.add(rollout.sample.id)
        self._engine.resume(rollout)

    def _end(self, rollout: Rollout, last: Turn, is_done: bool) -> None:
        rollout.turns.append(last)
        rollout.ending = "done" if is_done else "cut off"
        self._engine.release(rollout)
        self._answerer.end(rollout)
