"""Runs train calls that share a mesh, each computing in the others' pipeline bubbles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from realplan.planner.program.pipeline.deadlock import ProgramError
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Slot
from realplan.planner.program.pipeline.message_order import cut_short, fused_ticks
from realplan.planner.program.pipeline.schedules import Task, Tick, lane_of
from realplan.runtime.device.timestamps import Timestamps
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.passes.executor import run_ticks
from realplan.runtime.passes.train import Trainer
from realplan.runtime.protocol import Report


class Trainee(NamedTuple):
    trainer: Trainer
    optimizer: Optimizer
    learning_rate: float


def train_together(trainees: Sequence[Trainee], schedules: Sequence[FusedSchedule]) -> tuple[list[Report], list[Slot]]:
    """Train by a schedule for each minibatch.

    Return each trainer's report, and this device's tasks on the wall clock.
    """
    trainers = {trainee.trainer.run.call.name: trainee.trainer for trainee in trainees}
    first = trainees[0].trainer
    ticks_by_minibatch = [_ticks_here(trainers, schedule, minibatch) for minibatch, schedule in enumerate(schedules)]
    timestamps, executed = Timestamps(first.model.device), []

    @contextmanager
    def computing(task: Task) -> Iterator[None]:
        megatron_compat.switch_global_groups(trainers[task.call].model.groups)
        timestamps.mark()
        yield
        timestamps.mark()
        executed.append(task)

    with megatron_compat.as_global_groups(first.model.groups):
        for minibatch in first.updates:
            for trainee in trainees:
                trainee.optimizer.clear_gradients()
            lane, ticks = ticks_by_minibatch[minibatch]
            run_ticks({call: trainer.stage(minibatch) for call, trainer in trainers.items()}, ticks, lane, computing)
            for trainer, optimizer, learning_rate in trainees:
                megatron_compat.switch_global_groups(trainer.model.groups)
                trainer.update(optimizer, learning_rate, minibatch)
    times_s = timestamps.read()
    reports = [trainer.summary(learning_rate) for trainer, _, learning_rate in trainees]
    return reports, list(map(Slot, executed, times_s[::2], times_s[1::2]))


def _ticks_here(trainers: dict[str, Trainer], schedule: FusedSchedule, minibatch: int) -> tuple[int, list[Tick]]:
    """Return this device's lane and ticks. A schedule that does not fit would hang, or silently leave samples out."""
    model = next(iter(trainers.values())).model
    device = model.device.index
    lane = lane_of(device, model.layout.mesh, len(schedule.lanes))
    pipelines = {pipeline.call: pipeline for pipeline in schedule.pipelines if lane in pipeline.lanes}
    if pipelines.keys() != trainers.keys():
        raise ProgramError(f"the schedule has {sorted(pipelines)} on device {device}, which trains {sorted(trainers)}")
    counts = {call: len(trainer.micro_batches(minibatch)) for call, trainer in trainers.items()}
    for call, trainer in trainers.items():
        lanes, stage, pp = pipelines[call].lanes, trainer.model.position.stage, trainer.model.layout.pp
        if (lanes.index(lane), len(lanes)) != (stage, pp):
            raise ProgramError(f"device {device} has stage {stage} of {pp} of {call}, and the schedule another")
        if pipelines[call].micro_batches < counts[call]:
            raise ProgramError(f"device {device} has {counts[call]} micro-batches of {call}, and the schedule fewer")
    return lane, cut_short(fused_ticks(schedule)[lane], counts)
