"""Condenses all that a plan can state for a call into a few floors, which take the place of options in the bound.

A floor is a time and a working memory. Each choice that fits on the device has a floor that is no slower and no larger.
"""

from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.fused_trainers import TrainerCosts
from realplan.planner.cost.values import Values
from realplan.planner.search.space.tables import LEAST_TIMES, OPTION

# Choices whose times differ by less than about this share have one floor.
_RESOLUTION = 0.002


class Floors(NamedTuple):
    """Holds each row's floors, one row after the other and the fastest first, and how many each row has."""

    options: Values
    least_times: Values
    counts: Values


def floors_of(time_s: Values, working_bytes: Values, room_bytes: Values, trainer: TrainerCosts | None) -> Floors:
    """Return the floors of choices that have a row for each layout. A row in which none fits keeps its smallest."""
    smallest_first = np.arange(len(time_s))[:, None], np.argsort(working_bytes, axis=1)

    def least_so_far(values: Values) -> Values:
        return np.minimum.accumulate(values[smallest_first], axis=1)[:, ::-1]

    working, least_s = working_bytes[smallest_first][:, ::-1], least_so_far(time_s)
    fits = working <= np.maximum(room_bytes, working[:, -1:])
    groups = np.where(fits, np.floor(np.log(least_s) / _RESOLUTION), -np.inf)
    differs, edge = groups[:, 1:] != groups[:, :-1], np.ones((len(time_s), 1), bool)
    largest, smallest = fits & np.hstack([edge, differs]), fits & np.hstack([differs, edge])

    options, least_times = (np.zeros(largest.sum(), kind) for kind in (OPTION, LEAST_TIMES))
    options["time_s"], options["working"] = least_s[largest], working[smallest]
    if trainer:
        for name in LEAST_TIMES.names or ():
            least_times[name] = least_so_far(getattr(trainer, name))[largest]
    return Floors(options, least_times, largest.sum(axis=1))
