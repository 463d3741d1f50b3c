"""Runs an infer call, which gives log-probabilities, values or a score for each sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.passes.micro_batch import Readout, run_passes
from realplan.runtime.samples.assignment import MicroBatch
from realplan.runtime.samples.packing import micro_batches, padded
from realplan.runtime.samples.sample import FILLER, Sample
from realplan.runtime.samples.tensors import SampleTensors, with_filler


@torch.no_grad()
def infer(
    model: ModelShard, run: Run, batches: Sequence[MicroBatch], inputs: SampleTensors, temperature: float
) -> SampleTensors:
    (key,) = run.call.outputs
    column: dict[int, Tensor] = {}

    def finish(readout: Readout) -> Tensor:
        values = readout.per_sample() if key.extent == "sample" else readout.per_response_token(temperature)[0]
        parts = values.cpu().split([sample.values_of(key) for sample in readout.samples])
        column.update(zip((sample.id for sample in readout.samples), parts, strict=True))
        return values

    run_passes(model, run, batches, with_filler(inputs, run.call.tokens), finish)
    column.pop(FILLER.id, None)
    return {key.name: column}


def repack(model: ModelShard, run: Run, samples: Sequence[Sample]) -> list[MicroBatch]:
    """Return micro-batches for a replica's samples whose lengths the controller did not know."""
    batches = micro_batches([[sample] for sample in samples], run.options)
    if run.layout.ep == 1:
        return batches
    return padded(batches, *model.device.largest([len(batches)], model.groups.dp))
