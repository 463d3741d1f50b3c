"""Describes pipelines that share devices, and a schedule that runs each in the others' bubbles.

A lane is a run of devices that all follow the same list of tasks. It holds at most one stage of each call.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from realplan.planner.program.pipeline.schedules import Task


@dataclass(frozen=True)
class Pipeline:
    """Describes the replicas of one call that pass through the same lanes. Each tuple has an entry for each stage.

    A forward task holds `activation_bytes` from its start to the end of its backward task.
    """

    call: str
    lanes: tuple[int, ...]
    micro_batches: int
    forward_s: tuple[float, ...]
    backward_s: tuple[float, ...]
    activation_bytes: tuple[float, ...]
    # From the end of a task until the neighbouring stage has its result. Neither lane is busy with that.
    send_s: float = 0.0


class Slot(NamedTuple):
    task: Task
    start_s: float
    end_s: float


@dataclass(frozen=True)
class FusedSchedule:
    """Holds each lane's tasks in order, at their predicted times."""

    pipelines: tuple[Pipeline, ...]
    lanes: tuple[tuple[Slot, ...], ...]

    @property
    def makespan_s(self) -> float:
        return max((lane[-1].end_s for lane in self.lanes if lane), default=0.0)

    @property
    def peak_activation_bytes(self) -> float:
        return max(map(self._peak_bytes, range(len(self.lanes))))

    def _peak_bytes(self, lane: int) -> float:
        sizes = {
            pipeline.call: pipeline.activation_bytes[pipeline.lanes.index(lane)]
            for pipeline in self.pipelines
            if lane in pipeline.lanes
        }
        held, peak = dict.fromkeys(sizes, 0), 0.0
        for task, _, _ in self.lanes[lane]:
            held[task.call] += 1 if task.direction == "forward" else -1
            if task.direction == "forward":
                peak = max(peak, sum(held[call] * size for call, size in sizes.items()))
        return peak


def check_pipelines(pipelines: tuple[Pipeline, ...]) -> None:
    """Raise ValueError unless these pipelines can be scheduled together."""
    if not pipelines:
        raise ValueError("there are no pipelines to fuse")
    taken: set[tuple[str, int]] = set()
    for pipeline in pipelines:
        name = f"the pipeline of {pipeline.call} on lanes {pipeline.lanes}"
        if (
            not 0
            < len(pipeline.lanes)
            == len(pipeline.forward_s)
            == len(pipeline.backward_s)
            == len(pipeline.activation_bytes)
        ):
            raise ValueError(f"{name} needs a stage or more, each with a lane, two times and an activation size")
        amounts = (
            *pipeline.lanes,
            pipeline.micro_batches,
            *pipeline.forward_s,
            *pipeline.backward_s,
            *pipeline.activation_bytes,
            pipeline.send_s,
        )
        if not all(0 <= amount < math.inf for amount in amounts):
            raise ValueError(f"{name} has a lane, count, time or size that is negative or not finite")
        if pipeline.micro_batches and 0 in (*pipeline.forward_s, *pipeline.backward_s):
            raise ValueError(f"{name} has a task that takes no time")
        for lane in pipeline.lanes:
            if (pipeline.call, lane) in taken:
                raise ValueError(f"lane {lane} holds two stages of {pipeline.call}")
            taken.add((pipeline.call, lane))


class _Load(NamedTuple):
    """Holds a stage's work, and the least time that passes before its first task and after its last."""

    before_s: float
    work_s: float
    after_s: float


def makespan_bound_s(pipelines: tuple[Pipeline, ...]) -> float:
    """Return a time that no schedule beats, whatever memory it may use.

    It is the longer of a micro-batch's round trip with the queue at one stage, and the work of some of a lane's stages
    with the time before any of them can start and after all have ended.
    """
    bound_s = 0.0
    lanes: dict[int, list[_Load]] = {}
    for pipeline in pipelines:
        if not pipeline.micro_batches:
            continue
        chain_s = sum(pipeline.forward_s) + sum(pipeline.backward_s) + 2 * (len(pipeline.lanes) - 1) * pipeline.send_s
        before_s = after_s = 0.0
        for lane, forward_s, backward_s in zip(pipeline.lanes, pipeline.forward_s, pipeline.backward_s, strict=True):
            lanes.setdefault(lane, []).append(
                _Load(before_s, pipeline.micro_batches * (forward_s + backward_s), after_s)
            )
            bound_s = max(bound_s, chain_s + (pipeline.micro_batches - 1) * max(forward_s, backward_s))
            before_s, after_s = before_s + forward_s + pipeline.send_s, after_s + backward_s + pipeline.send_s
    for loads in lanes.values():
        for first, last in product(loads, repeat=2):
            inside = [load for load in loads if load.before_s >= first.before_s and load.after_s >= last.after_s]
            if inside:
                bound_s = max(bound_s, first.before_s + sum(load.work_s for load in inside) + last.after_s)
    return bound_s
