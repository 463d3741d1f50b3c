"""States what a train call needs from an algorithm. Masked tokens and samples without a reward never reach it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor

from realplan.planner.spec.algorithm import Aggregation, Algorithm
from realplan.planner.spec.dataflow import Key
from realplan.runtime.samples.sample import Sample

T = TypeVar("T")

# One sample's tensors by name: first its inputs, and then the targets that the loss compares with.
Fields = dict[str, Tensor]
# Each term is [response tokens]. "loss" is minimised, and all are reported.
Terms = dict[str, Tensor]


@dataclass(frozen=True)
class ReplicaSamples:
    """Holds one replica's samples of a step, and its view of the others'. All replicas must look equally often."""

    samples: Sequence[Sample]
    inputs: Sequence[Fields]
    keys: Sequence[Key]
    # All the step's samples, in the order of their ids.
    everyone: Sequence[Sample]
    sum_over_replicas: Callable[[Tensor], Tensor]

    @cached_property
    def unscored(self) -> set[int]:
        """Return the ids of all replicas' samples that have NaN for a reward, because its function gave none."""
        ids = set()
        for key in (key for key in self.keys if key.extent == "sample"):
            rewards = torch.cat(self.gather([inputs[key.name] for inputs in self.inputs], key))
            ids |= {sample.id for sample in compress(self.everyone, rewards.isnan().tolist())}
        return ids

    def scored(self) -> "ReplicaSamples":
        """Return the step as if only the samples with all their rewards had been drawn."""
        is_scored = [sample.id not in self.unscored for sample in self.samples]
        return replace(
            self,
            samples=list(compress(self.samples, is_scored)),
            inputs=list(compress(self.inputs, is_scored)),
            everyone=[sample for sample in self.everyone if sample.id not in self.unscored],
        )

    def token_mean(self, parts: Sequence[Tensor]) -> float:
        """Return the mean over all replicas of tensors that are [response tokens], one for each sample."""
        total = torch.tensor([sum(float(part.sum()) for part in parts)], dtype=torch.float64)
        return float(self.sum_over_replicas(total)) / sum(sample.trained_tokens for sample in self.everyone)

    def gather(self, parts: Sequence[Tensor], key: Key) -> list[Tensor]:
        """Return all samples' tensors in fp64, given one of this key's extent for each of this replica's."""
        sizes = [
            sample.trained_tokens if key.extent == "response" else sample.values_of(key) for sample in self.everyone
        ]
        whole = torch.zeros(sum(sizes), dtype=torch.float64)
        for place, part in zip(self.select(whole.split(sizes)), parts, strict=True):
            place.copy_(part)
        return list(self.sum_over_replicas(whole).split(sizes))

    def select(self, of_everyone: Iterable[T]) -> list[T]:
        """Return this replica's items, of one item for each of the step's samples."""
        by_id = {sample.id: item for sample, item in zip(self.everyone, of_everyone, strict=True)}
        return [by_id[sample.id] for sample in self.samples]


@dataclass(frozen=True)
class Packed:
    """Holds a micro-batch's response tokens, end to end."""

    # Log-probabilities, or a critic's values. Gradients flow through these.
    predictions: Tensor
    lengths: Sequence[int]
    targets: Sequence[Fields]
    # Of the policy, at each token. A critic has none.
    entropy: Tensor | None = None

    def __getitem__(self, name: str) -> Tensor:
        """Return a target for each token. A sample's single number stands for all its tokens."""
        parts = [targets[name].expand(length) for targets, length in zip(self.targets, self.lengths, strict=True)]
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


def inputs_as_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[Sequence[Fields], dict[str, float]]:
    return replica.inputs, {}


@dataclass(frozen=True)
class Loss:
    evaluate: Callable[[Algorithm, Packed], Terms]
    # Once a step, before any update: the targets of this replica's samples, and statistics of the whole step.
    prepare: Callable[[Algorithm, ReplicaSamples], tuple[Sequence[Fields], dict[str, float]]] = inputs_as_targets
    # For a loss that the job's `loss_aggregation` does not apply to.
    aggregation: Aggregation | None = None
    # `evaluate` differentiates the entropy, whatever `entropy_coef` is.
    uses_entropy: bool = False
    # `prepare` gets the samples without a reward too, and deals with their NaN.
    prepares_unscored: bool = False
