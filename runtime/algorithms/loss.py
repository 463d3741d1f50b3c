"""What a train call needs from an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from realplan.planner.spec.algorithm import Aggregation, Algorithm
from realplan.planner.spec.dataflow import Key
from realplan.runtime.samples.sample import Sample

# One sample's tensors by name: first its inputs, and then the targets that the loss compares with.
Fields = dict[str, Tensor]
# Each term is [response tokens]. "loss" is minimised, and all are reported.
Terms = dict[str, Tensor]


@dataclass(frozen=True)
class ReplicaSamples:
    """One replica's samples of a step, and its view of the others'. All replicas must look equally often."""

    samples: Sequence[Sample]
    inputs: Sequence[Fields]
    keys: Sequence[Key]
    # All the step's samples. Each prompt has `group` consecutive ones.
    everyone: Sequence[Sample]
    group: int
    sum_over_replicas: Callable[[Tensor], Tensor]

    def token_mean(self, parts: Sequence[Tensor]) -> float:
        """The mean over all replicas of tensors that are [response tokens], one for each sample."""
        own = torch.tensor([sum(float(part.sum()) for part in parts)], dtype=torch.float64)
        return float(self.sum_over_replicas(own)) / sum(sample.response_tokens for sample in self.everyone)

    def gather(self, parts: Sequence[Tensor], key: Key) -> list[Tensor]:
        """From a tensor of this key's extent for each own sample, those of all samples, in fp64."""
        sizes = [sample.values_of(key) for sample in self.everyone]
        whole = torch.zeros(sum(sizes), dtype=torch.float64)
        places = whole.split(sizes)
        for sample, part in zip(self.samples, parts, strict=True):
            places[sample.id].copy_(part)
        return list(self.sum_over_replicas(whole).split(sizes))


@dataclass(frozen=True)
class Packed:
    """A micro-batch's response tokens, end to end."""

    # Log-probabilities, or a critic's values. Gradients flow through these.
    predictions: Tensor
    lengths: Sequence[int]
    targets: Sequence[Fields]

    def __getitem__(self, name: str) -> Tensor:
        """A target for each token. A sample's single number stands for all its tokens."""
        parts = [own[name].expand(length) for own, length in zip(self.targets, self.lengths, strict=True)]
        return torch.cat(parts).to(self.predictions)

    def sums(self, per_token: Tensor) -> Tensor:
        return torch.segment_reduce(per_token, "sum", lengths=self._lengths, unsafe=True)

    def means(self, per_token: Tensor) -> Tensor:
        return self.sums(per_token) / self._lengths

    def spread(self, per_sequence: Tensor) -> Tensor:
        return per_sequence.repeat_interleave(self._lengths, output_size=len(self.predictions))

    @cached_property
    def _lengths(self) -> Tensor:
        return torch.tensor(self.lengths, device=self.predictions.device)


def inputs_as_targets(algorithm: Algorithm, share: ReplicaSamples) -> tuple[Sequence[Fields], dict[str, float]]:
    return share.inputs, {}


@dataclass(frozen=True)
class Loss:
    evaluate: Callable[[Algorithm, Packed], Terms]
    # Once a step, before any update: the targets of each own sample, and statistics of the whole step.
    prepare: Callable[[Algorithm, ReplicaSamples], tuple[Sequence[Fields], dict[str, float]]] = inputs_as_targets
    # For a loss that the job's `loss_aggregation` does not apply to.
    aggregation: Aggregation | None = None
