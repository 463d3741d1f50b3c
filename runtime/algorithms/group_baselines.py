"""Implements GRPO, RLOO and ReMax, where a response's advantage is its reward above a baseline for its prompt."""

import torch
from torch import Tensor

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.builtin_dataflows import GREEDY_REWARD, REFERENCE_LOGPROBS, REWARD
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples, Terms
from realplan.runtime.algorithms.policy_loss import clipped_loss, kl_estimate, penalty_statistics, rollout_kl

# As in verl.
_STD_EPSILON = 1e-6


def _by_group(replica: ReplicaSamples, rewards: list[Tensor]) -> Tensor:
    """Return the whole step's rewards as [prompts, samples of a prompt]."""
    return torch.cat(replica.gather(rewards, REWARD)).view(len({sample.group for sample in replica.everyone}), -1)


def _with_advantages(replica: ReplicaSamples, by_group: Tensor) -> list[Fields]:
    advantages = replica.select(by_group.flatten())
    return [inputs | {"advantages": advantage} for inputs, advantage in zip(replica.inputs, advantages, strict=True)]


def _penalised_reward(algorithm: Algorithm, sample: Fields) -> Tensor:
    return sample[REWARD.name].double() - algorithm.kl_coef * rollout_kl(algorithm, sample).sum()


def _grpo_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    rewards = _by_group(replica, [inputs[REWARD.name] for inputs in replica.inputs])
    spread = rewards.std(dim=1, keepdim=True)
    advantages = rewards - rewards.mean(dim=1, keepdim=True)
    if algorithm.scale_advantages:
        advantages /= spread + _STD_EPSILON
    return _with_advantages(replica, advantages), {"frac_reward_zero_std": float((spread == 0).double().mean())}


def _grpo_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    terms = clipped_loss(algorithm, packed)
    if not algorithm.kl_coef:
        return terms
    kl = kl_estimate(packed.predictions, packed[REFERENCE_LOGPROBS.name], algorithm.kl_estimator)
    return terms | {"loss": terms["loss"] + algorithm.kl_coef * kl, "kl_loss": kl}


def _rloo_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    rewards = _by_group(replica, [_penalised_reward(algorithm, inputs) for inputs in replica.inputs])
    others = (rewards.sum(dim=1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    return _with_advantages(replica, rewards - others), penalty_statistics(algorithm, replica)


def _remax_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    targets = [
        inputs | {"advantages": _penalised_reward(algorithm, inputs) - inputs[GREEDY_REWARD.name]}
        for inputs in replica.inputs
    ]
    return targets, penalty_statistics(algorithm, replica)


GRPO = Loss(_grpo_loss, _grpo_targets)
RLOO = Loss(clipped_loss, _rloo_targets)
REMAX = Loss(clipped_loss, _remax_targets)
