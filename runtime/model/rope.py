"""Computes rotary position embeddings at arbitrary positions. Megatron's assume that each sequence starts its row."""

import math
from typing import Any

import torch
from torch import Tensor

from realplan.runtime.kernels.interface import Rotation


def frequencies(head_dim: int, settings: dict[str, Any]) -> Tensor:
    """Return the radians a position, for each pair of channels."""
    plain: Tensor = 1.0 / settings["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    if settings["rope_type"] == "default":
        return plain
    slowed: Tensor = plain / settings["factor"]
    if settings["rope_type"] == "linear":
        return slowed
    # Llama 3 slows only the channels that turn few times over the original context.
    turns = plain * settings["original_max_position_embeddings"] / (2 * math.pi)
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))


def rotation_at(positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Rotation:
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))
