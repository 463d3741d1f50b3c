"""PPO: KL-shaped rewards, generalised advantage estimation, and clipped policy and value losses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from realplan.planner.spec.algorithm import Algorithm, KlEstimator
from realplan.planner.spec.dataflows import LOGPROBS, REFERENCE_LOGPROBS, REWARD, VALUES
from realplan.runtime.algorithms.loss import Experience, Loss, SumOverReplicas, Targets


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Schulman's three estimators of KL(policy || reference), for tokens drawn from the policy."""
    log_ratio = logprobs - reference_logprobs
    if estimator == "k1":
        return log_ratio
    return log_ratio.square() / 2 if estimator == "k2" else torch.expm1(-log_ratio) + log_ratio


def advantages_of(rewards: Sequence[Tensor], values: Sequence[Tensor], gamma: float, gae_lambda: float) -> list[Tensor]:
    """Each tensor is [response tokens] of one sample. The value after a response's end is 0."""
    if not rewards:
        return []
    padded = pad_sequence(list(values))
    advantages = pad_sequence(list(rewards)) - padded
    advantages[:-1] += gamma * padded[1:]
    for position in reversed(range(len(advantages) - 1)):
        advantages[position] += gamma * gae_lambda * advantages[position + 1]
    return [advantages[: len(own), column] for column, own in enumerate(rewards)]


def _kl(algorithm: Algorithm, sample: Experience) -> Tensor:
    logprobs = sample[LOGPROBS.name].double()
    return kl_estimate(logprobs, sample.get(REFERENCE_LOGPROBS.name, logprobs), algorithm.kl_estimator)


def _advantages(algorithm: Algorithm, samples: Sequence[Experience]) -> list[Tensor]:
    rewards = [-algorithm.kl_coef * _kl(algorithm, sample) for sample in samples]
    for reward, sample in zip(rewards, samples, strict=True):
        reward[-1] += sample[REWARD.name][0]
    values = [sample[VALUES.name].double() for sample in samples]
    return advantages_of(rewards, values, algorithm.gamma, algorithm.gae_lambda)


def _token_mean(parts: Sequence[Tensor], sum_over_replicas: SumOverReplicas) -> float:
    own = torch.tensor([sum(float(part.sum()) for part in parts), sum(map(len, parts))], dtype=torch.float64)
    total, tokens = sum_over_replicas(own).tolist()
    return float(total / tokens)


def _policy_targets(
    algorithm: Algorithm, samples: Sequence[Experience], sum_over_replicas: SumOverReplicas
) -> tuple[list[Targets], dict[str, float]]:
    """Advantages are whitened over all response tokens of the step."""
    advantages = _advantages(algorithm, samples)
    mean = _token_mean(advantages, sum_over_replicas)
    variance = _token_mean([(own - mean).square() for own in advantages], sum_over_replicas)
    targets = [
        {"advantages": (own - mean) / (variance + 1e-8) ** 0.5, "old_logprobs": sample[LOGPROBS.name]}
        for own, sample in zip(advantages, samples, strict=True)
    ]
    if not algorithm.kl_coef:
        return targets, {}
    return targets, {"reward_kl_penalty": _token_mean([_kl(algorithm, own) for own in samples], sum_over_replicas)}


def _policy_loss(algorithm: Algorithm, logprobs: Tensor, targets: Targets) -> dict[str, Tensor]:
    log_ratio = logprobs - targets["old_logprobs"]
    ratio = log_ratio.exp()
    free = -targets["advantages"] * ratio
    clipped = -targets["advantages"] * ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    return {"loss": torch.maximum(free, clipped), "pg_clipfrac": clipped > free, "ppo_kl": -log_ratio}


def _value_targets(
    algorithm: Algorithm, samples: Sequence[Experience], sum_over_replicas: SumOverReplicas
) -> tuple[list[Targets], dict[str, float]]:
    targets = [
        {"returns": own + sample[VALUES.name], "old_values": sample[VALUES.name]}
        for own, sample in zip(_advantages(algorithm, samples), samples, strict=True)
    ]
    return targets, {"returns/mean": _token_mean([own["returns"] for own in targets], sum_over_replicas)}


def _value_loss(algorithm: Algorithm, values: Tensor, targets: Targets) -> dict[str, Tensor]:
    old, returns = targets["old_values"], targets["returns"]
    free = (values - returns).square()
    clipped = (values.clamp(old - algorithm.value_clip, old + algorithm.value_clip) - returns).square()
    return {"loss": torch.maximum(free, clipped) / 2, "vf_clipfrac": clipped > free, "vpred_mean": values}


POLICY = Loss(_policy_targets, _policy_loss, ("loss", "pg_clipfrac", "ppo_kl"))
VALUE = Loss(_value_targets, _value_loss, ("loss", "vf_clipfrac", "vpred_mean"))
