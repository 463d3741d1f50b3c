"""Says what a run does, in order: each step's phases, and the instructions of each."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from realplan.planner.program.instructions import Instruction, Load, Move, Program, Run, Score
from realplan.planner.spec.job import Job
from realplan.runtime.checkpoints.instructions import Checkpoint, Restore, RestoreSamples
from realplan.runtime.control.resuming import Saved
from realplan.runtime.protocol import Phase
from realplan.runtime.samples.supply import Supply


def phases_after_step(job: Job, step: int, is_last: bool) -> list[Phase]:
    """Return the saving and the validation that are due. Saving comes first, in case the validation fails."""
    phases = []
    if step and job.dataflow.trainer("actor") and is_due(job.training.save_actor_every, step, is_last):
        phases.append(Phase("saving", step))
    if job.validation and (not step or is_due(job.validation.every, step, is_last)):
        phases.append(Phase("validation", step))
    return phases


def is_due(every: int | None, step: int, is_last: bool) -> bool:
    return is_last or (every is not None and step % every == 0)


def prologue_of(
    program: Program, saved: Saved | None, world: range, in_flight: Container[int]
) -> tuple[Instruction, ...]:
    """Return the prologue of a run that may be resuming.

    `in_flight` has the steps whose samples were saved. Others, as when a finished run is extended, are generated.
    """
    if saved is None:
        return program.prologue
    instructions: list[Instruction] = []
    for item in program.prologue:
        if isinstance(item, Load) and item.trained:
            instructions.append(Restore(item.copy, saved.folder, saved.step, world))
        elif not (isinstance(item, Run | Score) and saved.step + 1 + item.ahead in in_flight):
            instructions.append(item)
        elif isinstance(item, Run):
            step = saved.step + 1 + item.ahead
            instructions.append(RestoreSamples(item.call, item.layout, step, saved.folder, world))
    return tuple(instructions)


def with_a_queue(program: Program) -> Program:
    """Return a program whose calls get their samples from a queue of groups, which its generator only extends.

    The queue holds what is generated ahead and what pauses, so the prologue generates nothing and no tail is moved.
    """
    body: list[Instruction] = []
    for item in program.body:
        if isinstance(item, Move) and item.producer.verb == "generate":
            if item.consumer == item.producer:
                continue
            if (supply := Supply(item.producer, item.source, samples=item.made)) not in body:
                body.append(supply)
        body.append(item)
    return replace(program, prologue=tuple(item for item in program.prologue if not item.calls), body=tuple(body))


def checkpoint_of(program: Program, folder: Path | None) -> tuple[Instruction, ...]:
    return tuple(Checkpoint(load.copy, folder) for load in program.loads if load.trained)
