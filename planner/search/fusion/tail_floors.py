"""Bounds generation from below where its tail may have a TP of its own.

Such a plan decodes each stretch in one unpipelined layout or another, on no more devices than the call has. So it is no
faster than if each stretch had the best of those layouts, and changing between them were free.
"""

from collections.abc import Collection
from itertools import product

import numpy as np

from realplan.planner.cost.calls.generation_floors import least_parts_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.transfers import scoring_s
from realplan.planner.cost.values import Values
from realplan.planner.search.space.space import Space
from realplan.planner.search.space.tables import OPTION
from realplan.planner.spec.dataflow import Call


def with_any_tail_tp(costs: CostModel, space: Space, call: Call, tail_tps: Collection[int]) -> Space:
    """Return an optimistic space in which each of the call's rows has one floor, which holds with any such tail."""
    index = space.job.dataflow.calls.index(call)
    rows, known = space.rows_of(index).copy(), space.tables.options
    floors = np.zeros(len(rows), OPTION)
    floors["time_s"], floors["working"] = (
        known["time_s"][rows["first_option"]],
        known["working"][rows["end_option"] - 1],
    )
    pausing = rows[rows["pp"] == 1]
    if len(pausing):
        eps = {ep for own in set(pausing["ep"].tolist()) for ep in range(1, own + 1) if own % ep == 0}
        least_s = _least_times_s(costs, call, {*pausing["tp"].tolist(), *tail_tps}, eps, int(pausing["size"].max()))
        scored_s = least_s[pausing["size"]] + scoring_s(space.job, call, pausing["size"])
        floors["time_s"][rows["pp"] == 1] = scored_s
    rows["first_option"], rows["end_option"] = np.arange(len(rows)), np.arange(len(rows)) + 1
    return space.repriced(index, rows, floors)


def _least_times_s(costs: CostModel, call: Call, tps: Collection[int], eps: Collection[int], devices: int) -> Values:
    """Return the least time of the call on each number of devices from 0, with these degrees to choose from."""
    layers, priced = (costs.job.shapes[call.model].layers,), []
    for tp, ep in product(tps, eps):
        if len(dp := np.arange(ep, devices // tp + 1, ep)):
            priced.append(
                (dp * tp, least_parts_s(LayoutBatch(costs, call.model, tp, layers, dp[:, None], ep=ep), call))
            )
    parts_s = np.full((len(priced[0][1]), devices + 1), np.inf)
    for sizes, own_s in priced:
        parts_s[:, sizes] = np.minimum(parts_s[:, sizes], own_s)
    return np.minimum.accumulate(parts_s, axis=1).sum(axis=0)
