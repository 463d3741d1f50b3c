"""Lowers the instructions that evaluate a model on held-out data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from realplan.planner.program.instructions import Instruction
from realplan.planner.program.lowering import lower
from realplan.planner.spec.dataflow import Call, Dataflow
from realplan.planner.spec.placement import Placement


def validation_of(
    dataflow: Dataflow, placements: Mapping[str, Placement], order: Sequence[str]
) -> tuple[Instruction, ...]:
    """Return a step's body without the calls that validation skips, and with nothing ahead or fused.

    A model that takes part moves its weights as always, and so leaves them as a step does.
    """
    dataflow = replace(dataflow, staleness=0)
    program = lower(dataflow, {name: placement.unfused() for name, placement in placements.items()}, order)
    calls = _validated_calls(dataflow)
    models = {call.model for call in calls}

    def takes_part(instruction: Instruction) -> bool:
        if instruction.calls:
            return all(call in calls for call in instruction.calls)
        return all(copy.model in models for copy in instruction.copies)

    return tuple(filter(takes_part, program.body))


def _validated_calls(dataflow: Dataflow) -> list[Call]:
    """Return generation and its rewards. Where nothing generates, all calls run, and the loss is only evaluated."""
    if not (generator := dataflow.generator):
        return list(dataflow.calls)
    readers = (call for call in dataflow.calls if call.verb == "infer" and call.tokens == generator.tokens)
    return [generator, *(call for call in readers if call.outputs[0].extent == "sample")]
