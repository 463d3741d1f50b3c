"""Implements GRPO, RLOO and ReMax, where a response's advantage is its reward above a baseline for its prompt."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.builtin_dataflows import GREEDY_REWARD, REFERENCE_LOGPROBS, REWARD
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples, Terms
from realplan.runtime.algorithms.policy_loss import kl_estimate, penalty_statistics, policy_loss, rollout_kl

# As in verl.
_STD_EPSILON = 1e-6


def _by_group(replica: ReplicaSamples, rewards: list[Tensor]) -> Sequence[Tensor]:
    """Return the rewards of each of the step's groups. Groups differ in size where samples have no reward."""
    sizes = Counter(sample.group for sample in replica.everyone)
    return torch.split(torch.cat(replica.gather(rewards, REWARD)), list(sizes.values()))


def _with_advantages(replica: ReplicaSamples, by_group: list[Tensor]) -> list[Fields]:
    advantages = replica.select(torch.cat(by_group))
    return [inputs | {"advantages": advantage} for inputs, advantage in zip(replica.inputs, advantages, strict=True)]


def _penalised_reward(algorithm: Algorithm, sample: Fields) -> Tensor:
    return sample[REWARD.name].double() - algorithm.kl_coef * rollout_kl(algorithm, sample).sum()


def _grpo_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    groups = _by_group(replica, [inputs[REWARD.name] for inputs in replica.inputs])
    spreads = [float(rewards.std()) if len(rewards) > 1 else 0.0 for rewards in groups]
    advantages = [
        (rewards - rewards.mean()) / (spread + _STD_EPSILON if algorithm.scale_advantages else 1)
        for rewards, spread in zip(groups, spreads, strict=True)
    ]
    return _with_advantages(replica, advantages), {"frac_reward_zero_std": spreads.count(0) / len(spreads)}


def _grpo_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    terms = policy_loss(algorithm, packed)
    if not algorithm.kl_coef:
        return terms
    kl = kl_estimate(algorithm, packed.predictions, packed[REFERENCE_LOGPROBS.name])
    return terms | {"loss": terms["loss"] + algorithm.kl_coef * kl, "kl_loss": kl}


def _rloo_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    groups = _by_group(replica, [_penalised_reward(algorithm, inputs) for inputs in replica.inputs])
    # A reward is above the mean of the n - 1 others by n / (n - 1) times as much as above the mean of all.
    advantages = [(rewards - rewards.mean()) * len(rewards) / max(len(rewards) - 1, 1) for rewards in groups]
    return _with_advantages(replica, advantages), penalty_statistics(algorithm, replica)


def _remax_targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[list[Fields], dict[str, float]]:
    targets = [
        inputs | {"advantages": _penalised_reward(algorithm, inputs) - inputs[GREEDY_REWARD.name]}
        for inputs in replica.inputs
    ]
    return targets, penalty_statistics(algorithm, replica)


GRPO = Loss(_grpo_loss, _grpo_targets)
RLOO = Loss(policy_loss, _rloo_targets)
REMAX = Loss(policy_loss, _remax_targets)
