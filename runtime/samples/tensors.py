"""Holds the tensors of samples, which wait in host memory between calls."""

import torch
from torch import Tensor

from realplan.planner.spec.dataflow import Key
from realplan.runtime.samples.sample import FILLER, Sample

# For each key's name, each sample's tensor by its id.
SampleTensors = dict[str, dict[int, Tensor]]


def dtype_of(key: Key) -> torch.dtype:
    return torch.int32 if key.extent == "sequence" else torch.float32


def with_filler(columns: SampleTensors, tokens: Key) -> dict[int, Tensor]:
    """Return the sequences that a replica's micro-batches name."""
    return {**columns.get(tokens.name, {}), FILLER.id: torch.zeros(FILLER.tokens, dtype=dtype_of(tokens))}


def trained_part(sample: Sample, per_response_token: Tensor) -> Tensor:
    """Return the values of those response tokens that the sample's loss mask lets a loss see."""
    if not sample.untrained:
        return per_response_token
    mask = torch.ones(sample.response_tokens, dtype=torch.bool)
    for span in sample.untrained:
        mask[span.start : span.stop] = False
    return per_response_token[mask]
