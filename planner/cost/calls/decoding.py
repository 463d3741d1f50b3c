"""Says what holds decoding back: the host, memory bandwidth, or arithmetic."""

import math
from dataclasses import fields, replace
from functools import cached_property

import numpy as np

from realplan.planner.cost.calls.drafts import tokens_gained
from realplan.planner.cost.calls.engine_step import decoding_context, decoding_step
from realplan.planner.cost.calls.generation import running_and_cached, waves_of
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.engine_model import EngineModel
from realplan.planner.cost.values import Values
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.stages import summed


def decoding_limits(layouts: LayoutBatch, call: Call, cache_tokens: Values, draft_tokens: int = 0) -> dict[str, float]:
    """Return the shares of one layout's decoding time that each limit sets.

    They add up to 1, unless nothing is decoded. The device's part of an engine step goes to the slower of its reading
    and its arithmetic.
    """
    running, cached = running_and_cached(layouts, call, draft_tokens)
    waves = waves_of(layouts, running, cached, cache_tokens)
    batch, context = running / waves, decoding_context(layouts, call)
    step, graphed = (decoding_step(each, batch, context, draft_tokens) for each in (layouts, _Graphed.like(layouts)))
    # Where kernels finish before Python has issued the next, a faster device would gain nothing.
    device_s, span = np.where(step.host_s > 1.001 * graphed.host_s, 0, step.device_s), 1 + step.drafted
    tokens = span * np.maximum(1, batch / layouts.pp)
    beyond_s = (layer.roofline.computing_beyond_reading_s(tokens, context, span) for layer in layouts.blocks)
    computes = summed(layouts.stages.total, beyond_s) > 0
    host_s = step.device_s + step.host_s - device_s
    parts_s = {"host": host_s, "memory bandwidth": device_s * ~computes, "compute": device_s * computes}
    steps = work_of(layouts.costs, call).steps * waves / tokens_gained(layouts.costs, step.drafted)
    times_s = {limit: float(np.sum(steps * part_s)) for limit, part_s in parts_s.items()}
    return {limit: time_s / (sum(times_s.values()) or 1) for limit, time_s in times_s.items()}


class _Graphed(LayoutBatch):
    """Stands for the same layouts under an engine that has a CUDA graph for every batch."""

    @classmethod
    def like(cls, layouts: LayoutBatch) -> "_Graphed":
        return cls(*(getattr(layouts, field.name) for field in fields(layouts)))

    @cached_property
    def engine(self) -> EngineModel:
        return replace(self.costs.engines[self.engine_key], most_graphed_sequences=math.inf)
