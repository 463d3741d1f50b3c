"""Pipeline schedules: each stage's list of tasks, and the messages that pass between the tasks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Task(NamedTuple):
    call: str
    micro_batch: int
    direction: Literal["forward", "backward"]


class Message(NamedTuple):
    """The result of `task` on one stage, which the same task on a neighbouring stage starts from."""

    sender: int
    receiver: int
    task: Task


class Turn(NamedTuple):
    """Messages that a stage posts together and waits for, then the task that it computes."""

    send: Message | None
    receive: Message | None
    task: Task | None


def forward_only(call: str, micro_batches: int) -> list[Task]:
    return [Task(call, index, "forward") for index in range(micro_batches)]


def one_forward_one_backward(call: str, micro_batches: int, stage: int, pp: int) -> list[Task]:
    """1F1B, which keeps at most `pp - stage` micro-batches' activations alive."""
    forwards = forward_only(call, micro_batches)
    lead = min(pp - stage - 1, micro_batches)
    tasks = forwards[:lead]
    for index in range(micro_batches):
        tasks += [*forwards[lead + index : lead + index + 1], Task(call, index, "backward")]
    return tasks


def turns(tasks: Sequence[Task], stage: int, pp: int) -> list[Turn]:
    """Pair each task's send with the next task's receive, so that two neighbours never both wait to send."""

    def message(task: Task, outgoing: bool) -> Message | None:
        peer = stage + (1 if (task.direction == "forward") == outgoing else -1)
        if not 0 <= peer < pp:
            return None
        return Message(stage, peer, task) if outgoing else Message(peer, stage, task)

    return [
        Turn(previous and message(previous, outgoing=True), task and message(task, outgoing=False), task)
        for previous, task in zip([None, *tasks], [*tasks, None], strict=True)
    ]
