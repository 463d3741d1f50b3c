"""What a run does, in order: each step's phases, and the instructions of each."""

from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from realplan.planner.plan import Plan
from realplan.planner.program.instructions import Instruction, Load, Move, Program, Run, Score
from realplan.planner.program.lowering import lower
from realplan.planner.spec.dataflow import Call, Dataflow
from realplan.planner.spec.job import Job
from realplan.runtime.checkpoints.instructions import Checkpoint, Restore, RestoreSamples
from realplan.runtime.checkpoints.resuming import Saved
from realplan.runtime.protocol import Phase


def phases_of_step(job: Job, step: int, is_last: bool) -> list[Phase]:
    """Saving comes first, so that a validation that fails still leaves the trained actor."""
    phases = [Phase("body", step)]
    if job.dataflow.trainer("actor") and is_due(job.training.save_actor_every, step, is_last):
        phases.append(Phase("saving", step))
    if job.validation and is_due(job.validation.every, step, is_last):
        phases.append(Phase("validation", step))
    return phases


def is_due(every: int | None, step: int, is_last: bool) -> bool:
    return is_last or (every is not None and step % every == 0)


def batches_of(phase: Phase, job: Job, held_out_rows: int) -> list[Phase]:
    count = -(-held_out_rows // job.batch.prompts) if phase.validates else 1
    return [phase._replace(batch=batch) for batch in range(count)]


def prologue_of(
    program: Program, saved: Saved | None, world: range, in_flight: Container[int]
) -> tuple[Instruction, ...]:
    """`in_flight` has the steps whose samples were saved. Others, as when a finished run is extended, are generated."""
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


def checkpoint_of(program: Program, folder: Path | None) -> tuple[Instruction, ...]:
    return tuple(Checkpoint(load.copy, folder) for load in program.loads if load.trained)


def handles_samples(instruction: Instruction) -> bool:
    """The other instructions handle weights."""
    return isinstance(instruction, Move) or hasattr(instruction, "call")


def validated_calls(dataflow: Dataflow) -> list[Call]:
    """Generation and its rewards. Where nothing generates, all calls, whose loss is then only evaluated."""
    if not (generator := dataflow.generator):
        return list(dataflow.calls)
    readers = (call for call in dataflow.calls if call.verb == "infer" and call.tokens == generator.tokens)
    return [generator, *(call for call in readers if call.outputs[0].extent == "sample")]


def validation_of(plan: Plan) -> tuple[Instruction, ...]:
    """The body without the other calls, and with nothing ahead or fused.

    A model that takes part moves its weights as always, and so leaves them as a step does.
    """
    dataflow = replace(plan.job.dataflow, staleness=0)
    program = lower(dataflow, {name: placement.unfused() for name, placement in plan.calls.items()}, plan.order)
    calls = validated_calls(dataflow)

    def takes_part(instruction: Instruction) -> bool:
        if isinstance(instruction, Move):
            return instruction.producer in calls and instruction.consumer in calls
        if call := getattr(instruction, "call", None):
            return call in calls
        copy = getattr(instruction, "copy", None) or vars(instruction)["source"]
        return any(call.model == copy.model for call in calls)

    return tuple(filter(takes_part, program.body))
