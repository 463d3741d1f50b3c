"""Attention over packed sequences and the KV cache, in the place of Megatron's core attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.runtime.model.kv_cache import KvCache
from realplan.runtime.model.rope import Rotation


@dataclass(frozen=True)
class Packing:
    """How a pass's tokens divide: one for each sequence that is decoding from `cache`, then whole sequences.

    Megatron hands this to attention as its `packed_seq_params`, and reads only `qkv_format`.
    """

    lengths: Sequence[int]
    rotation: Rotation
    cache: KvCache | None
    qkv_format: str = "thd"


class Attention(torch.nn.Module):
    layer = 0

    def __init__(self, **megatron_arguments: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Packing, **__: Any
    ) -> Tensor:
        """Tensors are [tokens, heads, head_dim]."""
        packing, cache = packed_seq_params, packed_seq_params.cache
        decoding = cache.decoding if cache else 0
        tensors = packing.rotation(query), packing.rotation(key), value
        running, *sequences = zip(*(tensor.split([decoding, *packing.lengths]) for tensor in tensors), strict=True)
        outputs = [cache.decode(self.layer, *running)] if cache and decoding else []
        for slot, sequence in enumerate(sequences, start=decoding):
            if cache:
                cache.fill(self.layer, slot, *sequence[1:])
            outputs.append(_causal(*sequence))
        return torch.cat(outputs)


def _causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """One fused kernel for each sequence, so no tokens x tokens mask is built."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    if query.is_cuda and query.dtype == torch.float32:
        # CUDA's only fused fp32 kernel needs as many keys as queries.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    output = functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return output[0].transpose(0, 1)
