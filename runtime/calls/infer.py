"""An infer call: log-probabilities, values or a score for each sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.runtime.calls.passes import Readout, run_passes
from realplan.runtime.model.gpt import Model
from realplan.runtime.packing import MicroBatch
from realplan.runtime.store import Columns


@torch.no_grad()
def infer(model: Model, run: Run, micro_batches: Sequence[MicroBatch], inputs: Columns, temperature: float) -> Columns:
    (key,) = run.call.outputs
    column: dict[int, Tensor] = {}

    def finish(readout: Readout) -> Tensor:
        values = readout.per_sample() if key.extent == "sample" else readout.per_response_token(temperature)
        parts = values.cpu().split([sample.values_of(key) for sample in readout.samples])
        column.update(zip((sample.id for sample in readout.samples), parts, strict=True))
        return values

    run_passes(model, run, micro_batches, inputs.get(run.call.inputs[0].name, {}), finish)
    return {key.name: column}
