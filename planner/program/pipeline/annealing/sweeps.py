"""Holds the annealer's compiled loops: a greedy order for each lane's tasks, and sweeps that improve one.

numba's cache misses edits to a function in another file, so all that is compiled is here.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from realplan.planner.compiling import compiled, inlined
from realplan.planner.program.pipeline.annealing.lane_tables import Floats, Indices, LaneTables

# A swap is made when its loss is below the temperature times one of these quantiles: the heat-bath rule, without `exp`.
_NOISE_BITS = 10
_LOGISTIC = np.log(np.arange(0.5, 2**_NOISE_BITS) / np.arange(0.5, 2**_NOISE_BITS)[::-1])


class Workspace(NamedTuple):
    """Holds the arrays that a sweep writes.

    `end_s[0]` has each task's earliest end, and `end_s[1]` the same with time running backwards.
    """

    end_s: Floats
    cursor: Indices
    free_s: Floats
    held: Floats
    next_task: Indices
    chosen: Indices
    due_s: Floats
    earliest: Indices
    random: NDArray[np.uint64]


def workspace(tables: LaneTables, seed: int) -> Workspace:
    lanes, stages = len(tables.first_stage) - 1, len(tables.stage_bytes)
    leaves = 1 << (lanes - 1).bit_length()
    return Workspace(
        end_s=np.zeros_like(tables.gap_s),
        cursor=np.zeros(lanes, np.uint32),
        free_s=np.zeros(lanes),
        held=np.zeros(stages),
        next_task=np.zeros(2 * stages, np.uint32),
        chosen=np.zeros(lanes, np.uint32),
        due_s=np.full(leaves, math.inf),
        earliest=np.zeros(2 * leaves, np.uint32),
        random=np.random.SeedSequence(seed).generate_state(1, np.uint64).astype(np.uint64),
    )


@inlined
def _noise(work: Workspace) -> float:
    work.random[0] = work.random[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return float(_LOGISTIC[work.random[0] >> np.uint64(64 - _NOISE_BITS)])


@inlined
def _set_due(work: Workspace, lane: int, due_s: float) -> None:
    """Set when a lane is next due.

    `earliest` is a tournament between the lanes, with the one that is due first at index 1.
    """
    work.due_s[lane] = due_s
    node, winner = np.uint32(len(work.due_s) + lane), np.uint32(lane)
    while node > 1:
        rival = work.earliest[np.uint32(node ^ 1)]
        rival_s = work.due_s[rival]
        winner = rival if rival_s < due_s else winner
        due_s = min(due_s, rival_s)
        node = np.uint32(node >> 1)
        work.earliest[node] = winner


@inlined
def _begin(tables: LaneTables, work: Workspace, side: int) -> None:
    for task in range(len(tables.queue)):
        work.end_s[side, task] = math.inf
    for stage in range(len(work.held)):
        work.held[stage] = 0
    for lane in range(len(work.cursor)):
        work.free_s[lane], work.cursor[lane] = 0, tables.first_task[2 * tables.first_stage[lane]]
    for node in range(len(work.earliest) - 1, 0, -1):
        work.earliest[node] = node - len(work.due_s) if node >= len(work.due_s) else work.earliest[2 * node]


@inlined
def _ready_s(tables: LaneTables, work: Workspace, side: int, task: int) -> float:
    return float(work.end_s[side, tables.neighbour[side, task]] + tables.gap_s[side, task])


@inlined
def _held_bytes(tables: LaneTables, work: Workspace, lane: int, queue: int, side: int) -> float:
    """Return what the lane would hold after a task of `queue`.

    A running sum would drift across a limit that is just met.
    """
    total = 0.0
    for stage in range(tables.first_stage[lane], tables.first_stage[lane + 1]):
        change = (stage == queue >> 1) * (1 - 2 * ((queue ^ side) & 1))
        total += (work.held[stage] + change) * tables.stage_bytes[stage]
    return total


@inlined
def _has_room(tables: LaneTables, work: Workspace, lane: int, stage: int, limit_bytes: float) -> bool:
    """Say whether a stage may start another micro-batch.

    Room is kept for one micro-batch of every stage with work left, so each call's oldest can always finish.
    """
    total = 0.0
    for other in range(tables.first_stage[lane], tables.first_stage[lane + 1]):
        is_unfinished = work.next_task[2 * other] < tables.first_task[2 * other + 1]
        total += max(work.held[other] + (other == stage), is_unfinished) * tables.stage_bytes[other]
    return total <= limit_bytes


@inlined
def _choose(tables: LaneTables, work: Workspace, lane: int, rank: Floats, depth: Floats, limit_bytes: float) -> None:
    chosen, chosen_s = 0, math.inf
    for queue in range(2 * tables.first_stage[lane], 2 * tables.first_stage[lane + 1]):
        task, stage = work.next_task[queue], queue >> 1
        if task < tables.first_task[queue + 1]:
            start_s = max(work.free_s[lane], _ready_s(tables, work, 0, task))
            if (start_s < chosen_s or (start_s == chosen_s and rank[task] < rank[chosen])) and (
                queue & 1 or (work.held[stage] < depth[stage] and _has_room(tables, work, lane, stage, limit_bytes))
            ):
                chosen, chosen_s = task, start_s
    work.chosen[lane] = chosen
    _set_due(work, lane, chosen_s)


@compiled
def dispatch(
    tables: LaneTables, work: Workspace, order: Indices, rank: Floats, depth: Floats, limit_bytes: float
) -> tuple[float, float]:
    """Fill `order` greedily, and return makespan and peak bytes. Every lane needs room for a micro-batch of each call.

    A free lane starts its ready task of least `rank`. No stage holds more micro-batches than its `depth`.
    """
    _begin(tables, work, 0)
    for queue in range(len(work.next_task)):
        work.next_task[queue] = tables.first_task[queue]
    for lane in range(len(work.cursor)):
        _choose(tables, work, lane, rank, depth, limit_bytes)
    makespan_s = peak_bytes = 0.0
    for _ in range(len(order)):
        lane = work.earliest[1]
        task = work.chosen[lane]
        queue, end_s = tables.queue[task], work.due_s[lane] + tables.duration_s[task]
        makespan_s, peak_bytes = max(makespan_s, end_s), max(peak_bytes, _held_bytes(tables, work, lane, queue, 0))
        order[work.cursor[lane]] = task
        work.cursor[lane] += 1
        work.next_task[queue] += 1
        work.held[queue >> 1] += 1 - 2 * (queue & 1)
        work.free_s[lane] = work.end_s[0, task] = end_s
        for changed in (lane, tables.lane[tables.neighbour[1, task]]):
            _choose(tables, work, changed, rank, depth, limit_bytes)
    return makespan_s, peak_bytes


@inlined
def _wake(tables: LaneTables, work: Workspace, order: Indices, side: int, lane: int) -> None:
    due_s = math.inf
    if work.cursor[lane] < tables.first_task[2 * tables.first_stage[lane + 1]]:
        task = order[work.cursor[lane]]
        due_s = max(work.free_s[lane], _ready_s(tables, work, side, task)) + tables.duration_s[task]
    _set_due(work, lane, due_s)


@inlined
def _path_s(
    tables: LaneTables, work: Workspace, side: int, free_s: float, first: int, second: int, rest_s: float
) -> float:
    """Return the longest path through two tasks that run in this order, before `rest_s` more on their lane."""
    first_s = max(free_s, _ready_s(tables, work, side, first)) + tables.duration_s[first]
    second_s = max(first_s, _ready_s(tables, work, side, second)) + tables.duration_s[second]
    after_first_s, after_second_s = _ready_s(tables, work, 1 - side, first), _ready_s(tables, work, 1 - side, second)
    return float(max(first_s + after_first_s, second_s + max(after_second_s, rest_s)))


@compiled
def sweep(
    tables: LaneTables,
    work: Workspace,
    order: Indices,
    side: int,
    temperature_s: float,
    goal_s: float,
    goal_bytes: float,
    byte_s: float,
    limit_bytes: float,
) -> tuple[float, float]:
    """Time the tasks from one `side`, offering each a swap with its lane's next, and return makespan and peak bytes.

    This sweep has timed all that precedes the pair, and the last one, from the other side, all that follows it. So the
    longest path through the pair is known exactly in both orders. A swap's loss is what it adds to that path beyond
    `goal_s`, plus `byte_s` for each byte that it adds beyond `goal_bytes`. At a temperature of 0 nothing is swapped.

    Each lane's order is left reversed, ready for the next sweep. Memory reads the same in both directions.
    """
    _begin(tables, work, side)
    for lane in range(len(work.cursor)):
        _wake(tables, work, order, side, lane)
    makespan_s = peak_bytes = 0.0
    for _ in range(len(order)):
        lane = work.earliest[1]
        place, stop = work.cursor[lane], tables.first_task[2 * tables.first_stage[lane + 1]]
        task, free_s = order[place], work.free_s[lane]
        held_bytes = _held_bytes(tables, work, lane, tables.queue[task], side)
        other = order[min(place + 1, stop - 1)]
        if (
            temperature_s > 0
            and tables.queue[other] != tables.queue[task]
            and _ready_s(tables, work, side, other) < math.inf
        ):
            rest_s = work.end_s[1 - side, order[place + 2]] if place + 2 < stop else 0.0
            kept_s = max(goal_s, _path_s(tables, work, side, free_s, task, other, rest_s))
            swapped_s = max(goal_s, _path_s(tables, work, side, free_s, other, task, rest_s))
            swapped_bytes = _held_bytes(tables, work, lane, tables.queue[other], side)
            loss_s = swapped_s - kept_s + byte_s * (max(swapped_bytes, goal_bytes) - max(held_bytes, goal_bytes))
            if swapped_bytes <= limit_bytes and loss_s < temperature_s * _noise(work):
                order[place], order[place + 1] = other, task
                task, held_bytes = other, swapped_bytes
        queue = tables.queue[task]
        end_s = max(free_s, _ready_s(tables, work, side, task)) + tables.duration_s[task]
        work.free_s[lane] = work.end_s[side, task] = end_s
        work.held[queue >> 1] += 1 - 2 * ((queue ^ side) & 1)
        work.cursor[lane] += 1
        makespan_s, peak_bytes = max(makespan_s, end_s), max(peak_bytes, held_bytes)
        _wake(tables, work, order, side, lane)
        receiver = tables.lane[tables.neighbour[1 - side, task]]
        if work.due_s[receiver] == math.inf:
            _wake(tables, work, order, side, receiver)
    for lane in range(len(work.cursor)):
        start, stop = tables.first_task[2 * tables.first_stage[lane]], work.cursor[lane]
        for step in range((stop - start) // 2):
            order[start + step], order[stop - 1 - step] = order[stop - 1 - step], order[start + step]
    return makespan_s, peak_bytes


def time_order(tables: LaneTables, work: Workspace, order: Indices, side: int) -> tuple[float, float]:
    """Return an order's makespan and peak of memory, by a sweep that swaps nothing."""
    return sweep(tables, work, order, side, 0.0, 0.0, 0.0, 0.0, 0.0)
