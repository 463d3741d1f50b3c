"""Works out when each lane of a fused schedule posts its messages, and when it waits for them.

Each message is due at one predicted time, and each task counts as done at its predicted end. That puts all of them in
one order, of which every lane follows its own part. The first that is unfinished can always proceed, so no lane waits
forever, however wrong the times are, whichever micro-batches a replica skips, and even if every transfer blocks.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Slot
from realplan.planner.program.pipeline.schedules import Message, Task, Tick

# For each call, beside its activations: one input that has come early, and one gradient on its way out.
HELD_MESSAGES = 2


class _Due(NamedTuple):
    """Says when a message is due. Of messages that are due together, the one needed first goes first."""

    due_s: float
    needed_s: float
    message: Message


def fused_ticks(schedule: FusedSchedule) -> list[list[Tick]]:
    """Return each lane's ticks. Both ends post a message before the task during which it is due."""
    ends_s = [[slot.end_s for slot in slots] for slots in schedule.lanes]
    posts: list[list[list[Message]]] = [[[] for _ in range(len(slots) + 1)] for slots in schedule.lanes]
    for due_s, _, message in sorted(_messages(schedule)):
        for lane in (message.sender, message.receiver):
            posts[lane][bisect_right(ends_s[lane], due_s)].append(message)
    return [_with_waits(lane, slots, posts[lane]) for lane, slots in enumerate(schedule.lanes)]


def _messages(schedule: FusedSchedule) -> Iterator[_Due]:
    """Return the messages, each with the time at which it is due.

    A message is due when it is made, but an input not before its receiver starts on the call's previous one.

    Waiting costs the sender nothing, since it keeps a forward task's result until the backward task anyway. A gradient
    never has to wait, because the receiver puts it in that result's place.
    """
    made_s = [{slot.task: slot.end_s for slot in slots} for slots in schedule.lanes]
    for pipeline in schedule.pipelines:
        for earlier, later in pairwise(pipeline.lanes):
            for task, start_s, _ in schedule.lanes[earlier]:
                if task.call == pipeline.call and task.direction == "backward":
                    yield _Due(made_s[later][task], start_s, Message(later, earlier, task))
            room_s = free_s = 0.0
            for task, start_s, end_s in schedule.lanes[later]:
                if task.call == pipeline.call and task.direction == "forward":
                    yield _Due(max(made_s[earlier][task], room_s), start_s, Message(earlier, later, task))
                    room_s = max(start_s, free_s)  # Rounding may start a task just before the last one's end.
                free_s = end_s


def _with_waits(lane: int, slots: Sequence[Slot], posts: Sequence[Sequence[Message]]) -> list[Tick]:
    """Add the waits to a lane's ticks.

    A task waits for its input. A send is waited for only when its memory is wanted, by when it is long through.
    """
    inputs = {message.task: message for posted in posts for message in posted if message.receiver == lane}
    results = {message.task: message for posted in posts for message in posted if message.sender == lane}
    awaited: list[list[Message]] = [[] for _ in posts]
    leaving: dict[str, Message] = {}
    for index, (task, _, _) in enumerate(slots):
        if task.direction == "backward":
            if output := results.get(Task(task.call, task.micro_batch, "forward")):
                awaited[index].append(output)
            if task.call in leaving:
                awaited[index + 1].append(leaving[task.call])
            if task in results:
                leaving[task.call] = results[task]
        if task in inputs:
            awaited[index].append(inputs[task])
    awaited[-1] += leaving.values()
    tasks = [*(slot.task for slot in slots), None]
    return [
        Tick(tuple((message,) for message in posted), tuple(waits), task)
        for posted, waits, task in zip(posts, awaited, tasks, strict=True)
    ]


def cut_short(ticks: Iterable[Tick], micro_batches: Mapping[str, int]) -> list[Tick]:
    """Return the ticks of replicas that have only so many micro-batches of each call.

    All stages of a replica skip the same.
    """

    def exists(task: Task) -> bool:
        return task.micro_batch < micro_batches[task.call]

    def existing(messages: Iterable[Message]) -> tuple[Message, ...]:
        return tuple(message for message in messages if exists(message.task))

    return [
        Tick(tuple(filter(None, map(existing, batches))), existing(awaited), task if task and exists(task) else None)
        for batches, awaited, task in ticks
    ]


def held_messages(ticks: Iterable[Tick], lane: int) -> Counter[str]:
    """Return, for each call, the most messages that take memory outside its activations while the lane computes."""
    held: Counter[str] = Counter()
    most: Counter[str] = Counter()
    early: set[Task] = set()
    for batches, awaited, task in ticks:
        for message in (message for batch in batches for message in batch):
            if message.receiver == lane and message.task.direction == "forward":
                early.add(message.task)
                held[message.task.call] += 1
            elif message.sender == lane and message.task.direction == "backward":
                held[message.task.call] += 1
        for message in awaited:
            held[message.task.call] -= message.sender == lane and message.task.direction == "backward"
        if task:
            held[task.call] -= task in early
            most |= held
    return most
