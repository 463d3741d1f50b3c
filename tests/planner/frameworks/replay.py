"""Replays a framework's rollout with drawn lengths, as its source says. Only the time of a token is the planner's."""

import math
from collections import deque

import numpy as np

from realplan.planner.cost.calls.engine_step import one_token_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel

TICK_TOKENS = 32


class Engine:
    """Decodes the groups that it is given, at the price of an engine step for so many sequences. Prefill is free."""

    def __init__(self, plan, most_groups=math.inf):
        job, layout = plan.job, plan.calls["actor_generate"].layout
        self.random, self.samples, self.most_groups = (
            np.random.default_rng(0),
            job.batch.samples_per_prompt,
            most_groups,
        )
        self.lengths = [job.lengths.response.quantile(at) for at in np.linspace(0, 1, 4001)[1::2]]
        self.kept_share = job.algorithm.dynamic_sampling.kept_share if job.algorithm.dynamic_sampling else 1
        batches = np.maximum(1, np.arange(8 * job.batch.samples) / layout.dp)[None]
        self.token_s = one_token_s(LayoutBatch.of(CostModel(job), "actor", layout), batches, job.lengths.mean).ravel()
        self.left, self.waiting = np.zeros((0, self.samples)), deque()
        self.now_s, self.kept, self.dropped = 0.0, 0, 0

    @property
    def unfinished(self):
        return len(self.left) + len(self.waiting)

    def start(self, groups):
        self.waiting.extend(self.random.choice(self.lengths, (groups, self.samples)))

    def tick(self, admits=True):
        while admits and self.waiting and len(self.left) < self.most_groups:
            self.left = np.vstack([self.left, self.waiting.popleft()])
        self.now_s += TICK_TOKENS * self.token_s[(self.left > 0).sum()]
        self.left -= TICK_TOKENS
        ended = self.left.max(axis=1) <= 0
        kept = self.random.binomial(ended.sum(), self.kept_share)
        self.left, self.kept, self.dropped = self.left[~ended], self.kept + kept, self.dropped + ended.sum() - kept


def mean_step_s(engine, step, steps=96):
    for _ in range(4):
        step()
    began_s = engine.now_s
    for _ in range(steps):
        step()
    return (engine.now_s - began_s) / steps


def streamed(engine, prompts, spare, parts, training_s, is_partial=True):
    """Return the step of verl's fully asynchronous trainer, which with one part is AReaL's too."""

    def step():
        engine.start(int(prompts * (1 + spare)) - engine.unfinished - engine.kept)
        for _ in range(parts):
            while engine.kept < prompts // parts:
                engine.tick()
                engine.start(engine.dropped)
                engine.dropped = 0
            engine.kept -= prompts // parts
            end_s = engine.now_s + training_s / parts
            while engine.now_s < end_s:
                engine.tick()
        while not is_partial and len(engine.left):
            engine.tick(admits=False)

    return mean_step_s(engine, step)


def over_sampled(engine, prompts, started, is_partial):
    """Return the generation of slime's `generate_rollout_async`."""
    buffer = deque()

    def step():
        engine.kept = 0
        while engine.kept < prompts:
            while engine.kept + engine.unfinished < prompts:
                resumed = [buffer.popleft() for _ in range(min(started, len(buffer)))]
                engine.waiting.extend(resumed)
                engine.start(started - len(resumed))
            engine.tick()
        buffer.extend(engine.left if is_partial else ())
        engine.left = engine.left[:0]

    return mean_step_s(engine, step)


def refilled(engine, prompts, for_each):
    """Return the generation of OpenRLHF, which starts one group for each that it drops, or of verl's V1, with two."""

    def step():
        engine.kept = engine.dropped = owed = 0
        engine.start(prompts)
        while engine.unfinished:
            engine.tick()
            owed = 0 if engine.kept >= prompts else owed + for_each * engine.dropped
            engine.start(started := min(owed, prompts - engine.unfinished))
            owed, engine.dropped = owed - started, 0

    return mean_step_s(engine, step)


def in_rounds(engine, prompts, started):
    """Return the generation of verl's DAPO recipe."""

    def step():
        engine.kept = 0
        while engine.kept < prompts:
            engine.start(started)
            while engine.unfinished:
                engine.tick()

    return mean_step_s(engine, step)
