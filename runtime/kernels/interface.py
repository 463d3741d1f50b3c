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


class DeltaWeights(NamedTuple):
    """Holds what a gated delta layer has between its two projections, and the sizes of its heads.

    A row of the first projection has the queries, the keys and the values, which are convolved. Then come the gate of
    the output, and for each value head how strongly it writes and how much it forgets.
    """

    key_dim: int
    # [channels, taps]. The last tap is the token's own.
    conv: Tensor
    # For each value head:
    log_rate: Tensor
    decay_bias: Tensor
    # [value_dim], shared by the heads
    norm: Tensor

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self[1:]

    @property
    def value_width(self) -> int:
        return len(self.log_rate) * len(self.norm)

    @property
    def key_width(self) -> int:
        return (len(self.conv) - self.value_width) // 2


class DeltaInputs(NamedTuple):
    """Holds what the delta rule reads of each token. A key head serves several value heads in a row."""

    # [tokens, key heads, key_dim], not yet of unit length
    query: Tensor
    key: Tensor
    # [tokens, value heads, value_dim]
    value: Tensor
    # [tokens, value heads], in fp32
    log_decay: Tensor
    strength: Tensor


class Tile(NamedTuple):
    """Describes consecutive tokens of a pass. Only its first sequence can have begun before it."""

    positions: Tensor
    # Where each of its sequences begins, and where the last ends.
    borders: tuple[int, ...]


class StateSpan(NamedTuple):
    """Says which rows of an engine step continue the recurrent state in a slot."""

    row: int
    tokens: int
    # The first row's position. At 0, what the slot holds is ignored.
    start: int
    slot: int
    # So many tokens before the span were accepted drafts, which the state has yet to take in.
    replayed: int
    # So many of the span's last tokens are drafts, which the stored state must not take in.
    drafted: int


class StateBatch(NamedTuple):
    """Describes an engine step to the recurrent layers."""

    # [spans, `StateSpan`'s fields] as int32. Padding has no tokens.
    table: Tensor
    # The same on the host, where a CUDA graph does not look.
    spans: Sequence[StateSpan]
    # `delta_step` leaves out the spans that have more tokens.
    most_stepped: int


# Queries, keys and values as [tokens, heads, head_dim], and a window.
SequenceAttention = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
# Queries, one layer's cache as [2, slots, KV heads, head_dim], and a window.
PagedAttention = Callable[[Tensor, Tensor, int | None], Tensor]


@dataclass(frozen=True)
class Kernels:
    """Holds one implementation of each operation.

    Attention is first prepared for a pass, and then serves all its layers.
    """

    # Whether decoding depends on the host only through `PagedBatch`'s tensors, so that a CUDA graph can replay it.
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
    causal_conv: Callable[[Tensor, Tensor, Tensor], Tensor]
    delta_rule: Callable[[DeltaInputs, Tile, Tensor | None], tuple[Tensor, Tensor]]
    delta_step: Callable[[Tensor, DeltaWeights, Tensor, Tensor, StateBatch], Tensor]
    store_recent: Callable[[Tensor, Tensor, StateBatch], None]
    grouped_linear: Callable[[Tensor, Tensor, Tensor], Tensor]
    routed_linear: Callable[[Tensor, Tensor, Routing, Tensor | None], Tensor]
    noise_keys: Callable[[NoisePrefixes, Tensor, Tensor], Tensor]
    sampling_candidates: Callable[[Tensor, int, float, Tensor | None, Tensor | None], Tensor]
    softmax_statistics: Callable[[Tensor, Tensor, float], Tensor]
    logit_gradients: Callable[[Tensor, Tensor, float, Tensor, Tensor, Tensor | None], Tensor]
    add_product: Callable[[Tensor, Tensor, Tensor], None]
