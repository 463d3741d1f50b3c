"""Says what holds decoding back: the host, memory bandwidth, or arithmetic."""

import math
from dataclasses import fields, replace
from functools import cached_property

import numpy as np

from realplan.planner.cost.calls.generation import decoding_step, running_and_cached, waves_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.workload import drain
from realplan.planner.cost.engine_model import EngineModel
from realplan.planner.cost.values import Values
from realplan.planner.spec.dataflow import Call


def decoding_limits(layouts: LayoutBatch, call: Call, cache_tokens: Values) -> dict[str, float]:
    """Return the shares of one layout's decoding time that each limit sets.

    They add up to 1, unless nothing is decoded. The device's part of an engine step goes to the slower of its reading
    and its arithmetic.
    """
    lengths, (running, cached) = layouts.costs.job.lengths, running_and_cached(layouts, call)
    waves, (_, steps, age) = waves_of(layouts, running, cached, cache_tokens), drain(lengths.response, call.sequences)
    batch, context = running / waves, lengths.prompt.moment(1) + age
    step = decoding_step(layouts, batch, context)
    # Where kernels finish before Python has issued the next, a faster device would gain nothing.
    waits_for_python = step.host_s > 1.001 * decoding_step(_Graphed.like(layouts), batch, context).host_s
    device_s = np.where(waits_for_python, 0, step.device_s)
    computes = layouts.layers.roofline.decodes_at_compute_limit(np.maximum(1, batch / layouts.pp), context)
    parts_s = {"host": sum(step) - device_s, "memory bandwidth": device_s * ~computes, "compute": device_s * computes}
    times_s = {limit: float(np.sum(steps * waves * part_s)) for limit, part_s in parts_s.items()}
    return {limit: time_s / (sum(times_s.values()) or 1) for limit, time_s in times_s.items()}


class _Graphed(LayoutBatch):
    """Stands for the same layouts under an engine that has a CUDA graph for every batch."""

    @classmethod
    def like(cls, layouts: LayoutBatch) -> "_Graphed":
        return cls(*(getattr(layouts, field.name) for field in fields(layouts)))

    @cached_property
    def engine(self) -> EngineModel:
        return replace(self.costs.engines[self.engine_key], most_graphed_sequences=math.inf)
