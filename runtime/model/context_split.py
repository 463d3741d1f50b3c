"""Divides a pass's tokens among context-parallel ranks, which trade them for heads wherever tokens mix.

This is DeepSpeed-Ulysses (Jacobs et al., arXiv:2309.14509). With cp 2, a pass of 6 tokens and 4 heads has

    rank   outside a mixer           inside it
    0      tokens 0-2, heads 0-3     tokens 0-5, heads 0-1
    1      tokens 3-5, heads 0-3     tokens 0-5, heads 2-3

A mixer thus sees whole sequences, wherever the cuts fall, and its kernels know nothing of this.
"""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as functional
from megatron.core import tensor_parallel
from torch import Tensor


@dataclass(frozen=True)
class ContextSplit:
    """Acts for one rank of a context-parallel group. Alone in its group, it changes and copies nothing."""

    group: dist.ProcessGroup

    @property
    def ranks(self) -> int:
        return self.group.size()

    def own_range(self, count: int) -> range:
        """Return this rank's run of so many tokens or heads, which the ranks must divide."""
        share = count // self.ranks
        return range(self.group.rank() * share, (self.group.rank() + 1) * share)

    def own(self, values: Tensor) -> Tensor:
        """Return this rank's run of a tensor's rows."""
        rows = self.own_range(len(values))
        return values[rows.start : rows.stop]

    def to_heads(self, values: Tensor) -> Tensor:
        """Trade [this rank's tokens, heads, head_dim] for [all tokens, this rank's heads, head_dim].

        KV heads that the ranks do not divide are repeated, so that each rank gets those of its queries.
        """
        if self.ranks == 1:
            return values
        repeats = self.ranks // math.gcd(self.ranks, values.shape[1])
        if repeats > 1:
            values = values[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)
        return self._exchange(self._by_rank(values)).flatten(0, 1)

    def sections_to_heads(self, rows: Tensor, sections: list[int]) -> Tensor:
        """Do the same for rows that are made of sections, each with a part for every head."""
        rows = torch.cat([*map(self._by_rank, torch.split(rows, sections, dim=1))], dim=2)
        return self._exchange(rows).flatten(0, 1)

    def to_tokens(self, values: Tensor) -> Tensor:
        """Trade [all tokens, this rank's heads, ...] back for [this rank's tokens, heads, ...]."""
        if self.ranks == 1:
            return values
        return self._exchange(torch.unflatten(values, 0, (self.ranks, -1))).transpose(0, 1).contiguous().flatten(1, 2)

    def joined(self, values: Tensor, before: int, after: int) -> Tensor:
        """Return all ranks' values end to end, of which so many lie before and after this rank's."""
        return values if self.ranks == 1 else self.summed(functional.pad(values, (before, after)))

    def summed(self, values: Tensor) -> Tensor:
        """Return the sum over the ranks. Each then computes the same loss, so the gradient needs no exchange."""
        total: Tensor = tensor_parallel.reduce_from_tensor_model_parallel_region(values, self.group)
        return total

    def _by_rank(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, 1, (self.ranks, -1)).transpose(0, 1)

    def _exchange(self, parts: Tensor) -> Tensor:
        received: Tensor = tensor_parallel.all_to_all(self.group, parts)
        return received
