"""Lists each stage's tasks in a pipeline, and the messages that pass between the tasks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Task(NamedTuple):
    call: str
    micro_batch: int
    direction: Literal["forward", "backward"]


class Message(NamedTuple):
    """Carries the result of `task` on one stage, which the same task on a neighbouring stage starts from.

    The ends are stages in a single pipeline, and lanes in a fused schedule.
    """

    sender: int
    receiver: int
    task: Task


class Tick(NamedTuple):
    """A stage posts each batch of messages in order, waits for some that it has posted, and then computes a task.

    The messages of one batch may pass in any order, and waiting for one of them waits for all.
    """

    batches: tuple[tuple[Message, ...], ...]
    awaited: tuple[Message, ...]
    task: Task | None


def forward_only(call: str, micro_batches: int) -> list[Task]:
    return [Task(call, index, "forward") for index in range(micro_batches)]


def one_forward_one_backward(call: str, micro_batches: int, stage: int, pp: int) -> list[Task]:
    """Return a stage's tasks in 1F1B, which keeps at most `pp - stage` micro-batches' activations alive."""
    forwards = forward_only(call, micro_batches)
    lead = min(pp - stage - 1, micro_batches)
    tasks = forwards[:lead]
    for index in range(micro_batches):
        tasks += [*forwards[lead + index : lead + index + 1], Task(call, index, "backward")]
    return tasks


def lane_of(device: int, mesh: range, lanes: int) -> int:
    """Return a device's lane. Lanes are equal, consecutive blocks of the mesh."""
    return mesh.index(device) * lanes // len(mesh)


def neighbour(task: Task, stage: int, outgoing: bool) -> int:
    """Return the stage that gets the task's result, or that supplies its input.

    It may lie beyond the pipeline's ends.
    """
    return stage + (1 if (task.direction == "forward") == outgoing else -1)


def ticks(tasks: Sequence[Task], stage: int, pp: int) -> list[Tick]:
    """Pair each task's send with the next task's receive, so that two neighbours never both wait to send."""

    def messages(task: Task | None, outgoing: bool) -> tuple[Message, ...]:
        if task is None or not 0 <= (peer := neighbour(task, stage, outgoing)) < pp:
            return ()
        return (Message(stage, peer, task) if outgoing else Message(peer, stage, task),)

    def tick(previous: Task | None, task: Task | None) -> Tick:
        pair = messages(previous, outgoing=True) + messages(task, outgoing=False)
        return Tick((pair,) if pair else (), pair, task)

    return list(map(tick, [None, *tasks], [*tasks, None]))
