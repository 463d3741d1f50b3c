"""Says what holds decoding back: the host, memory bandwidth, or arithmetic."""

import numpy as np

from realplan.planner.cost.calls.generation import decoding_step, running_and_cached, waves_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.workload import drain
from realplan.planner.cost.values import Values
from realplan.planner.spec.dataflow import Call


def decoding_limits(layouts: LayoutBatch, call: Call, cache_tokens: Values) -> dict[str, float]:
    """Return the shares of one layout's decoding time that each limit sets. They add up to 1."""
    lengths, (running, cached) = layouts.costs.job.lengths, running_and_cached(layouts, call)
    waves, (_, steps, age) = waves_of(layouts, running, cached, cache_tokens), drain(lengths.response, call.sequences)
    batch, context = running / waves, lengths.prompt.moment(1) + age
    device_s, host_s = decoding_step(layouts, batch, context)
    # Where the host takes longer than the device, a faster device would change little.
    device_s, host_s = np.where(host_s > device_s, 0, device_s), np.where(host_s > device_s, device_s, 0) + host_s
    computes = layouts.layers.roofline.decodes_at_compute_limit(np.maximum(1, batch / layouts.pp), context)
    parts_s = {"host": host_s, "memory bandwidth": device_s * ~computes, "compute": device_s * computes}
    times_s = {limit: float(np.sum(steps * waves * part_s)) for limit, part_s in parts_s.items()}
    return {limit: time_s / (sum(times_s.values()) or 1) for limit, time_s in times_s.items()}
