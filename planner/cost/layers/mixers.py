"""Counts and times one TP rank's share of what mixes a layer's tokens. Counts are for one token."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from realplan.planner.cost.hardware.kernels import KernelTimes
from realplan.planner.cost.layers import mixer_kernels
from realplan.planner.cost.values import Values
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.parts import STATE_VALUE_BYTES, Attention, Recurrence
from realplan.planner.models.shape import Shape
from realplan.planner.program.limits import DELTA_CHUNK_TOKENS

# The columns and the depth of a GEMM.
Gemm = tuple[float, float]

# An indexer picks tokens by 4-byte indices, which is two values of bf16.
_INDEX_VALUES = 2
# How many versions of each fp32 tensor the delta rule in plain torch holds at its peak, as counted on meta tensors: of
# the chunks' states, of the heads' vectors forward and backward, and of an unfused convolution's channels backward.
_TILE_STATES, _TILE_VECTORS, _TILE_BACKWARD_VECTORS, _TILE_CHANNELS = 3, 2.7, 7.1, 8


@dataclass(frozen=True)
class Mixer:
    """Lists what every mixer reports. This base class costs nothing, and stands for a layer without a mixer."""

    shape: Shape
    tp: int

    @property
    def gemms(self) -> list[Gemm]:
        return []

    @property
    def input_values(self) -> float:
        """Return the values that go from the projections into the mixing."""
        return 0.0

    @property
    def output_values(self) -> float:
        return 0.0

    @property
    def traffic(self) -> float:
        """Return the values that its small kernels read and write."""
        return 0.0

    @property
    def unsharded_kept(self) -> float:
        """Count the values kept for backward that only sequence parallelism divides."""
        return 0.0

    @property
    def sharded_kept(self) -> float:
        return 0.0

    @property
    def cached_values(self) -> float:
        return 0.0

    def tiled_bytes(self, tokens: Values, value_bytes: int, is_backward: bool, is_fused: bool) -> Values:
        """Return what it holds while it works in tiles: one tile's tensors, and all tokens' rows or their gradients."""
        return 0.0

    def forward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        """Return the time of the mixing proper, over whole sequences of `context` tokens.

        Dense attention reaches `attention_share` of a serving engine's rate.
        """
        return 0.0

    def backward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        return 0.0

    def decode_s(self, kernels: KernelTimes, tokens: Values, context: Values, span: Values) -> Values:
        """Return its time in decoding. The `span` tokens of a sequence share a read of its cache or its state."""
        return 0.0


@dataclass(frozen=True)
class AttentionMixer(Mixer):
    """Attends to all earlier tokens, or to a window. A sink is one more logit, and costs nothing."""

    sizes: Attention

    @property
    def heads(self) -> float:
        return self.sizes.heads / self.tp

    @property
    def gemms(self) -> list[Gemm]:
        sizes, hidden = self.sizes, self.shape.hidden
        if latent := sizes.latent:
            projections = [
                (latent.query_rank + latent.kv_rank + latent.rope_dim, hidden),
                (self.heads * sizes.head_dim, latent.query_rank or hidden),
                (self.heads * (sizes.head_dim - latent.rope_dim + latent.value_dim), latent.kv_rank),
            ]
        else:
            spared = sizes.keys_are_values * sizes.local_kv_heads(self.tp) * sizes.head_dim
            projections = [(self.input_values + self._gate_values - spared, hidden)]
        return [*projections, (hidden, self.output_values)]

    @property
    def input_values(self) -> float:
        sizes = self.sizes
        if sizes.latent:
            return self.heads * (2 * sizes.head_dim + sizes.value_dim)
        return (self.heads + 2 * sizes.local_kv_heads(self.tp)) * sizes.head_dim

    @property
    def output_values(self) -> float:
        return self.heads * self.sizes.value_dim

    @property
    def traffic(self) -> float:
        """Return the values moved in norming and rotating q and k, and in the gate's sigmoid and product."""
        return (4 if self.shape.qk_norm else 2) * self.input_values + 5 * self._gate_values

    @property
    def unsharded_kept(self) -> float:
        latent = self.sizes.latent
        return 2 * (latent.query_rank + latent.kv_rank) if latent else 0

    @property
    def sharded_kept(self) -> float:
        """Count q, k and v, the inputs of their norms, attention's output, and the gate's sigmoid and product."""
        normed = (self.heads + self.sizes.local_kv_heads(self.tp)) * self.sizes.head_dim if self.shape.qk_norm else 0
        return self.input_values + normed + self.output_values + 2 * self._gate_values

    @cached_property
    def cached_values(self) -> float:
        return self.sizes.cached_values(self.tp)

    def forward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        return kernels.attention_s(tokens, _mean_keys(context, self.sizes.window), self._width) / attention_share

    def backward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        """Return the time of two products for each forward one, and of repeating the scores."""
        return 2.5 * self.forward_s(kernels, tokens, context, attention_share)

    def decode_s(self, kernels: KernelTimes, tokens: Values, context: Values, span: Values) -> Values:
        keys = tokens / span * (np.minimum(context, self.sizes.window) if self.sizes.window else context)
        if self.sizes.latent:
            return mixer_kernels.latent_decode_s(kernels, keys, self.cached_values, span * self._latent_width)
        return kernels.decode_attention_s(keys, self.cached_values, span * self._width)

    @property
    def _gate_values(self) -> float:
        return self.sizes.is_gated * self.output_values

    @cached_property
    def _width(self) -> float:
        return self.heads * (self.sizes.head_dim + self.sizes.value_dim)

    @cached_property
    def _latent_width(self) -> float:
        """Return the width of attention in the compressed space, where every head reads the whole cached vector."""
        latent = self.sizes.latent
        assert latent
        return max(self.heads, mixer_kernels.LATENT_TILE_HEADS) * (2 * latent.kv_rank + latent.rope_dim)


@dataclass(frozen=True)
class SparseMixer(AttentionMixer):
    """Attends, in the compressed space, to the tokens that an indexer picks.

    Every TP rank runs the whole indexer. No gradient reaches it, since its picks are discrete.
    """

    @property
    def gemms(self) -> list[Gemm]:
        indexer, latent = self.sizes.indexer, self.sizes.latent
        if not (indexer and latent):
            return super().gemms
        queries = indexer.heads * indexer.head_dim, latent.query_rank
        return [*super().gemms, queries, (indexer.head_dim + indexer.heads, self.shape.hidden)]

    @property
    def sharded_kept(self) -> float:
        """Count the picks too, which every rank has whole."""
        return super().sharded_kept + (_INDEX_VALUES * (self.sizes.top_k or 0) if self.sizes.indexer else 0)

    def forward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        indexer = self.sizes.indexer
        picking_s = mixer_kernels.indexer_s(kernels, indexer, tokens, context / 2) if indexer else 0.0
        return picking_s + self._attending_s(kernels, tokens, context)

    def backward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        return 2.5 * self._attending_s(kernels, tokens, context)

    def decode_s(self, kernels: KernelTimes, tokens: Values, context: Values, span: Values) -> Values:
        """Return its time in decoding, where each token of a span has picks of its own."""
        indexer = self.sizes.indexer
        picking_s = mixer_kernels.indexer_decode_s(kernels, indexer, tokens / span * context, span) if indexer else 0.0
        keys, read = tokens * np.minimum(context, self.sizes.top_k or np.inf), self.cached_values
        read -= indexer.head_dim if indexer else 0
        return picking_s + mixer_kernels.latent_decode_s(kernels, keys, read, self._latent_width)

    def _attending_s(self, kernels: KernelTimes, tokens: Values, context: Values) -> Values:
        keys = tokens * _mean_keys(context, self.sizes.top_k)
        return mixer_kernels.sparse_attention_s(kernels, keys, self._latent_width)


@dataclass(frozen=True)
class RecurrentMixer(Mixer):
    """Runs a short convolution and then a recurrence with a state of fixed size: a gated delta rule, or Mamba-2's."""

    sizes: Recurrence
    is_delta: bool
    # As `EngineModel.recurrent_tile_tokens`.
    tile_tokens: int

    @property
    def gemms(self) -> list[Gemm]:
        return [(self.input_values, self.shape.hidden), (self.shape.hidden, self.output_values)]

    @property
    def input_values(self) -> float:
        """Count q, k and v, the output's gate, and each head's decay and step."""
        return (self.sizes.conv_width + self.sizes.value_width + 2 * self.sizes.value_heads) / self.tp

    @property
    def output_values(self) -> float:
        return self.sizes.value_width / self.tp

    @property
    def traffic(self) -> float:
        """Return the values moved in the gated norm of the output."""
        return 3 * self.output_values

    @property
    def sharded_kept(self) -> float:
        """Count both projections' tensors and either the state before each tile, or the scan's inputs and output."""
        sizes, ends = self.sizes, self.input_values + self.output_values
        if self.tile_tokens:
            return ends + STATE_VALUE_BYTES / 2 * sizes.key_dim * self.output_values / self.tile_tokens
        scanned = sizes.conv_width + sizes.value_heads * (2 * sizes.key_dim + DELTA_CHUNK_TOKENS)
        return ends + scanned / self.tp + self.output_values

    def tiled_bytes(self, tokens: Values, value_bytes: int, is_backward: bool, is_fused: bool) -> Values:
        """Return the bytes without flash-linear-attention, which needs fewer but may be absent."""
        if not self.tile_tokens:
            return 0.0
        sizes, width = self.sizes, self.sizes.key_dim + self.sizes.value_dim
        vectors = (_TILE_BACKWARD_VECTORS if is_backward else _TILE_VECTORS) * (width + 2 * DELTA_CHUNK_TOKENS)
        values = sizes.value_heads * (vectors + _TILE_STATES * sizes.key_dim * width / DELTA_CHUNK_TOKENS)
        if is_backward and not is_fused:
            values += _TILE_CHANNELS * sizes.conv_width
        tile = np.minimum(tokens + DELTA_CHUNK_TOKENS, self.tile_tokens) * (values * STATE_VALUE_BYTES / self.tp)
        return tile + tokens * (self.sharded_kept * value_bytes)

    def forward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        convolving_s = mixer_kernels.convolution_s(kernels, self.sizes, self.tp, tokens)
        return convolving_s + mixer_kernels.scan_s(kernels, self.sizes, self.tp, tokens, context, self.is_delta)

    @property
    def backward_scans(self) -> int:
        """Count two products for each forward one, finding the chunks' states again, and repeating any tiles."""
        return 4 if self.tile_tokens else 3

    def backward_s(self, kernels: KernelTimes, tokens: Values, context: Values, attention_share: float) -> Values:
        return self.backward_scans * self.forward_s(kernels, tokens, context, attention_share)

    def decode_s(self, kernels: KernelTimes, tokens: Values, context: Values, span: Values) -> Values:
        return mixer_kernels.state_update_s(kernels, self.sizes, self.tp, tokens / span)


def mixer_of(shape: Shape, kind: LayerKind, tp: int, tile_tokens: int = 0) -> Mixer:
    if attention := shape.attention(kind):
        return (SparseMixer if attention.top_k else AttentionMixer)(shape, tp, attention)
    if shape.recurrence and kind.is_recurrent:
        return RecurrentMixer(shape, tp, shape.recurrence, kind.mixer == "gated_delta", tile_tokens)
    return Mixer(shape, tp)


def _mean_keys(context: Values, most: int | None) -> Values:
    """Return how many keys a token sees on average: half of its sequence, or under a limit nearly that many."""
    if not most:
        return context / 2
    seen = np.minimum(context, most)
    return seen - seen * seen / (2 * context)
