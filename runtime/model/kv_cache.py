"""Holds the KV cache as a pool of pages, and describes an engine step's place in it to the device."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from realplan.runtime.kernels.interface import PagedBatch

# A token of padding has these for `PagedBatch`'s first six fields.
_PADDING = (0, -1, -1, 0, 1, 0)


class Span(NamedTuple):
    """Holds tokens of one sequence from position `start` on. `pages` hold the sequence up to their end."""

    tokens: Sequence[int]
    start: int
    pages: "array[int]"
    # For recurrent layers; see `StateSpan`.
    slot: int = 0
    replayed: int = 0
    drafted: int = 0


class KvCache:
    def __init__(self, layers: int, pages: int, page_tokens: int, kv_heads: int, head_dim: int, like: Tensor) -> None:
        self.page_tokens = page_tokens
        self.store = like.new_zeros(layers, 2, pages * page_tokens, kv_heads, head_dim)

    def encode(self, spans: Sequence[Span], rows: int) -> NDArray[np.int32]:
        """Return an engine step, padded to `rows` tokens, as one array that reaches the device in one copy."""
        pages = np.frombuffer(b"".join([span.pages for span in spans]), dtype=np.int32)
        sizes = [(len(span.tokens), span.start, len(span.pages)) for span in spans]
        counts, starts, page_counts = np.array(sizes, dtype=np.int64).reshape(-1, 3).T
        offsets = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        positions, first_pages = starts.repeat(counts) + offsets, (page_counts.cumsum() - page_counts).repeat(counts)
        slots = pages[first_pages + positions // self.page_tokens] * self.page_tokens + positions % self.page_tokens
        tokens = list(chain.from_iterable(span.tokens for span in spans))
        fields = np.array(_PADDING, dtype=np.int32)[:, None].repeat(_aligned(rows), axis=1)
        fields[:, : len(tokens)] = tokens, positions, slots, offsets, counts.repeat(counts) - offsets, first_pages
        return np.concatenate([fields.ravel(), pages])

    def decode(self, encoded: Tensor, rows: int, sizes: Sequence[tuple[int, int]]) -> PagedBatch:
        """Return views of what `encode` made, once it is on the device."""
        fields, pages = encoded.tensor_split([encoded_size(rows, pages=0)])
        tokens, positions, slots, offsets, remaining, first_pages = fields.view(len(_PADDING), -1)[:, :rows]
        return PagedBatch(tokens, positions, slots, offsets, remaining, first_pages, pages, self.page_tokens, sizes)


def encoded_size(rows: int, pages: int) -> int:
    return len(_PADDING) * _aligned(rows) + pages


def _aligned(rows: int) -> int:
    """Keep each field on a border of 16 bytes, since Triton compiles a kernel anew for a pointer that is not."""
    return -(-rows // 4) * 4
