"""Prices generation that pauses, and whose unfinished samples then go on on fewer devices."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.generation import prefill_time_s, running_and_cached, token_time_s, whole_batch_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.tail import expected_tail, pause_tokens
from realplan.planner.cost.calls.workload import drain
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import STEPS_BETWEEN_COUNTS
from realplan.planner.spec.call_entry import Tail
from realplan.planner.spec.dataflow import Call


class Pause(NamedTuple):
    """Describes a pause with so many samples unfinished. `staying` has the replicas that take them over."""

    samples: int
    staying: LayoutBatch

    @classmethod
    def of(cls, layouts: LayoutBatch, tail: Tail) -> "Pause":
        replicas = np.full(layouts.dp.shape, len(tail.devices) // layouts.tp)
        return cls(tail.samples, replace(layouts, dp=replicas, first_device=tail.devices.start))

    def sequences(self) -> Values:
        """Return how many sequences each staying replica takes over."""
        return np.ceil(self.samples / self.staying.dp)

    def running_and_cached(self, call: Call) -> tuple[Values, Values]:
        return running_and_cached(self.staying, call, self.samples / call.sequences)


def paused_times_s(
    layouts: LayoutBatch,
    call: Call,
    prefill_tokens: Values,
    cache_tokens: Values,
    pause: Pause,
    tail_prefill_tokens: Values,
) -> tuple[Values, Values]:
    """Return the time until the pause, and the time after it.

    The tail is prefilled anew, and decodes no faster than it would have in place.
    """
    lengths = layouts.costs.job.lengths
    paused_at, (_, steps, age) = (
        pause_tokens(lengths.response, call, pause.samples),
        drain(lengths.response, call.sequences),
    )
    before = np.clip(paused_at - (age - steps / 2), 0, steps)
    prefill_s, token_s = whole_batch_s(layouts, call, prefill_tokens, cache_tokens)
    counting_s = layouts.collective_s("all_reduce", 8, layouts.dp, stride=layouts.tp) / STEPS_BETWEEN_COUNTS
    head_s = prefill_s + np.sum(before * (token_s + counting_s), axis=0)

    length = lengths.prompt.moment(1) + paused_at
    again_s = prefill_time_s(pause.staying, pause.sequences(), pause.sequences() * length, length, tail_prefill_tokens)
    crowded_s = token_time_s(pause.staying, call, *pause.running_and_cached(call), cache_tokens)
    tail_s = np.sum((steps - before) * np.maximum(token_s, crowded_s), axis=0)
    return head_s, tail_s + again_s * bool(expected_tail(lengths.response, call, pause.samples))
