"""What a train call needs from an algorithm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from realplan.planner.spec.algorithm import Algorithm

# One sample's inputs, by key.
Experience = dict[str, Tensor]
# What the loss compares with, one number for each response token.
Targets = dict[str, Tensor]
# Sums a tensor over all replicas. Every replica must call it equally often.
SumOverReplicas = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Loss:
    # Once a step: this replica's samples become their targets, and statistics of the whole batch.
    prepare: Callable[[Algorithm, Sequence[Experience], SumOverReplicas], tuple[list[Targets], dict[str, float]]]
    # For a micro-batch: predictions and targets, each [response tokens], become the terms, of the same size.
    evaluate: Callable[[Algorithm, Tensor, Targets], dict[str, Tensor]]
    # "loss" is minimised, and all are reported as means over tokens.
    terms: tuple[str, ...]
