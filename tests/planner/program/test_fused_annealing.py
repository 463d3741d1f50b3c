import math
import random
import subprocess
import sys
from dataclasses import replace
from itertools import product

import pytest

from benchmarks.fused_pipelines import instance, verified
from realplan.planner.program.pipeline.annealing.annealer import fuse
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Pipeline, Slot, makespan_bound_s
from realplan.planner.program.pipeline.schedules import Task, one_forward_one_backward


def random_pipelines(rng, most_lanes, most_micro_batches, calls):
    lanes, send_s = rng.randint(1, most_lanes), rng.choice([0.0, rng.uniform(0, 0.5)])
    pipelines = []
    for index, call in enumerate(calls):
        own = tuple(range(lanes))[:: -1 if index % 2 else 1]
        for part in rng.choice([[own], [own], [own[::2], own[1::2]], [own[: lanes // 2], own[lanes // 2 :]]]):
            if part:
                sizes = [tuple(rng.uniform(low, 2 * low) for _ in part) for low in (0.5 + index, 1 + index, 1)]
                pipelines.append(Pipeline(call, part, rng.randint(0, most_micro_batches), *sizes, send_s))
    return tuple(pipelines)


def serial(pipelines):
    """Makespan and peak bytes of the calls one after the other, each in 1F1B."""
    calls_s, peak_bytes = {}, 0.0
    for own in pipelines:
        pp = len(own.lanes)
        orders = {
            lane: one_forward_one_backward(own.call, own.micro_batches, stage, pp)
            for stage, lane in enumerate(own.lanes)
        }
        calls_s[own.call] = max(calls_s.get(own.call, 0.0), makespan_s((own,), orders))
        peak_bytes = max(peak_bytes, *(min(pp - s, own.micro_batches) * own.activation_bytes[s] for s in range(pp)))
    return sum(calls_s.values()), peak_bytes


def makespan_s(pipelines, orders):
    """Infinite if the orders deadlock."""
    stages = {(lane, own.call): (own, stage) for own in pipelines for stage, lane in enumerate(own.lanes)}
    ends_s, free_s, left = {}, dict.fromkeys(orders, 0.0), {lane: list(order) for lane, order in orders.items()}
    while any(left.values()):
        done = len(ends_s)
        for lane, tasks in left.items():
            if tasks:
                own, stage = stages[lane, tasks[0].call]
                is_forward = tasks[0].direction == "forward"
                source = stage + (-1 if is_forward else 1)
                ready_s = 0.0
                if source == len(own.lanes):
                    ready_s = ends_s.get((lane, Task(own.call, tasks[0].micro_batch, "forward")), math.inf)
                elif source >= 0:
                    ready_s = ends_s.get((own.lanes[source], tasks[0]), math.inf) + own.send_s
                if ready_s < math.inf:
                    duration_s = (own.forward_s if is_forward else own.backward_s)[stage]
                    free_s[lane] = ends_s[lane, tasks.pop(0)] = max(free_s[lane], ready_s) + duration_s
        if len(ends_s) == done:
            return math.inf
    return max(free_s.values())


@pytest.mark.parametrize("seed", range(60))
def test_schedules_are_valid_within_the_limit_and_between_the_bound_and_serial(seed):
    rng = random.Random(seed)
    pipelines = random_pipelines(rng, 8, 10, "abc"[: rng.choice([1, 2, 2, 2, 3])])
    serial_s, serial_bytes = serial(pipelines)
    least_bytes = max((max(own.activation_bytes) for own in pipelines if own.micro_batches), default=0.0)
    for limit_bytes in (math.inf, 1.3 * serial_bytes, serial_bytes, least_bytes):
        schedule = fuse(pipelines, limit_bytes, seed=seed)
        assert verified(schedule) == pytest.approx((schedule.makespan_s, schedule.peak_activation_bytes))
        assert schedule.peak_activation_bytes <= limit_bytes
        assert makespan_bound_s(pipelines) <= schedule.makespan_s + 1e-9
        assert schedule.makespan_s <= serial_s + 1e-9 or limit_bytes < serial_bytes


def lane_orders(pipelines, lane):
    """Every order of a lane's tasks that keeps micro-batches in order, with its peak bytes."""
    stages = [(own, own.activation_bytes[own.lanes.index(lane)]) for own in pipelines if lane in own.lanes]

    def extend(done, tasks, peak_bytes):
        held_bytes = sum(
            (forwards - backwards) * size for (forwards, backwards), (_, size) in zip(done, stages, strict=True)
        )
        peak_bytes = max(peak_bytes, held_bytes)
        if len(tasks) == sum(2 * own.micro_batches for own, _ in stages):
            yield tasks, peak_bytes
        for index, ((forwards, backwards), (own, _)) in enumerate(zip(done, stages, strict=True)):
            for is_possible, task, counts in [
                (forwards < own.micro_batches, Task(own.call, forwards, "forward"), (forwards + 1, backwards)),
                (backwards < forwards, Task(own.call, backwards, "backward"), (forwards, backwards + 1)),
            ]:
                if is_possible:
                    yield from extend([*done[:index], counts, *done[index + 1 :]], [*tasks, task], peak_bytes)

    return list(extend([(0, 0)] * len(stages), [], 0.0))


@pytest.mark.parametrize(("lanes", "counts"), [(2, (2, 1)), (2, (1, 2)), (3, (1, 1)), (3, (3, 0))])
@pytest.mark.parametrize("seed", range(4))
def test_tiny_problems_get_the_best_of_all_orders(lanes, counts, seed):
    rng = random.Random(seed)
    pipelines = tuple(
        Pipeline(
            call,
            tuple(range(lanes))[::step],
            count,
            *(tuple(rng.randint(1, 9) for _ in range(lanes)) for _ in range(3)),
            seed % 2,
        )
        for call, step, count in zip("ab", (1, -1), counts, strict=True)
    )
    outcomes = {
        (
            makespan_s(pipelines, {lane: tasks for lane, (tasks, _) in enumerate(choice)}),
            max(peak for _, peak in choice),
        )
        for choice in product(*(lane_orders(pipelines, lane) for lane in range(lanes)))
    }
    outcomes = {outcome for outcome in outcomes if outcome[0] < math.inf}
    assert makespan_bound_s(pipelines) <= min(outcomes)[0]
    sizes = [dict(zip(own.lanes, own.activation_bytes, strict=True)) for own in pipelines if own.micro_batches]
    one_of_each_bytes = max(sum(size[lane] for size in sizes) for lane in range(lanes))
    limits_bytes = sorted({peak for _, peak in outcomes})
    for limit_bytes in limits_bytes:
        best = min(outcome for outcome in outcomes if outcome[1] <= limit_bytes)
        found = verified(fuse(pipelines, limit_bytes, effort=10))
        assert found in outcomes
        assert found[1] <= limit_bytes
        # With less room than a micro-batch of each call, tasks cannot pass each other, and only validity is promised.
        if limit_bytes >= one_of_each_bytes:
            assert found == best
    with pytest.raises(ValueError, match="above the limit"):
        fuse(pipelines, limits_bytes[0] - 0.01)


UP = Pipeline("a", (0, 1), 1, (1.0, 1.0), (2.0, 2.0), (3.0, 3.0), send_s=0.5)
DOWN = replace(UP, call="b", lanes=(1, 0))


def test_two_micro_batches_cross_as_worked_by_hand():
    def lane(first, second):
        return (
            Slot(Task(first, 0, "forward"), 0.0, 1.0),
            Slot(Task(second, 0, "forward"), 1.5, 2.5),
            Slot(Task(second, 0, "backward"), 2.5, 4.5),
            Slot(Task(first, 0, "backward"), 5.0, 7.0),
        )

    assert fuse((UP, DOWN)) == FusedSchedule((UP, DOWN), (lane("a", "b"), lane("b", "a")))
    assert makespan_bound_s((UP, DOWN)) == 7
    assert verified(fuse((UP, DOWN), limit_bytes=5.9)) == (12.5, 3)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda lane: lane[:-1], "each micro-batch"),
        (lambda lane: (lane[0], lane[1]._replace(start_s=1.0, end_s=2.0), *lane[2:]), "start when it can"),
        (lambda lane: (*lane[:-1], lane[-1]._replace(end_s=6.0)), "wrong length"),
    ],
)
def test_the_benchmark_refuses_a_broken_schedule(change, complaint):
    schedule = fuse((UP, DOWN))
    with pytest.raises(ValueError, match=complaint):
        verified(replace(schedule, lanes=(change(schedule.lanes[0]), schedule.lanes[1])))


def test_a_small_model_hides_wholly_in_a_large_ones_bubbles_at_no_cost_in_memory():
    shape = {"stages_a": 8, "stages_b": 8, "micro_batches_a": 8, "micro_batches_b": 8}
    pipelines = instance(shape | {"forward_a": 3, "forward_b": 1, "activation_a": 2, "activation_b": 1})
    assert verified(fuse(pipelines, effort=10)) == serial(pipelines[:1]) == ((8 + 7) * 9, 8 * 2)


def test_the_seed_fixes_the_schedule():
    up = Pipeline("a", (0, 1, 2, 3), 8, (1.0, 1.1, 0.9, 1.2), (2.0, 2.1, 1.9, 2.3), (1.0,) * 4)
    pipelines = up, replace(up, call="b", lanes=(3, 2, 1, 0))
    assert fuse(pipelines, seed=1) == fuse(pipelines, seed=1) != fuse(pipelines, seed=2)


def test_lanes_without_work_stay_empty():
    assert [len(lane) for lane in fuse((replace(UP, lanes=(3, 1)), replace(DOWN, micro_batches=0))).lanes] == [
        0,
        2,
        0,
        2,
    ]
    assert fuse((replace(UP, micro_batches=0),)).makespan_s == 0


@pytest.mark.parametrize(
    ("pipelines", "options", "complaint"),
    [
        ((), {}, "no pipelines"),
        ((UP, UP), {}, "two stages of a"),
        ((replace(UP, lanes=(0,)),), {}, "each with a lane"),
        ((replace(UP, forward_s=(1.0, 0.0)),), {}, "no time"),
        ((replace(UP, send_s=math.nan),), {}, "not finite"),
        ((replace(UP, micro_batches=-1),), {}, "negative"),
        ((UP,), {"limit_bytes": math.nan}, "limit"),
        ((UP,), {"effort": -1}, "negative"),
    ],
)
def test_bad_input_is_refused(pipelines, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        fuse(pipelines, **options)


def test_reading_a_schedule_needs_no_compiler():
    code = "import sys, realplan.planner.program.pipeline.fused_schedule; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
