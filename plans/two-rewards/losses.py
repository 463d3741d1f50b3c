"""PPO on a weighted sum of two rewards."""

import torch
from torch import Tensor

Sample = dict[str, Tensor]

SAFETY_WEIGHT = 0.5
KL_COEF = 0.05
GAE_LAMBDA = 0.95
CLIP = 0.2
VALUE_CLIP = 0.5


def add_advantages(samples: list[Sample]) -> list[Sample]:
    """Called once a step, with all its samples."""
    for sample in samples:
        values = sample["values"]
        rewards = -KL_COEF * (sample["logprobs"] - sample["reference_logprobs"])
        rewards[-1:] += sample["reward"] + SAFETY_WEIGHT * sample["safety"]
        errors = (rewards - values + torch.cat([values[1:], torch.zeros(1)])).tolist()
        for position in reversed(range(len(errors) - 1)):
            errors[position] += GAE_LAMBDA * errors[position + 1]
        sample["advantages"] = torch.tensor(errors)
        sample["returns"] = sample["advantages"] + values
    std, mean = torch.std_mean(torch.cat([sample["advantages"] for sample in samples]), correction=0)
    for sample in samples:
        sample["advantages"] = (sample["advantages"] - mean) / (std + 1e-8)
    return samples


def policy_loss(logprobs: Tensor, sample: Sample) -> dict[str, Tensor]:
    ratio = (logprobs - sample["logprobs"]).exp()
    free, clipped = -sample["advantages"] * ratio, -sample["advantages"] * ratio.clamp(1 - CLIP, 1 + CLIP)
    return {"loss": torch.maximum(free, clipped), "pg_clipfrac": clipped > free}


def value_loss(values: Tensor, sample: Sample) -> Tensor:
    clipped = values.clamp(sample["values"] - VALUE_CLIP, sample["values"] + VALUE_CLIP)
    return torch.maximum((values - sample["returns"]).square(), (clipped - sample["returns"]).square()) / 2
