"""Plays out the messages between stages as if every transfer blocked, to find who would wait forever."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise, product

from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Pipeline, Slot
from realplan.planner.program.pipeline.message_order import HELD_MESSAGES, fused_ticks, held_messages
from realplan.planner.program.pipeline.schedules import Message, Task, Tick, ticks

# The share of a schedule's length by which its times may disagree through rounding.
_ROUNDING = 1e-9


class ProgramError(Exception):
    """A program cannot execute. For a lowered plan, that is a bug in realplan."""


def check_pipeline(schedule: Sequence[Sequence[Task]]) -> None:
    for stage, tasks in enumerate(schedule):
        _check_tasks(f"stage {stage}", tasks)
    check_ticks([ticks(tasks, stage, len(schedule)) for stage, tasks in enumerate(schedule)], "stage")


def check_fused(schedule: FusedSchedule) -> None:
    """Check that every task is there once, at a time when it can run, and that messages stay within their memory."""
    for lane, slots in enumerate(schedule.lanes):
        _check_tasks(f"lane {lane}", [slot.task for slot in slots])
    _check_coverage(schedule)
    slack_s = _ROUNDING * max((slot.end_s for slots in schedule.lanes for slot in slots), default=0.0)
    for lane, slots in enumerate(schedule.lanes):
        _check_times(lane, slots, slack_s)
    by_task = [{slot.task: slot for slot in slots} for slots in schedule.lanes]
    for pipeline in schedule.pipelines:
        _check_dependencies(pipeline, by_task, slack_s)
    lanes = fused_ticks(schedule)
    check_ticks(lanes, "lane")
    for lane, lane_ticks in enumerate(lanes):
        for call, count in held_messages(lane_ticks, lane).items():
            if count > HELD_MESSAGES:
                raise ProgramError(f"lane {lane} holds {count} messages of {call}, and has room for {HELD_MESSAGES}")


def check_ticks(schedule: Sequence[Sequence[Tick]], noun: str) -> None:
    """Check that no end waits forever.

    A message passes only while both ends have it posted, and an end goes on only when its whole batch has passed.
    """
    for end, end_ticks in enumerate(schedule):
        _check_waits(f"{noun} {end}", end, end_ticks)
    queues = [deque(set(batch) for tick in end_ticks for batch in tick.batches) for end_ticks in schedule]

    def can_pass(message: Message) -> bool:
        return all(queues[end] and message in queues[end][0] for end in (message.sender, message.receiver))

    moved = set(range(len(queues)))
    while moved:
        queue = queues[moved.pop()]
        if not queue:
            continue
        for message in filter(can_pass, list(queue[0])):
            for end in (message.sender, message.receiver):
                queues[end][0].remove(message)
                if not queues[end][0]:
                    queues[end].popleft()
                    moved.add(end)
    for end, queue in enumerate(queues):
        if queue:
            raise ProgramError(f"deadlock: {noun} {end} waits on {_named(min(queue[0]).task)}")


def _named(task: Task) -> str:
    return f"the {task.direction} of micro-batch {task.micro_batch} of {task.call}"


def _check_waits(place: str, end: int, end_ticks: Sequence[Tick]) -> None:
    inputs = {m.task: m for tick in end_ticks for batch in tick.batches for m in batch if m.receiver == end}
    pending: set[Message] = set()
    arrived: set[Message] = set()
    done: set[Task | None] = set()
    for batches, awaited, task in end_ticks:
        for message in (message for batch in batches for message in batch):
            if message.sender == end and message.task not in done:
                raise ProgramError(f"{place} sends {_named(message.task)} before it has computed it")
            pending.add(message)
        for message in awaited:
            if message not in pending:
                raise ProgramError(f"{place} waits on {_named(message.task)}, which it does not have posted")
            pending.remove(message)
            arrived.add(message)
        if task in inputs and inputs[task] not in arrived:
            raise ProgramError(f"{place} starts {_named(task)} without its input")
        done.add(task)
    if pending:
        raise ProgramError(f"{place} never waits on {_named(min(pending).task)}")


def _check_tasks(place: str, tasks: Sequence[Task]) -> None:
    done: set[Task] = set()
    for task in tasks:
        if task in done:
            raise ProgramError(f"{place} runs micro-batch {task.micro_batch} {task.direction} twice")
        if task.direction == "backward" and Task(task.call, task.micro_batch, "forward") not in done:
            raise ProgramError(f"{place} runs micro-batch {task.micro_batch} backward before forward")
        done.add(task)
    trained = {task.call for task in tasks if task.direction == "backward"}
    for task in tasks:
        if task.call in trained and Task(task.call, task.micro_batch, "backward") not in done:
            raise ProgramError(f"{place} never runs micro-batch {task.micro_batch} backward")


def _check_coverage(schedule: FusedSchedule) -> None:
    counts: list[dict[str, int]] = [{} for _ in schedule.lanes]
    for pipeline in schedule.pipelines:
        for lane in pipeline.lanes:
            if not 0 <= lane < len(counts):
                raise ProgramError(f"{pipeline.call} passes through lane {lane}, which the schedule lacks")
            if pipeline.call in counts[lane]:
                raise ProgramError(f"lane {lane} holds two stages of {pipeline.call}")
            counts[lane][pipeline.call] = pipeline.micro_batches
    for lane, slots in enumerate(schedule.lanes):
        listed = {slot.task for slot in slots}
        wanted = {task for call, count in counts[lane].items() for task in _both_ways(call, count)}
        if missing := wanted - listed:
            raise ProgramError(f"lane {lane} never runs {_named(min(missing))}")
        if extra := listed - wanted:
            raise ProgramError(f"lane {lane} runs {_named(min(extra))}, which no pipeline has there")


def _both_ways(call: str, micro_batches: int) -> list[Task]:
    return [Task(call, index, direction) for index in range(micro_batches) for direction in ("forward", "backward")]


def _check_times(lane: int, slots: Sequence[Slot], slack_s: float) -> None:
    free_s = 0.0
    for task, start_s, end_s in slots:
        if not end_s > start_s + slack_s:
            raise ProgramError(f"lane {lane} gives {_named(task)} no time")
        if start_s < free_s - slack_s:
            raise ProgramError(f"lane {lane} starts {_named(task)} before it is free")
        free_s = end_s


def _check_dependencies(pipeline: Pipeline, by_task: Sequence[dict[Task, Slot]], slack_s: float) -> None:
    for lanes, task in product(pairwise(pipeline.lanes), _both_ways(pipeline.call, pipeline.micro_batches)):
        sender, receiver = lanes if task.direction == "forward" else lanes[::-1]
        if by_task[receiver][task].start_s < by_task[sender][task].end_s + pipeline.send_s - slack_s:
            raise ProgramError(f"lane {receiver} starts {_named(task)} before its input arrives")
