"""Computes rotary position embeddings at arbitrary positions. Megatron's assume that each sequence starts its row."""

import math

import torch
from torch import Tensor

from realplan.runtime.data.rope_settings import Rope
from realplan.runtime.kernels.interface import Rotation


class RotaryEmbedding:
    def __init__(self, rope: Rope, head_dim: int, place: torch.device, score_scale: float = 1.0) -> None:
        """Prepare the frequencies. Attention's scores get a `score_scale` for free, half from q and half from k."""
        assert score_scale == 1 or rope.channels(head_dim) == head_dim
        self._frequencies = _frequencies(rope, rope.channels(head_dim)).to(place)
        self._magnitude = rope.magnitude * math.sqrt(score_scale)

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, None, None] * self._frequencies
        cos, sin = self._scaled(angles.cos()).to(dtype), self._scaled(angles.sin()).to(dtype)
        return Rotation(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self._magnitude == 1 else values.mul_(self._magnitude)


def _frequencies(rope: Rope, channels: int) -> Tensor:
    """Return the radians a position, for each pair of channels."""
    plain: Tensor = 1.0 / rope.rope_theta ** (torch.arange(0, channels, 2) / channels)
    if rope.rope_type == "default":
        return plain
    slowed = plain / rope.factor
    if rope.rope_type == "linear":
        return slowed
    # Llama 3 and YaRN slow only the channels that turn few times over the original context.
    if rope.rope_type == "yarn":
        first, last = _yarn_ramp(rope, channels)
        return torch.lerp(plain, slowed, ((torch.arange(len(plain)) - first) / (last - first or 1e-3)).clamp(0, 1))
    turns = plain * rope.original_max_position_embeddings / (2 * math.pi)
    low, high = rope.low_freq_factor, rope.high_freq_factor
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))


def _yarn_ramp(rope: Rope, channels: int) -> tuple[float, float]:
    """Return the pairs of channels that turn `beta_fast` and `beta_slow` times (Peng et al., arXiv:2309.00071)."""
    first, last = (
        channels / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, channels - 1)
