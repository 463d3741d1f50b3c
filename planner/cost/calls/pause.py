"""Prices generation that pauses, and whose unfinished samples then move to fewer devices or to another TP."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token, tokens_for
from realplan.planner.cost.calls.generation import prefill_time_s, running_and_cached, token_time_s, whole_batch_s
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import generation_bytes
from realplan.planner.cost.calls.tail import split_of
from realplan.planner.cost.calls.turns import turns_of
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import STEPS_BETWEEN_COUNTS
from realplan.planner.spec.call_entry import Tail, tail_ep
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job


class Pause(NamedTuple):
    """Describes a pause with so many samples unfinished. `staying` has the replicas that take them over."""

    samples: int
    staying: LayoutBatch

    @classmethod
    def of(cls, layouts: LayoutBatch, tail: Tail) -> "Pause":
        tp = tail.tp or layouts.tp
        dp = len(tail.devices) // tp
        replicas, ep = np.full(layouts.dp.shape, dp), tail_ep(layouts.tp, layouts.ep, tp, dp)
        return cls(tail.samples, replace(layouts, tp=tp, ep=ep, dp=replicas, first_device=tail.devices.start))

    def sequences(self) -> Values:
        """Return how many sequences each staying replica takes over."""
        return np.ceil(self.samples / self.staying.dp)

    def running_and_cached(self, call: Call, draft_tokens: Values) -> tuple[Values, Values]:
        most_alive = self.samples / work_of(self.staying.costs, call).sequences
        return running_and_cached(self.staying, call, draft_tokens, most_alive)

    def token_size(self, layouts: LayoutBatch) -> float:
        """Return the KV cache that a token of the tail takes on a device, in tokens of the layouts that paused."""
        return kv_bytes_per_token(self.staying) / kv_bytes_per_token(layouts)

    def cache_tokens(self, layouts: LayoutBatch, paused_tokens: Values, draft_tokens: Values) -> Values:
        """Return the tokens of the tail's KV cache, which has the call's budget and takes no more than it can fill."""
        return np.minimum(
            paused_tokens / self.token_size(layouts), tokens_for(self.staying, self.sequences(), draft_tokens)
        )

    def working_bytes(
        self, layouts: LayoutBatch, prefill_tokens: Values, paused_tokens: Values, draft_tokens: Values
    ) -> Values:
        cache_tokens = self.cache_tokens(layouts, paused_tokens, draft_tokens)
        return generation_bytes(self.staying, prefill_tokens, self.sequences(), cache_tokens, draft_tokens)


def paused_times_s(
    layouts: LayoutBatch,
    call: Call,
    prefill_tokens: Values,
    cache_tokens: Values,
    pause: Pause,
    tail_prefill_tokens: Values,
    draft_tokens: Values,
) -> tuple[Values, Values]:
    """Return the time until the pause, and the time after it.

    The tail is prefilled anew. With the call's TP it decodes no faster than it would have in place, and with its own
    as the whole batch would have in that layout.
    """
    lengths, staying = layouts.costs.job.lengths, pause.staying
    (before, paused_at, tails), steps = split_of(layouts.costs, call, pause.samples), work_of(layouts.costs, call).steps
    prefill_s, token_s = whole_batch_s(layouts, call, prefill_tokens, cache_tokens, draft_tokens)
    counting_s = layouts.collective_s("all_reduce", 8, layouts.dp, stride=layouts.tp) / STEPS_BETWEEN_COUNTS
    head_s = prefill_s + np.sum(before * (token_s + counting_s), axis=0)

    length, budget = lengths.prompt.moment(1) + paused_at, cache_tokens / pause.token_size(layouts)
    again_s = prefill_time_s(staying, pause.sequences(), pause.sequences() * length, length, tail_prefill_tokens)
    if staying.tp == layouts.tp:
        token_s = np.maximum(
            token_s, token_time_s(staying, call, *pause.running_and_cached(call, draft_tokens), budget, draft_tokens)
        )
    else:
        token_s = token_time_s(staying, call, *running_and_cached(staying, call, draft_tokens), budget, draft_tokens)
    tail_s = np.sum((steps - before) * token_s, axis=0)
    return head_s, tail_s + (again_s + _moving_turns_s(layouts.costs.job, paused_at, pause.sequences())) * tails


def _moving_turns_s(job: Job, response_tokens: float, sequences: Values) -> Values:
    """Return the time in which pending answers come in, and in which new environments replay a class's turns."""
    if not (job.environment and (turns := turns_of(job))):
        return 0.0
    replayed = turns.count_at(response_tokens) - 1 if job.environment.class_ else 0
    return turns.time_s * (1 + replayed * np.maximum(1, sequences / job.environment.concurrency))
