"""Keeps each trajectory's environment on its replica's leader, and tells the replica's other ranks what it answers.

An environment lives from round to round. A trajectory that comes from elsewhere gets a new one, into which its turns
are replayed while it decodes its next.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from realplan.planner.program.instructions import Run
from realplan.runtime.agents import environments
from realplan.runtime.agents.transcript import split_turns
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.turns import Answer, Answerer
from realplan.runtime.model.groups import Groups
from realplan.runtime.protocol import Phase
from realplan.runtime.samples.sample import Turn
from realplan.runtime.worker.context import WorkerContext


class _Key(NamedTuple):
    call: str
    validates: bool
    sample: int


@dataclass
class _Episode:
    # The label of the run that last had it.
    label: str
    # Says whether the earlier turns were replayed with the same observations.
    opening: Future[bool]
    # A hash of the tokens up to the last observation that it gave.
    history: int


class Episodes:
    """Holds a worker's environments. Every worker makes one, since that creates process groups."""

    def __init__(self, context: WorkerContext, groups: Groups, variables: Mapping[str, str]) -> None:
        self._context, self.texts, setup = context, context.texts, context.setup
        self.environments = environments.Environments(setup.job, self.texts.tokenizer, setup.stop_tokens, variables)
        self.open: dict[_Key, _Episode] = {}
        layouts = [run.layout for run in setup.program.runs if run.call.verb == "generate"]
        self._replicas = {layout: groups.replica_on_host(layout) for layout in layouts}
        if any(map(context.leads, layouts)):
            self.environments.start()

    def close(self) -> None:
        self.environments.close()

    def answerer(self, run: Run, phase: Phase, rollouts: Sequence[Rollout]) -> Answerer:
        """Return this rank's view of the environments of a run's rollouts."""
        own = _Hosted(self, run, phase, rollouts) if self._context.leads(run.layout) else None
        return _Broadcast(own, self._context.leader(run.layout), self._replicas[run.layout])


class _Broadcast:
    """Passes the leader's answers on to its replica, through host memory, so that all ranks take them in one step."""

    def __init__(self, own: Answerer | None, leader: int, replica: dist.ProcessGroup | None) -> None:
        self._own, self._leader, self._replica = own, leader, replica

    def ask(self, rollout: Rollout) -> None:
        if self._own:
            self._own.ask(rollout)

    def answers(self, wait_s: float) -> list[Answer]:
        answers: list[Any] = self._own.answers(wait_s) if self._own else []
        if self._replica is None:
            return answers
        count = torch.tensor(len(answers))
        dist.broadcast(count, self._leader, self._replica)
        if count:
            answers = answers or [None] * int(count)
            dist.broadcast_object_list(answers, self._leader, self._replica, count.device)
        return answers

    def end(self, rollout: Rollout) -> None:
        if self._own:
            self._own.end(rollout)


class _Hosted:
    """Answers for one generate call on a replica's leader."""

    def __init__(self, episodes: Episodes, run: Run, phase: Phase, rollouts: Sequence[Rollout]) -> None:
        self._environments, self._open, self._run, self._phase = episodes.environments, episodes.open, run, phase
        self._dataset = episodes.texts.dataset(phase)
        # The parked rollouts that can go on: each with when it asked, and its reply unless it has yet to be sent.
        self._arrived: SimpleQueue[tuple[Rollout, float, Future[environments.Reply] | None]] = SimpleQueue()
        self._drop_all_but({*map(self._key, rollouts)})
        for rollout in rollouts:
            episode = self._open.get(self._key(rollout))
            if episode and episode.history == _history(rollout.tokens[: rollout.turn_start]):
                episode.label = run.label
            else:
                self._start(rollout, rollout.turns)

    def ask(self, rollout: Rollout) -> None:
        asked_s = time.perf_counter()
        self._open[self._key(rollout)].opening.add_done_callback(lambda _: self._arrived.put((rollout, asked_s, None)))

    def answers(self, wait_s: float) -> list[Answer]:
        answers: list[Answer] = []
        with suppress(Empty):
            while True:
                rollout, asked_s, reply = self._arrived.get(timeout=0 if answers else wait_s)
                if reply:
                    answers.append(self._answer(rollout, reply.result(), asked_s))
                elif self._open[self._key(rollout)].opening.result():
                    self._send(rollout, asked_s)
                else:
                    self._start(rollout, turns=())
                    answers.append(Answer(rollout.sample.id, None))
        return answers

    def end(self, rollout: Rollout) -> None:
        self._drop(self._key(rollout))

    def _key(self, rollout: Rollout) -> _Key:
        return _Key(self._run.call.name, self._phase.validates, rollout.sample.id)

    def _drop(self, key: _Key) -> None:
        del self._open[key]
        self._environments.drop(key)

    def _drop_all_but(self, wanted: set[_Key]) -> None:
        """Drop what this run left last time and does not go on with, since it has moved or was given up."""
        for key, episode in list(self._open.items()):
            if key not in wanted and episode.label == self._run.label and key.validates == self._phase.validates:
                self._drop(key)

    def _start(self, rollout: Rollout, turns: Sequence[Turn]) -> None:
        """Give a rollout a new environment, which has had these turns of it."""
        sample, key, earlier = rollout.sample, self._key(rollout), split_turns(rollout.response, turns)
        stop = sample.prompt_tokens + sum(turn.drawn + turn.observed for turn in turns)
        label = f"sample {sample.slot} of {self._phase}"
        opening = self._environments.open(key, label, self._dataset, sample.row, earlier)
        self._open[key] = _Episode(self._run.label, opening, _history(rollout.tokens[:stop]))

    def _send(self, rollout: Rollout, asked_s: float) -> None:
        reply = self._environments.step(self._key(rollout), rollout.tokens[rollout.turn_start :])
        reply.add_done_callback(lambda _: self._arrived.put((rollout, asked_s, reply)))

    def _answer(self, rollout: Rollout, reply: environments.Reply, asked_s: float) -> Answer:
        self._open[self._key(rollout)].history = _history(rollout.tokens + reply.tokens)
        drawn, wait_s = len(rollout.tokens) - rollout.turn_start, time.perf_counter() - asked_s
        turn = Turn(drawn, 0, reply.reward, reply.tool_calls, reply.failures, reply.seconds, wait_s)
        return Answer(rollout.sample.id, turn, reply.tokens, reply.done)


def _history(tokens: list[int]) -> int:
    return hash(tuple(tokens))
