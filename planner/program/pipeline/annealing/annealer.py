"""Orders each lane's tasks for the least makespan, and then for the least activation memory.

Take trainers A and B with one micro-batch each, on two lanes that B passes in reverse. A forward task (a, b) takes
1 s, and a backward task (AA, BB) takes 2. A task starts when its lane is free and its input has arrived:

    lane 0   ab..AABB         lane 0   abBBAA
    lane 1   baAA....BB       lane 1   baAABB

On the left, lane 0 waits for A's gradient while B's backward task could run, and the update takes 10 s. Swapping those
two neighbours gives the order on the right, which takes 6 s and meets the lower bound.

Greedy rules (`starts.py`) give the first orders. A sweep (`sweeps.py`) goes through all tasks and swaps neighbours:
mostly where that shortens the longest path through them, and while it is hot also at a small loss. Several coolings
aim at the makespan, and the last ones lower the peak of memory at that makespan.
"""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise, repeat
from typing import Literal, NamedTuple

import numpy as np

from realplan.planner.program.pipeline.annealing.lane_tables import Indices, LaneTables, lane_tables, stages_by_lane
from realplan.planner.program.pipeline.annealing.starts import TimedOrder, first_orders
from realplan.planner.program.pipeline.annealing.sweeps import Workspace, sweep, time_order, workspace
from realplan.planner.program.pipeline.fused_schedule import (
    FusedSchedule,
    Pipeline,
    Slot,
    check_pipelines,
    makespan_bound_s,
)
from realplan.planner.program.pipeline.schedules import Task

# A unit of effort visits this many tasks. A small problem counts as larger, since each sweep has a fixed cost.
_VISITS_PER_EFFORT = 250_000
_FEWEST_TASKS = 500
# An iteration takes a sweep from each side.
_SHORTEST_COOLING_ITERATIONS = 40
_MAKESPAN_SHARE = 0.7
# Makespans this close, as a share of the bound, differ only by rounding.
_TIE = 1e-9


class _Cooling(NamedTuple):
    """Describes one cooling. Temperatures are in mean task times."""

    hottest: float
    coldest: float
    # "trespass" also aims at makespan, but may cross the memory limit, which can wall in a poor order.
    aim: Literal["makespan", "trespass", "memory"]


_FOR_MAKESPAN = (_Cooling(1, 0.03, "makespan"), _Cooling(5, 0.05, "makespan"), _Cooling(5, 0.05, "trespass"))
_FOR_MEMORY = _Cooling(0.25, 0.02, "memory")
# While cooling for memory, a lane pays for what it holds above this share of the best peak so far.
_FREE_MEMORY = 0.96


def fuse(
    pipelines: tuple[Pipeline, ...], limit_bytes: float = math.inf, effort: int = 1, seed: int = 0
) -> FusedSchedule:
    """Return the best schedule found that holds at most `limit_bytes` on every lane.

    Time grows in proportion to `effort`.
    """
    check_pipelines(pipelines)
    if effort < 0 or seed < 0:
        raise ValueError(f"effort and seed cannot be negative, but are {effort} and {seed}")
    needed_bytes = max(
        (max(pipeline.activation_bytes) for pipeline in pipelines if pipeline.micro_batches), default=0.0
    )
    if not limit_bytes >= needed_bytes:
        raise ValueError(f"one micro-batch holds {needed_bytes:g} bytes on a lane, above the limit of {limit_bytes:g}")
    tables = lane_tables(pipelines)
    work = workspace(tables, seed)
    if not len(tables.queue):
        return _schedule(pipelines, tables, work, tables.queue)
    iterations = effort * _VISITS_PER_EFFORT // (2 * max(len(tables.queue), _FEWEST_TASKS))
    starts = list(islice(first_orders(pipelines, tables, work, float(limit_bytes)), 3 + iterations // 3))
    bound_s, task_s = makespan_bound_s(pipelines), float(tables.duration_s.mean())
    annealer = _Annealer(tables, work, float(limit_bytes), bound_s, needed_bytes, task_s)
    return _schedule(pipelines, tables, work, annealer.improve(starts, max(iterations - 1, 0)).order)


class _Annealer(NamedTuple):
    tables: LaneTables
    work: Workspace
    limit_bytes: float
    bound_s: float
    needed_bytes: float
    task_s: float

    def improve(self, starts: list[TimedOrder], iterations: int) -> TimedOrder:
        starts = sorted(starts, key=self._score)
        best = starts[0]
        lengths = _cooling_lengths(math.ceil(_MAKESPAN_SHARE * iterations))
        for attempt, length in enumerate(lengths):
            # Counted from the end, so that the longest cooling is a gentle one from the best order.
            turn = (len(lengths) - 1 - attempt) % len(_FOR_MAKESPAN)
            start = starts[attempt % len(starts)] if turn else best
            best, used = self._cool(start, best, length, _FOR_MAKESPAN[turn])
            iterations -= used
        for length in _cooling_lengths(iterations):
            best, _ = self._cool(best, best, length, _FOR_MEMORY)
        return best

    def _score(self, found: TimedOrder) -> tuple[int, float]:
        return round((found.makespan_s / self.bound_s - 1) / _TIE), found.peak_bytes

    def _cool(self, start: TimedOrder, best: TimedOrder, iterations: int, cooling: _Cooling) -> tuple[TimedOrder, int]:
        """Return the better of `best` and all that is met on the way, and the iterations used."""
        tables, work, order = self.tables, self.work, start.order.copy()
        for used in range(iterations):
            if best.peak_bytes <= self.needed_bytes if cooling.aim == "memory" else self._score(best)[0] <= 0:
                return best, used
            if not used:
                time_order(tables, work, order, 0)
            heat = cooling.hottest * (cooling.coldest / cooling.hottest) ** ((used + 1) / iterations)
            terms = self._terms(cooling, heat, best)
            found = TimedOrder(*sweep(tables, work, order, 1, *terms), order)
            if found.peak_bytes <= self.limit_bytes and self._score(found) < self._score(best):
                best = found._replace(order=order.copy())
            sweep(tables, work, order, 0, *terms)
        return best, iterations

    def _terms(self, cooling: _Cooling, heat: float, best: TimedOrder) -> tuple[float, float, float, float, float]:
        """Return a sweep's temperature, its goals for time and memory, the price of a byte, and its hard limit."""
        temperature_s = heat * self.task_s
        # One micro-batch too many costs as much as one task's delay.
        byte_s = self.task_s / (self.needed_bytes or 1)
        if cooling.aim == "memory":
            return temperature_s, best.makespan_s, _FREE_MEMORY * best.peak_bytes, byte_s, self.limit_bytes
        if cooling.aim == "trespass" and self.limit_bytes < math.inf:
            return temperature_s, self.bound_s, self.limit_bytes, byte_s / heat, math.inf
        return temperature_s, self.bound_s, 0.0, 0.0, self.limit_bytes


def _cooling_lengths(iterations: int) -> list[int]:
    """Return short coolings and then longer ones, so that an easy problem ends early and a hard one cools slowly."""
    if iterations < 3 * _SHORTEST_COOLING_ITERATIONS:
        return [iterations]
    return [*_cooling_lengths(iterations - iterations // 3), iterations // 3]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Turn the garbage collector off.

    Slots hold no cycles, and for large schedules the collector's passes over them took longer than all the rest.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def _schedule(pipelines: tuple[Pipeline, ...], tables: LaneTables, work: Workspace, order: Indices) -> FusedSchedule:
    time_order(tables, work, order.copy(), 0)
    own_tasks = [
        [
            Task(pipeline.call, index, direction)
            for direction in ("forward", "backward")
            for index in range(pipeline.micro_batches)
        ]
        for pipeline in pipelines
    ]
    tasks = [task for _, index, _ in stages_by_lane(pipelines) for task in own_tasks[index]]
    end_s, lanes = work.end_s[0], []
    for start, stop in pairwise(tables.first_task[2 * tables.first_stage]):
        on_lane = order[start:stop]
        ready_s = end_s[tables.neighbour[0, on_lane]] + tables.gap_s[0, on_lane]
        start_s = np.maximum(ready_s, np.append(0.0, end_s[on_lane])[:-1])
        fields = zip(map(tasks.__getitem__, on_lane.tolist()), start_s.tolist(), end_s[on_lane].tolist(), strict=True)
        # Slot's own constructor would cost a Python call for each task.
        lanes.append(tuple(map(tuple.__new__, repeat(Slot), fields)))
    return FusedSchedule(pipelines, tuple(lanes))
