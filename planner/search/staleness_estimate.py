"""Estimates what one step of staleness would gain, from a synchronous job's prices."""

import numpy as np

from realplan.planner.search.space.space import Space

# The further forward pass that the corrected loss needs, as a share of the actor's training.
_FORWARD_SHARE = 1 / 3


def one_step_stale_s(space: Space) -> float | None:
    """Estimate a step with generation on some devices and all other calls in turn on the rest, each as if alone."""
    dataflow, devices = space.job.dataflow, space.job.cluster.devices
    if dataflow.staleness or not (dataflow.generator and (trainer := dataflow.trainer("actor"))):
        return None
    # Along each of these, the time of that side on at most so many devices.
    generating_s, learning_s = np.zeros((2, devices + 1))
    for index, call in enumerate(dataflow.calls):
        rows, times_s = space.rows_of(index), np.full(devices + 1, np.inf)
        np.minimum.at(times_s, rows["size"], rows["alone_s"])
        side_s = generating_s if call.verb == "generate" else learning_s
        side_s += np.minimum.accumulate(times_s) * (1 + _FORWARD_SHARE * (call == trainer))
    best_s = float(np.maximum(generating_s, learning_s[::-1]).min())
    return best_s if best_s < np.inf else None
