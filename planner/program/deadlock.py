"""Plays out devices' instructions and stages' messages as if every transfer blocked, to find who would wait forever."""

from collections import deque
from collections.abc import Mapping, Sequence

from realplan.planner.program.instructions import Instruction
from realplan.planner.program.schedules import Message, Task, turns


class ProgramError(Exception):
    """A program cannot execute. For a lowered plan, that is a bug in realplan."""


def check_device_order(streams: Mapping[int, Sequence[Instruction]]) -> None:
    """An instruction executes only when it is next on every one of its devices."""
    queues = {device: deque(stream) for device, stream in streams.items()}

    def queues_of(instruction: Instruction) -> list[deque[Instruction]]:
        return [queue for device, queue in queues.items() if any(device in mesh for mesh in instruction.meshes)]

    while waiting := {device: queue[0] for device, queue in queues.items() if queue}:
        ready = (item for item in waiting.values() if all(queue and queue[0] == item for queue in queues_of(item)))
        if (instruction := next(ready, None)) is None:
            stuck = "; ".join(f"device {device} waits in '{item}'" for device, item in waiting.items())
            raise ProgramError(f"deadlock: {stuck}")
        for queue in queues_of(instruction):
            queue.popleft()


def check_pipeline(schedule: Sequence[Sequence[Task]]) -> None:
    """A message passes only while both stages have it posted, and a stage goes on only when all of its have passed."""
    pp = len(schedule)
    for stage, tasks in enumerate(schedule):
        _check_forward_first(stage, tasks)
    queues = [
        deque(posted for turn in turns(tasks, stage, pp) if (posted := {m for m in (turn.send, turn.receive) if m}))
        for stage, tasks in enumerate(schedule)
    ]

    def can_pass(message: Message) -> bool:
        return all(queues[end] and message in queues[end][0] for end in (message.sender, message.receiver))

    moved = set(range(pp))
    while moved:
        stage = moved.pop()
        for message in list(queues[stage][0] if queues[stage] else ()):
            for end in (message.sender, message.receiver) if can_pass(message) else ():
                queues[end][0].remove(message)
                if not queues[end][0]:
                    queues[end].popleft()
                    moved.add(end)
    for stage, queue in enumerate(queues):
        if queue:
            task = min(queue[0]).task
            raise ProgramError(
                f"deadlock: stage {stage} waits on the {task.direction} of micro-batch {task.micro_batch}"
            )


def _check_forward_first(stage: int, tasks: Sequence[Task]) -> None:
    done: set[Task] = set()
    for task in tasks:
        if task.direction == "backward" and task._replace(direction="forward") not in done:
            raise ProgramError(f"stage {stage} runs micro-batch {task.micro_batch} backward before forward")
        done.add(task)
