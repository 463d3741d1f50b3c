"""Puts our kernels between the two projections of Megatron's attention layer, for whole or cached sequences."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from realplan.runtime.kernels.interface import HeadNorms, Heads, PagedAttention, Rotation, SequenceAttention
from realplan.runtime.model.context_split import ContextSplit
from realplan.runtime.model.recurrence import CachedRecurrence, SplitRecurrence, WholeRecurrence


class Attention(SelfAttention):  # type: ignore[misc]
    # Its index among the stage's attention layers.
    layer = 0
    # How many tokens each token sees, itself included. With None, it sees all earlier ones.
    window: int | None = None
    # Which of the pass's rotations it uses.
    rope = 0

    def forward(self, hidden: Tensor, packed_seq_params: "Packing", **_: Any) -> Any:
        attended = self._attend(hidden, packed_seq_params)
        return self.linear_proj(attended.view(len(attended), 1, -1))

    @property
    def norms(self) -> HeadNorms | None:
        query, key = self.q_layernorm, self.k_layernorm
        return None if query is None else HeadNorms(query.weight, key.weight, query.eps, query.is_zero_centred)

    def _attend(self, hidden: Tensor, packing: "Packing") -> Tensor:
        if not self.config.attention_output_gate:
            return packing.attend(self, self._project(hidden))
        heads = self._project(hidden)
        query, gate = torch.unbind(heads.query.unflatten(2, (-1, 2)), dim=3)
        return packing.attend(self, heads._replace(query=query)).mul(gate.sigmoid().flatten(1, 2))

    def _project(self, hidden: Tensor) -> Heads:
        """Return views of the projection. Where there are gates, each follows its query as a further one."""
        mixed, head_dim = self.linear_qkv(hidden)[0].squeeze(1), self.config.kv_channels
        # With more TP ranks than KV heads, several ranks have the same group and divide its queries.
        if (sharing := self.world_size // self.config.num_query_groups) > 1:
            mixed = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(mixed, self.tp_group)
            width = mixed.shape[1] // self.config.num_query_groups
            mixed = mixed.narrow(1, self.tp_group.rank() // sharing * width, width)
        mixed = mixed.unflatten(1, (self.num_query_groups_per_partition, -1))
        query, key, value = mixed.split([mixed.shape[2] - 2 * head_dim, head_dim, head_dim], dim=2)
        query = query.unflatten(2, (-1, head_dim))
        if sharing > 1:
            query = query.chunk(sharing, dim=2)[self.tp_group.rank() % sharing]
        return Heads(query, key, value)


@dataclass(frozen=True)
class WholeSequences:
    """Describes a pass of training or inference, in which sequences lie end to end and each attends within itself."""

    # Those of this rank's tokens.
    rotations: list[Rotation]
    attention: SequenceAttention
    recurrence: WholeRecurrence | SplitRecurrence | None
    split: ContextSplit

    def attend(self, layer: Attention, heads: Heads) -> Tensor:
        if layer.norms:
            heads = heads._replace(query=layer.q_layernorm(heads.query), key=layer.k_layernorm(heads.key))
        query, key, value = map(self.split.to_heads, layer.config.kernels.rotate(heads, self.rotations[layer.rope]))
        attended = self.attention(query, key, value, layer.window)
        del query, key, value
        return self.split.to_tokens(attended)


@dataclass(frozen=True)
class CachedSequences:
    """Describes an engine step, which stores its keys and values in the cache and then attends to the cache."""

    rotations: list[Rotation]
    attention: PagedAttention
    store: Tensor
    slots: Tensor
    # A row of slots to read, and a row of slots to write.
    copies: Tensor | None
    recurrence: CachedRecurrence | None

    def attend(self, layer: Attention, heads: Heads) -> Tensor:
        cache, rotation = self.store[layer.layer], self.rotations[layer.rope]
        query = layer.config.kernels.rotate_into_cache(heads, rotation, layer.norms, cache, self.slots)
        if self.copies is not None:
            for pool in cache:
                pool[self.copies[1]] = pool[self.copies[0]]
        return self.attention(query, cache, layer.window)


# Megatron hands one of these to every layer as its `packed_seq_params`, and does not look inside.
Packing = WholeSequences | CachedSequences
