"""Flattens pipelines to the arrays that the annealer's compiled loops read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from realplan.planner.program.pipeline.fused_schedule import Pipeline

Floats = NDArray[np.float64]
# Unsigned, which spares compiled code the test for an index from the end.
Indices = NDArray[np.uint32]


class LaneTables(NamedTuple):
    """Describes all tasks, and what each waits for.

    Stages are numbered lane by lane. Stage `s` has the queues `2 * s` (forward) and `2 * s + 1` (backward), and tasks
    are numbered queue by queue. One task more, the last, stands for none.

    A micro-batch's tasks form a chain. Row 0 of `neighbour` and `gap_s` looks back along it, and row 1 ahead.
    """

    first_stage: Indices
    stage_bytes: Floats
    first_task: Indices
    queue: Indices
    lane: Indices
    duration_s: Floats
    neighbour: Indices
    gap_s: Floats


def stages_by_lane(pipelines: tuple[Pipeline, ...]) -> list[tuple[int, int, int]]:
    """Return each stage as its lane, its pipeline's index and its place in that pipeline."""
    return sorted(
        (lane, index, stage) for index, pipeline in enumerate(pipelines) for stage, lane in enumerate(pipeline.lanes)
    )


def lane_tables(pipelines: tuple[Pipeline, ...]) -> LaneTables:
    stages = stages_by_lane(pipelines)
    lanes = np.array([lane for lane, _, _ in stages])
    sizes = np.repeat([pipelines[index].micro_batches for _, index, _ in stages], 2)
    first_task = np.concatenate([[0], np.cumsum(sizes)])
    none = first_task[-1]
    queue = np.repeat(np.arange(len(sizes)), sizes)
    queue_s = [(pipelines[index].forward_s[stage], pipelines[index].backward_s[stage]) for _, index, stage in stages]
    neighbour, gap_s = np.full((2, none + 1), none, np.uint32), np.zeros((2, none + 1))
    number = {(index, stage): number for number, (_, index, stage) in enumerate(stages)}
    for index, pipeline in enumerate(pipelines):
        forwards = np.array([2 * number[index, stage] for stage in range(len(pipeline.lanes))])
        chains = first_task[np.concatenate([forwards, forwards[::-1] + 1]), None] + np.arange(pipeline.micro_batches)
        gaps_s = np.full((len(chains) - 1, 1), float(pipeline.send_s))
        gaps_s[len(pipeline.lanes) - 1] = 0
        neighbour[0, chains[1:]], neighbour[1, chains[:-1]] = chains[:-1], chains[1:]
        gap_s[0, chains[1:]] = gap_s[1, chains[:-1]] = gaps_s
    return LaneTables(
        first_stage=np.searchsorted(lanes, np.arange(lanes[-1] + 2)).astype(np.uint32),
        stage_bytes=np.array([pipelines[index].activation_bytes[stage] for _, index, stage in stages], np.float64),
        first_task=first_task.astype(np.uint32),
        queue=queue.astype(np.uint32),
        lane=np.append(lanes[queue // 2], 0).astype(np.uint32),
        duration_s=np.array(queue_s, np.float64).ravel()[queue],
        neighbour=neighbour,
        gap_s=gap_s,
    )
