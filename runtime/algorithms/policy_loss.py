"""Computes what the policy-gradient algorithms share: KL estimates, and the policy's loss."""

import torch
from torch import Tensor

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.builtin_dataflows import LOGPROBS, REFERENCE_LOGPROBS
from realplan.planner.spec.dataflow import RECOMPUTED_LOGPROBS
from realplan.runtime.algorithms.loss import Fields, Packed, ReplicaSamples, Terms

# Keeps an exponential finite where the policy has moved very far on one token. verl uses the same bound.
_MAX_LOG_RATIO = 20.0


def kl_estimate(algorithm: Algorithm, logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Estimate KL(policy || reference) on tokens drawn from the policy, by one of Schulman's three estimators."""
    log_ratio = logprobs - reference_logprobs
    if algorithm.kl_estimator == "k1":
        return log_ratio
    if algorithm.kl_estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(min=-_MAX_LOG_RATIO)
    k3 = torch.expm1(-log_ratio) + log_ratio
    return k3.clamp(max=algorithm.kl_clamp) if algorithm.kl_clamp else k3


def rollout_kl(algorithm: Algorithm, sample: Fields) -> Tensor:
    """Estimate the KL at each response token, under the weights that drew it.

    It is 0 where the job has no reference.
    """
    logprobs = sample[LOGPROBS.name].double()
    return kl_estimate(algorithm, logprobs, sample.get(REFERENCE_LOGPROBS.name, logprobs))


def penalty_statistics(algorithm: Algorithm, replica: ReplicaSamples) -> dict[str, float]:
    if not algorithm.kl_coef:
        return {}
    return {"reward_kl_penalty": replica.token_mean([rollout_kl(algorithm, inputs) for inputs in replica.inputs])}


def policy_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    """Return the policy-gradient loss with its entropy bonus. It needs the targets `advantages` and `logprobs`.

    With recomputed log-probabilities, the ratio is taken against the weights that began the step, and each token
    counts by how much likelier those make it than the generator did. This is the decoupled objective of Hilton et al.
    and AReaL.
    """
    start = drawn = packed[LOGPROBS.name]
    advantages, terms = packed["advantages"], {}
    if RECOMPUTED_LOGPROBS.name in packed.targets[0]:
        start = packed[RECOMPUTED_LOGPROBS.name]
        weight, terms["staleness_kl"] = _ratio(start - drawn), drawn - start
        if cap := algorithm.importance_cap:
            weight, terms["importance_capfrac"] = weight.clamp(max=cap), weight > cap
        advantages = advantages * weight
    log_ratio = packed.predictions - start
    ratio = _ratio(packed.spread(packed.means(log_ratio)) if algorithm.importance_ratio == "sequence" else log_ratio)
    clipped_ratio = ratio.clamp(1 - algorithm.clip_low, 1 + algorithm.clip_high)
    if algorithm.policy_loss == "cispo":
        terms |= _cispo_loss(advantages, ratio, clipped_ratio, packed.predictions)
    else:
        terms |= _clipped_loss(advantages, ratio, clipped_ratio, algorithm.dual_clip)
    if algorithm.entropy_coef:
        assert packed.entropy is not None
        terms["loss"] = terms["loss"] - algorithm.entropy_coef * packed.entropy
    return terms | {"ppo_kl": -log_ratio}


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _clipped_loss(advantages: Tensor, ratio: Tensor, clipped_ratio: Tensor, dual_clip: float | None) -> Terms:
    """Return PPO's loss. The dual clip of Ye et al. also bounds the ratio where the advantage is negative."""
    free, clipped = -advantages * ratio, -advantages * clipped_ratio
    loss, terms = torch.maximum(free, clipped), {"pg_clipfrac": clipped > free}
    if dual_clip:
        is_bounded = terms["pg_clipfrac_lower"] = (advantages < 0) & (ratio > dual_clip)
        loss = torch.where(is_bounded, -advantages * dual_clip, loss)
    return terms | {"loss": loss}


def _cispo_loss(advantages: Tensor, ratio: Tensor, clipped_ratio: Tensor, logprobs: Tensor) -> Terms:
    """Return MiniMax-M1's loss, where the clipped ratio is a constant weight, so that no token loses its gradient."""
    return {"loss": -clipped_ratio.detach() * advantages * logprobs, "pg_clipfrac": clipped_ratio != ratio}
