"""Computes what the policy-gradient algorithms share: KL estimates, and the clipped loss."""

import torch
from torch import Tensor

from realplan.planner.spec.algorithm import Algorithm, KlEstimator
from realplan.planner.spec.builtin_dataflows import LOGPROBS, REFERENCE_LOGPROBS
from realplan.planner.spec.dataflow import RECOMPUTED_LOGPROBS
from realplan.runtime.algorithms.loss import Fields, Packed, ReplicaSamples, Terms

# Keeps an exponential finite where the policy has moved very far on one token. verl uses the same bound.
_MAX_LOG_RATIO = 20.0


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimate KL(policy || reference) on tokens drawn from the policy, by one of Schulman's three estimators."""
    log_ratio = logprobs - reference_logprobs
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(min=-_MAX_LOG_RATIO)
    return torch.expm1(-log_ratio) + log_ratio


def rollout_kl(algorithm: Algorithm, sample: Fields) -> Tensor:
    """Estimate the KL at each response token, under the weights that drew it.

    It is 0 where the job has no reference.
    """
    logprobs = sample[LOGPROBS.name].double()
    return kl_estimate(logprobs, sample.get(REFERENCE_LOGPROBS.name, logprobs), algorithm.kl_estimator)


def penalty_statistics(algorithm: Algorithm, replica: ReplicaSamples) -> dict[str, float]:
    if not algorithm.kl_coef:
        return {}
    return {"reward_kl_penalty": replica.token_mean([rollout_kl(algorithm, inputs) for inputs in replica.inputs])}


def clipped_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    """Return PPO's clipped loss, which needs the targets `advantages` and `logprobs`.

    Where older weights drew the tokens, the ratio is clipped against the weights that began the step, and each token
    counts by how much likelier those make it. This is the decoupled objective of Hilton et al. and AReaL.
    """
    start = drawn = packed[LOGPROBS.name]
    advantages, staleness = packed["advantages"], {}
    if RECOMPUTED_LOGPROBS.name in packed.targets[0]:
        start = packed[RECOMPUTED_LOGPROBS.name]
        advantages = advantages * (start - drawn).clamp(max=_MAX_LOG_RATIO).exp()
        staleness = {"staleness_kl": drawn - start}
    log_ratio = packed.predictions - start
    compared = packed.spread(packed.means(log_ratio)) if algorithm.importance_ratio == "sequence" else log_ratio
    ratio = compared.clamp(max=_MAX_LOG_RATIO).exp()
    free = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    return {"loss": torch.maximum(free, clipped), "pg_clipfrac": clipped > free, "ppo_kl": -log_ratio} | staleness
