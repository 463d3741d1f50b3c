"""Plays out the messages between a pipeline's stages as if every transfer blocked, to find who would wait forever."""

from collections import deque
from collections.abc import Sequence

from realplan.planner.program.schedules import Message, Task, turns


class ProgramError(Exception):
    """A program cannot execute. For a lowered plan, that is a bug in realplan."""


def check_pipeline(schedule: Sequence[Sequence[Task]]) -> None:
    """A message passes only while both stages have it posted, and a stage goes on only when all of its have passed."""
    pp = len(schedule)
    for stage, tasks in enumerate(schedule):
        _check_tasks(stage, tasks)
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


def _check_tasks(stage: int, tasks: Sequence[Task]) -> None:
    done: set[Task] = set()
    for task in tasks:
        if task in done:
            raise ProgramError(f"stage {stage} runs micro-batch {task.micro_batch} {task.direction} twice")
        if task.direction == "backward" and task._replace(direction="forward") not in done:
            raise ProgramError(f"stage {stage} runs micro-batch {task.micro_batch} backward before forward")
        done.add(task)
    trained = {task.call for task in tasks if task.direction == "backward"}
    for task in tasks:
        if task.call in trained and task._replace(direction="backward") not in done:
            raise ProgramError(f"stage {stage} never runs micro-batch {task.micro_batch} backward")
