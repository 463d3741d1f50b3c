"""The annealer on RLHFuse's twelve instances, against its makespans and peak activation memory.

Run it as `python -m benchmarks.fused_pipelines MEASUREMENTS`. It exits with 1 if a target is missed.
"""

import argparse
import math
import random
import statistics
import sys
import time
from pathlib import Path

from benchmarks.measurements import Row, read_table
from realplan.planner.program.pipeline.annealing.annealer import fuse
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Pipeline, makespan_bound_s
from realplan.planner.program.pipeline.schedules import Task

MEMORY_TARGET = 1.1
TARGET_S = 60


def instance(row: Row) -> tuple[Pipeline, ...]:
    """A runs up the lanes, and copies of B run down them, side by side."""

    def pipeline(call: str, lanes: range) -> Pipeline:
        each = row[f"forward_{call}"], 2 * row[f"forward_{call}"], row[f"activation_{call}"]
        forward_s, backward_s, sizes = ((float(value),) * len(lanes) for value in each)
        return Pipeline(call, tuple(lanes), row[f"micro_batches_{call}"], forward_s, backward_s, sizes)

    lanes, stages = range(row["stages_a"]), row["stages_b"]
    return pipeline("a", lanes), *(pipeline("b", lanes[first : first + stages][::-1]) for first in lanes[::stages])


def verified(schedule: FusedSchedule) -> tuple[float, float]:
    """Work out the makespan and peak bytes from the slots alone, or raise ValueError at a broken rule."""

    def require(holds: bool, lane: int, rule: str) -> None:
        if not holds:
            raise ValueError(f"lane {lane}: {rule}")

    ends_s = {(lane, slot.task): slot.end_s for lane, slots in enumerate(schedule.lanes) for slot in slots}
    stages = {(lane, own.call): (own, stage) for own in schedule.pipelines for stage, lane in enumerate(own.lanes)}
    for (lane, call), (own, _) in stages.items():
        for direction in ("forward", "backward"):
            tasks = [task for task, _, _ in schedule.lanes[lane] if (task.call, task.direction) == (call, direction)]
            expected = [Task(call, index, direction) for index in range(own.micro_batches)]
            require(tasks == expected, lane, f"the {direction} tasks of {call} are not each micro-batch in order")
    peak_bytes = 0.0
    for lane, slots in enumerate(schedule.lanes):
        free_s = held_bytes = 0.0
        for task, start_s, end_s in slots:
            own, stage = stages[lane, task.call]
            is_forward = task.direction == "forward"
            source = stage - 1 if is_forward else stage + 1
            if source == len(own.lanes):
                ready_s = ends_s[lane, task._replace(direction="forward")]
            else:
                ready_s = ends_s[own.lanes[source], task] + own.send_s if source >= 0 else 0.0
            duration_s = (own.forward_s if is_forward else own.backward_s)[stage]
            require(start_s == max(free_s, ready_s), lane, f"{task} does not start when it can")
            require(end_s > start_s and math.isclose(end_s, start_s + duration_s), lane, f"{task} has the wrong length")
            held_bytes += own.activation_bytes[stage] * (1 if is_forward else -1)
            free_s, peak_bytes = end_s, max(peak_bytes, held_bytes)
    return max(ends_s.values(), default=0.0), peak_bytes


def print_default_effort() -> None:
    """Measure the annealer on uneven stages, with sends and room for about twice the peak of 1F1B."""
    print("\n| Lanes | Micro-batches | Above the bound | CPU ms at the default effort |\n|---|---|---|---|")
    for lanes, micro_batches in ((2, 8), (8, 32), (16, 64), (32, 64), (64, 512)):
        rng, pipelines = random.Random(0), []
        for call, step, mean_s in (("a", 1, 1.0), ("b", -1, 0.6)):
            sizes = (tuple(mean * rng.uniform(0.9, 1.1) for _ in range(lanes)) for mean in (mean_s, 2 * mean_s, 1))
            pipelines.append(Pipeline(call, tuple(range(lanes))[::step], micro_batches, *sizes, send_s=0.05))
        times_s = []
        for _ in range(5):
            started_s = time.process_time()
            schedule = fuse(tuple(pipelines), limit_bytes=2 * lanes)
            times_s.append(time.process_time() - started_s)
        gap = abs(verified(schedule)[0] / makespan_bound_s(schedule.pipelines) - 1)
        print(f"| {lanes} | {micro_batches} | {gap:.1%} | {1000 * statistics.median(times_s):.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="the folder of public measurements")
    parser.add_argument("--effort", type=int, default=500, help="1 is what the planner uses")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rows = read_table(arguments.measurements, "fused_pipelines")
    fuse(instance(rows[0]))  # Compile outside the timings.
    print(
        "| Stages | Micro-batches | Ours | RLHFuse | Bound | Memory, ours / theirs | Seconds | CPU seconds | Target |"
    )
    print("|---" * 9 + "|")
    missed = 0
    for row in rows:
        pipelines, started_s, started_cpu_s = instance(row), time.perf_counter(), time.process_time()
        schedule = fuse(pipelines, effort=arguments.effort, seed=arguments.seed)
        wall_s, cpu_s = time.perf_counter() - started_s, time.process_time() - started_cpu_s
        makespan, peak = verified(schedule)
        memory = peak / row["rlhfuse_peak_activation"]
        is_met = makespan <= row["rlhfuse"] and memory <= MEMORY_TARGET and wall_s <= TARGET_S
        missed += not is_met
        cells = (
            f"{row['stages_a']}, {row['stages_b']}",
            f"{row['micro_batches_a']}, {row['micro_batches_b']}",
            *(f"{value:g}" for value in (makespan, row["rlhfuse"], makespan_bound_s(pipelines))),
            *(f"{memory:.2f}", f"{wall_s:.2f}", f"{cpu_s:.2f}", "met" if is_met else "MISSED"),
        )
        print("| " + " | ".join(cells) + " |", flush=True)
    print_default_effort()
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
