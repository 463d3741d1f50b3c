"""What a run does, in order: each step's phases, and the instructions of each."""

from realplan.planner.program.instructions import Instruction, Move, Program
from realplan.planner.spec.dataflow import Call, Dataflow
from realplan.planner.spec.job import Job
from realplan.runtime.messages import Phase


def phases_of_step(job: Job, step: int, is_last: bool, held_out_rows: int) -> list[Phase]:
    """Saving comes first, so that a validation that fails loses no training."""

    def is_due(every: int | None) -> bool:
        return is_last or (every is not None and step % every == 0)

    phases = [Phase("body", step)]
    if job.dataflow.trainer("actor") and is_due(job.training.save_actor_every):
        phases.append(Phase("saving", step))
    if job.validation and is_due(job.validation.every):
        phases += [Phase("validation", step, batch) for batch in range(-(-held_out_rows // job.batch.prompts))]
    return phases


def validated_calls(dataflow: Dataflow) -> list[Call]:
    """Generation and its rewards. Where nothing generates, all calls, whose loss is then only evaluated."""
    if not (generator := dataflow.generator):
        return list(dataflow.calls)
    readers = (call for call in dataflow.calls if call.verb == "infer" and call.tokens == generator.tokens)
    return [generator, *(call for call in readers if call.outputs[0].extent == "sample")]


def validation_of(program: Program, dataflow: Dataflow) -> tuple[Instruction, ...]:
    """The body without the other calls. A model that takes part moves its weights as always, and so leaves them so."""
    calls = validated_calls(dataflow)

    def takes_part(instruction: Instruction) -> bool:
        if isinstance(instruction, Move):
            return instruction.producer in calls and instruction.consumer in calls
        if call := getattr(instruction, "call", None):
            return call in calls
        copy = getattr(instruction, "copy", None) or vars(instruction)["source"]
        return any(call.model == copy.model for call in calls)

    return tuple(filter(takes_part, program.body))
