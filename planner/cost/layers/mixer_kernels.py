"""Prices the kernels of recurrent layers, and of latent and sparse attention.

Their constants hold for every GPU. `benchmarks/fit_mixers.py` fits them to the tables of ai-dynamo/aiconfigurator.
"""

from dataclasses import dataclass

import numpy as np

from realplan.planner.cost.hardware.kernels import KernelTimes
from realplan.planner.cost.values import Values
from realplan.planner.models.parts import Indexer, Recurrence
from realplan.planner.program.limits import DELTA_CHUNK_TOKENS

# Tensor cores take the heads that share a compressed vector in tiles of this many, so fewer are no faster.
LATENT_TILE_HEADS = 64


@dataclass(frozen=True)
class MixerConstants:
    """Holds least times, and shares of the datasheet's rates. A pass reads or writes a tensor once."""

    convolution_passes: float
    # A scan: its least time, the passes of either kind over each head's keys, values and chunk states, and the time
    # for each chunk that has to wait for the one before it.
    scan_least_s: float
    delta_passes: float
    state_space_passes: float
    chunk_s: float
    # A decoding step's passes over the state.
    update_passes: float
    # Attention in the compressed space: in decoding, and over picked tokens in whole sequences.
    latent_share: float
    sparse_share: float
    # The indexer: its scores, its unfused passes over its queries, its least time, and in decoding its passes over its
    # keys, which engines hold in 8 bits.
    indexer_share: float
    indexer_query_passes: float
    indexer_least_s: float
    indexer_key_passes: float


FITTED = MixerConstants(
    convolution_passes=3.13,
    scan_least_s=3e-05,
    delta_passes=8.78,
    state_space_passes=5.98,
    chunk_s=1.37e-06,
    update_passes=1.93,
    latent_share=0.605,
    sparse_share=0.626,
    indexer_share=0.931,
    indexer_query_passes=42.3,
    indexer_least_s=0.00016,
    indexer_key_passes=0.671,
)


def convolution_s(kernels: KernelTimes, sizes: Recurrence, tp: int, tokens: Values) -> Values:
    token_bytes = FITTED.convolution_passes * sizes.conv_width / tp * kernels.value_bytes
    return kernels.preset.kernel_s + tokens * kernels.stream_s(token_bytes)


def scan_s(kernels: KernelTimes, sizes: Recurrence, tp: int, tokens: Values, context: Values, is_delta: bool) -> Values:
    """Return the time of a recurrence over whole sequences, which memory traffic bounds.

    Sequences and heads run side by side, but a sequence's chunks follow one another.
    """
    chunk_state = sizes.key_dim * sizes.value_dim / DELTA_CHUNK_TOKENS
    values = sizes.value_heads / tp * (sizes.key_dim + sizes.value_dim + chunk_state)
    passes = FITTED.delta_passes if is_delta else FITTED.state_space_passes
    moving_s = tokens * kernels.stream_s(passes * values * kernels.value_bytes)
    return FITTED.scan_least_s + moving_s + chunks_in_turn_s(tokens, context)


def chunks_in_turn_s(tokens: Values, context: Values) -> Values:
    """Return the part of a scan's time that fewer heads do not shorten."""
    return np.minimum(tokens, context) * (FITTED.chunk_s / DELTA_CHUNK_TOKENS)


def state_update_s(kernels: KernelTimes, sizes: Recurrence, tp: int, sequences: Values) -> Values:
    """Return the time to advance each sequence's state, however long the sequence is."""
    state_s = kernels.stream_s(FITTED.update_passes * sizes.state_bytes(tp, kernels.value_bytes))
    return 2 * kernels.preset.kernel_s + sequences * state_s


def latent_decode_s(kernels: KernelTimes, keys: Values, cached_width: float, width: Values) -> Values:
    """Return the time of attention over a compressed cache, with the arguments of `decode_attention_s`.

    So many heads share each key that their products are real GEMMs, and far faster than grouped attention's.
    """
    reading_s = cached_width * kernels.value_bytes / (kernels.byte_s * kernels.preset.decode_memory_share)
    computing_s = 2 * width / (kernels.flop_s * FITTED.latent_share)
    return kernels.preset.decode_kernel_s + keys * np.maximum(reading_s, computing_s)


def sparse_attention_s(kernels: KernelTimes, keys: Values, width: float) -> Values:
    """Return the time of attention over picked tokens. `keys` counts the picks of all queries."""
    return kernels.preset.attention_kernel_s + keys * (2 * width / (kernels.flop_s * FITTED.sparse_share))


def indexer_s(kernels: KernelTimes, indexer: Indexer, tokens: Values, keys: Values) -> Values:
    """Return the time in which each token scores so many earlier ones, and picks the best."""
    queries_s = kernels.stream_s(FITTED.indexer_query_passes * indexer.heads * indexer.head_dim * kernels.value_bytes)
    return FITTED.indexer_least_s + tokens * (queries_s + keys * _score_s(kernels, indexer))


def indexer_decode_s(kernels: KernelTimes, indexer: Indexer, keys: Values, span: Values) -> Values:
    """Return the same in decoding, where `keys` counts those of all sequences, and `span` tokens score each."""
    reading_s = kernels.stream_s(FITTED.indexer_key_passes * indexer.head_dim * kernels.value_bytes)
    return FITTED.indexer_least_s + keys * np.maximum(reading_s, span * _score_s(kernels, indexer))


def _score_s(kernels: KernelTimes, indexer: Indexer) -> float:
    return 2 * indexer.heads * indexer.head_dim / (kernels.flop_s * FITTED.indexer_share)
