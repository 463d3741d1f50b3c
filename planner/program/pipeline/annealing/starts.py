"""Gives the annealer orders to start from: the calls one after the other, and greedy mixtures of them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from realplan.planner.program.pipeline.annealing.lane_tables import Floats, Indices, LaneTables, stages_by_lane
from realplan.planner.program.pipeline.annealing.sweeps import Workspace, dispatch, time_order
from realplan.planner.program.pipeline.fused_schedule import Pipeline


class TimedOrder(NamedTuple):
    makespan_s: float
    peak_bytes: float
    order: Indices


class _Rule(NamedTuple):
    """Describes a greedy rule. The most urgent task is the one with the most of its pipeline's work after it."""

    # How much its own micro-batch's later tasks count, against later micro-batches. More fills the pipelines sooner.
    chain_weight: float
    # Whether that work is taken as a share of the pipeline's, so that short and long pipelines end together.
    is_proportional: bool
    # The micro-batches that a stage may hold, as a multiple of what it holds in 1F1B.
    depth: float


# Picked in this order, each for what it adds to those before on random pipelines with loose and tight limits.
_RULES = (
    _Rule(2, True, 1.5),
    _Rule(4, True, math.inf),
    _Rule(1, True, 1),
    _Rule(2, False, 1.5),
    _Rule(4, True, 3),
    _Rule(2, False, 1),
)


def first_orders(
    pipelines: tuple[Pipeline, ...], tables: LaneTables, work: Workspace, limit_bytes: float
) -> Iterator[TimedOrder]:
    """Yield orders to start from, the most useful first, for a caller with no time for all."""
    calls = list(dict.fromkeys(pipeline.call for pipeline in pipelines))
    yield _serial(pipelines, tables, work, limit_bytes, calls)
    yield from _greedy(pipelines, tables, work, limit_bytes)
    yield _serial(pipelines, tables, work, limit_bytes, calls[::-1])


def _micro_batch(tables: LaneTables) -> Floats:
    return np.arange(len(tables.queue), dtype=np.float64) - tables.first_task[tables.queue]


def _depths(pipeline: Pipeline, limit_bytes: float) -> Iterator[int]:
    """Yield what each stage holds in 1F1B, or fewer where the limit demands it.

    A stage that waited to hold more than the one before it would hang.
    """
    depth = pipeline.micro_batches
    for stage, size in enumerate(pipeline.activation_bytes):
        depth = min(depth, len(pipeline.lanes) - stage)
        while depth * size > limit_bytes:
            depth -= 1
        yield depth


def _serial(
    pipelines: tuple[Pipeline, ...], tables: LaneTables, work: Workspace, limit_bytes: float, calls: list[str]
) -> TimedOrder:
    stages, depths = stages_by_lane(pipelines), [list(_depths(pipeline, limit_bytes)) for pipeline in pipelines]
    turn = np.repeat([lane * len(calls) + calls.index(pipelines[index].call) for lane, index, _ in stages], 2)
    delay = np.ravel([(0, depths[index][stage] - 0.5) for _, index, stage in stages])
    place = (turn * len(tables.queue) + delay)[tables.queue] + _micro_batch(tables)
    order = np.argsort(place, kind="stable").astype(np.uint32)
    return TimedOrder(*time_order(tables, work, order.copy(), 0), order)


def _greedy(
    pipelines: tuple[Pipeline, ...], tables: LaneTables, work: Workspace, limit_bytes: float
) -> Iterator[TimedOrder]:
    lanes, indices, stages = np.transpose(stages_by_lane(pipelines))
    counts = np.array([pipeline.micro_batches for pipeline in pipelines])[indices]
    if np.bincount(lanes, np.minimum(counts, 1) * tables.stage_bytes).max() > limit_bytes:
        return
    chains_s = [np.cumsum(pipeline.backward_s + pipeline.forward_s[::-1]) for pipeline in pipelines]
    queue_chain_s = np.ravel([chains_s[i][[-1 - stage, stage]] for i, stage in zip(indices, stages, strict=True)])
    pace_s = np.array([max(np.add(pipeline.forward_s, pipeline.backward_s)) for pipeline in pipelines])[indices]
    pipeline = np.repeat(indices, 2)[tables.queue]
    chain_s = queue_chain_s[tables.queue]
    later_s = (np.repeat(counts - 1, 2)[tables.queue] - _micro_batch(tables)) * np.repeat(pace_s, 2)[tables.queue]
    depth = np.array([len(pipeline.lanes) for pipeline in pipelines])[indices] - stages
    first_tasks = tables.first_task[:-1:2][(stages == 0) & (counts > 0)]
    for rule in _RULES:
        urgency = rule.chain_weight * chain_s + later_s
        if rule.is_proportional:
            whole = np.ones(len(pipelines))
            whole[pipeline[first_tasks]] = urgency[first_tasks]
            urgency /= whole[pipeline]
        order = np.empty_like(tables.queue)
        yield TimedOrder(*dispatch(tables, work, order, -urgency, rule.depth * depth, limit_bytes), order)
