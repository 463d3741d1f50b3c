"""Defines what the kernels take and return. The plain version of each says what it computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Heads(NamedTuple):
    """Holds a pass's queries, keys and values, which may be views of the projection that made them."""

    # [tokens, KV heads, query heads of each, head_dim]
    query: Tensor
    # [tokens, KV heads, head_dim]
    key: Tensor
    value: Tensor


class Rotation(NamedTuple):
    """Holds each token's rotary embedding, as [tokens, 1, channels]. The first half of the sines is negated.

    Only so many of a head's first channels turn.
    """

    cos: Tensor
    signed_sin: Tensor


class HeadNorms(NamedTuple):
    """Holds the weights of an RMSNorm over each head of the queries and the keys."""

    query_weight: Tensor
    key_weight: Tensor
    epsilon: float
    # Whether each weight stands for 1 + itself.
    is_zero_centred: bool = False


@dataclass(frozen=True)
class PagedBatch:
    """Describes an engine step as spans of new tokens end to end, each continuing a sequence in the KV cache.

    A slot is one token's place in the cache. Padding has position and slot -1, so it stores and sees nothing.
    """

    # For each token:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    # How many tokens of its span come before it, and how many are left with it.
    offsets: Tensor
    remaining: Tensor
    # Where its sequence begins in `pages`.
    first_pages: Tensor

    # The pages of all the sequences, end to end.
    pages: Tensor
    page_tokens: int
    # On the host, each span's tokens and its sequence's length with them. For a CUDA graph, the most that they can be.
    sizes: Sequence[tuple[int, int]]


class NoisePrefixes(NamedTuple):
    """Holds, for each sequence, the text that its noise keys hash before the position."""

    # [sequences, bytes] as uint8, padded with zeros to whole hash blocks that also hold any position.
    texts: Tensor
    lengths: Tensor


class Routing(NamedTuple):
    """Says which visits, each a token's choice of one expert, go to each of this rank's experts."""

    # Expert e has the visits order[borders[e] : borders[e + 1]].
    order: Tensor
    borders: Tensor


# Queries, keys and values as [tokens, heads, head_dim], and a window.
SequenceAttention = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
# Queries, one layer's cache as [2, slots, KV heads, head_dim], and a window.
PagedAttention = Callable[[Tensor, Tensor, int | None], Tensor]


@dataclass(frozen=True)
class Kernels:
    """Holds one implementation of each operation.

    Attention is first prepared for a pass, and then serves all its layers.
    """

    # Whether a decoding pass depends on the host only through `PagedBatch`'s tensors, so that a graph can replay it.
    can_record: bool
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    zero_centred_rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    swiglu: Callable[[Tensor, Tensor | None], Tensor]
    geglu: Callable[[Tensor], Tensor]
    rotate: Callable[[Heads, Rotation], tuple[Tensor, Tensor, Tensor]]
    rotate_into_cache: Callable[[Heads, Rotation, HeadNorms | None, Tensor, Tensor], Tensor]
    sequence_attention: Callable[[Sequence[int], torch.device], SequenceAttention]
    paged_attention: Callable[[PagedBatch], PagedAttention]
    grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor]
    routed_linear: Callable[[Tensor, Tensor, Routing, Tensor | None], Tensor]
    noise_keys: Callable[[NoisePrefixes, Tensor, Tensor], Tensor]
    sampling_candidates: Callable[[Tensor, int, float, Tensor | None, Tensor | None], Tensor]
    softmax_statistics: Callable[[Tensor, Tensor, float], Tensor]
    logit_gradients: Callable[[Tensor, Tensor, float, Tensor, Tensor, Tensor | None], Tensor]
    add_product: Callable[[Tensor, Tensor, Tensor], None]
