"""Fused schedules that are valid, and otherwise as odd as can be."""

import random

from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Pipeline, Slot
from realplan.planner.program.pipeline.schedules import Task


def pipelines_of(call, lanes, pp, micro_batches, backwards=False, send_s=0.0):
    """`micro_batches` has a count for each of the interleaved pipelines."""
    runs = [tuple(range(first, lanes, lanes // pp))[:: -1 if backwards else 1] for first in range(lanes // pp)]
    return [
        Pipeline(call, run, count, (1.0,) * pp, (2.0,) * pp, (1.0,) * pp, send_s)
        for run, count in zip(runs, micro_batches, strict=True)
    ]


def random_schedule(pipelines, seed):
    """Any task whose input exists may come next, on any micro-batch, and takes a whole number of seconds."""
    generator = random.Random(seed)
    lanes = [[] for _ in {lane for own in pipelines for lane in own.lanes}]
    journeys = [
        [
            *((lane, Task(own.call, index, "forward"), own.send_s) for lane in own.lanes),
            *((lane, Task(own.call, index, "backward"), own.send_s) for lane in own.lanes[::-1]),
        ]
        for own in pipelines
        for index in range(own.micro_batches)
    ]
    ready_s = [0.0] * len(journeys)
    while unfinished := [index for index, journey in enumerate(journeys) if journey]:
        index = generator.choice(unfinished)
        lane, task, send_s = journeys[index].pop(0)
        start_s = max(ready_s[index], lanes[lane][-1].end_s if lanes[lane] else 0.0)
        lanes[lane].append(Slot(task, start_s, start_s + generator.choice([1, 1, 2, 7])))
        ready_s[index] = lanes[lane][-1].end_s + send_s
    return FusedSchedule(tuple(pipelines), tuple(map(tuple, lanes)))
