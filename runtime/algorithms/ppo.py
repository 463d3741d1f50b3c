"""Implements PPO: KL-shaped rewards, generalised advantage estimation, and a clipped value loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.builtin_dataflows import REWARD, VALUES
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples, Terms
from realplan.runtime.algorithms.policy_loss import penalty_statistics, policy_loss, rollout_kl


def advantages_of(rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, gae_lambda: float) -> list[Tensor]:
    """Return generalised advantage estimates.

    Each tensor is [response tokens] of one sample. The value after a response's end is 0.
    """
    if not rewards:
        return []
    padded = pad_sequence(list(values))
    advantages = pad_sequence(list(rewards)) - padded
    advantages[:-1] += gamma * padded[1:]
    for position in reversed(range(len(advantages) - 1)):
        advantages[position] += gamma * gae_lambda * advantages[position + 1]
    return [advantages[: len(reward), column] for column, reward in enumerate(rewards)]


def _advantages(algorithm: Algorithm, samples: Sequence[Fields]) -> list[Tensor]:
    rewards = [-algorithm.kl_coef * rollout_kl(algorithm, sample) for sample in samples]
    for reward, sample in zip(rewards, samples, strict=True):
        reward[-1] += sample[REWARD.name][0]
    values = [sample[VALUES.name].double() for sample in samples]
    return advantages_of(rewards, values, algorithm.gamma, algorithm.gae_lambda)


def _policy_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    """Return each sample's advantages, whitened over all response tokens of the step."""
    advantages = _advantages(algorithm, replica.inputs)
    mean = replica.token_mean(advantages)
    variance = replica.token_mean([(advantage - mean).square() for advantage in advantages])
    targets = [
        sample | {"advantages": (advantage - mean) / (variance + 1e-8) ** 0.5}
        for advantage, sample in zip(advantages, replica.inputs, strict=True)
    ]
    return targets, penalty_statistics(algorithm, replica)


def _value_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    targets = [
        sample | {"returns": advantage + sample[VALUES.name]}
        for advantage, sample in zip(_advantages(algorithm, replica.inputs), replica.inputs, strict=True)
    ]
    return targets, {"returns/mean": replica.token_mean([sample["returns"] for sample in targets])}


def _value_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    values, old, returns = packed.predictions, packed[VALUES.name], packed["returns"]
    free = (values - returns).square()
    clipped = (values.clamp(old - algorithm.value_clip, old + algorithm.value_clip) - returns).square()
    return {"loss": torch.maximum(free, clipped) / 2, "vf_clipfrac": clipped > free, "vpred_mean": values}


POLICY = Loss(policy_loss, _policy_targets)
VALUE = Loss(_value_loss, _value_targets)
