"""Puts our kernels between the two projections of Megatron's attention layer, for whole or cached sequences."""

from dataclasses import dataclass
from typing import Any

from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from realplan.runtime.kernels.interface import HeadNorms, Heads, PagedAttention, Rotation, SequenceAttention


class Attention(SelfAttention):  # type: ignore[misc]
    # Counted within the stage.
    layer = 0
    # A token sees so many, itself included.
    window: int | None = None

    def forward(self, hidden: Tensor, packed_seq_params: "Packing", **_: Any) -> Any:
        attended = packed_seq_params.attend(self, self._project(hidden))
        return self.linear_proj(attended.view(len(attended), 1, -1))

    @property
    def norms(self) -> HeadNorms | None:
        query, key = self.q_layernorm, self.k_layernorm
        return None if query is None else HeadNorms(query.weight, key.weight, query.eps)

    def _project(self, hidden: Tensor) -> Heads:
        mixed, widths = self.get_query_key_value_tensors(hidden, split_qkv=False)
        query, key, value = mixed.squeeze(1).split(widths, dim=-1)
        query = query.unflatten(-1, (-1, key.shape[-1]))
        # With more TP ranks than KV heads, several ranks have the same group and divide its queries.
        if (sharing := self.world_size // self.config.num_query_groups) > 1:
            query = query.chunk(sharing, dim=2)[self.tp_group.rank() % sharing]
        return Heads(query, key, value)


@dataclass(frozen=True)
class WholeSequences:
    """Describes a pass of training or inference, in which sequences lie end to end and each attends within itself."""

    rotation: Rotation
    attention: SequenceAttention

    def attend(self, layer: Attention, heads: Heads) -> Tensor:
        if layer.norms:
            heads = heads._replace(query=layer.q_layernorm(heads.query), key=layer.k_layernorm(heads.key))
        query, key, value = layer.config.kernels.rotate(heads, self.rotation)
        return self.attention(query, key, value, layer.window)


@dataclass(frozen=True)
class CachedSequences:
    """Describes an engine step, which stores its keys and values in the cache and then attends to the cache."""

    rotation: Rotation
    attention: PagedAttention
    store: Tensor
    slots: Tensor
    # A row of slots to read, and a row of slots to write.
    copies: Tensor | None

    def attend(self, layer: Attention, heads: Heads) -> Tensor:
        cache = self.store[layer.layer]
        query = layer.config.kernels.rotate_into_cache(heads, self.rotation, layer.norms, cache, self.slots)
        if self.copies is not None:
            for pool in cache:
                pool[self.copies[1]] = pool[self.copies[0]]
        return self.attention(query, cache, layer.window)


# Megatron hands one of these to every layer as its `packed_seq_params`, and does not look inside.
Packing = WholeSequences | CachedSequences
