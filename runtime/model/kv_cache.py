"""The KV cache, a pool of pages, and attention that writes to it and reads from it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import GATHERED_KV_TOKENS
from realplan.runtime.model.attention import Attention, attend_to_prefix, fused_attention, has_fused_kernel


class Span(NamedTuple):
    """Tokens of one sequence from position `start` on. `pages` hold the sequence up to their end."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]


class Addresses(NamedTuple):
    """A pass's spans as tensors. A slot is one token's place in the pool."""

    # For each token:
    tokens: Tensor
    positions: Tensor
    slots: Tensor
    # For each span:
    borders: Tensor
    lengths: Tensor
    page_table: Tensor
    # Slots to read, and slots to write.
    copies: Tensor


class KvCache:
    def __init__(self, layers: int, pages: int, page_tokens: int, kv_heads: int, head_dim: int, like: Tensor) -> None:
        self.page_tokens = page_tokens
        self.store = like.new_zeros(layers, 2, pages, page_tokens, kv_heads, head_dim)

    def addresses(self, spans: Sequence[Span], copies: Sequence[tuple[int, int]] = (), width: int = 0) -> Addresses:
        """The page table is at least `width` pages wide."""
        table = np.zeros((len(spans), max(width, *(len(span.pages) for span in spans))), dtype=np.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages
        counts = [len(span.tokens) for span in spans]
        positions = np.array([span.start + index for span in spans for index in range(len(span.tokens))])
        pages = table[np.arange(len(spans)).repeat(counts), positions // self.page_tokens].astype(np.int64)
        arrays = (
            np.array([token for span in spans for token in span.tokens]),
            positions,
            pages * self.page_tokens + positions % self.page_tokens,
            np.array(list(accumulate(counts, initial=0)), dtype=np.int32),
            np.array([span.start + len(span.tokens) for span in spans], dtype=np.int32),
            table,
            np.array(copies, dtype=np.int64).reshape(-1, 2).T,
        )
        return Addresses(*(torch.from_numpy(array).to(self.store.device) for array in arrays))


class _Decoding(NamedTuple):
    """Spans of one token that are attended together, with their slots padded to one length."""

    rows: Tensor
    slots: Tensor
    mask: Tensor


class CachedSequences:
    """Attention for one pass. Where no kernel reads pages in place, it gathers a few sequences' keys at a time."""

    def __init__(self, cache: KvCache, addresses: Addresses, longest_span: int) -> None:
        self._cache, self._at, self._longest_span = cache, addresses, longest_span
        self._decodings: dict[int | None, list[_Decoding]] = {}

    def __call__(self, attention: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        at, pages, window = self._at, self._cache.store[attention.layer], attention.window
        keys, values = pages.flatten(1, 2)
        for pool, new in ((keys, key), (values, value)):
            pool[at.slots] = new
            if at.copies.numel():
                pool[at.copies[1]] = pool[at.copies[0]]
        if has_fused_kernel(query):
            room = at.page_table.shape[1] * self._cache.page_tokens
            sizes = at.borders, self._key_borders, self._longest_span, room
            return fused_attention(window, query, *pages, *sizes, seqused_k=at.lengths, block_table=at.page_table)

        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for rows, slots in self._prefills:
            output[rows] = attend_to_prefix(query[rows], keys[slots], values[slots], window)
        if window not in self._decodings:
            self._decodings[window] = list(self._group_decoding(window))
        for decoding in self._decodings[window]:
            output[decoding.rows] = _decode(query[decoding.rows], keys, values, decoding)
        return output

    @cached_property
    def _key_borders(self) -> Tensor:
        return functional.pad(self._at.lengths.cumsum(0, dtype=torch.int32), (1, 0))

    @cached_property
    def _prefills(self) -> list[tuple[slice, Tensor]]:
        """The rows and the slots of each span of several tokens."""
        at, prefills = self._at, []
        for span in (at.borders.diff() > 1).nonzero():
            positions = torch.arange(int(at.lengths[span]), device=span.device)
            rows = slice(int(at.borders[span]), int(at.borders[span + 1]))
            prefills.append((rows, self._slots(span, positions[None])[0]))
        return prefills

    def _group_decoding(self, window: int | None) -> Iterator[_Decoding]:
        """The longest first, so that little is padding."""
        at = self._at
        spans = (at.borders.diff() == 1).nonzero()[:, 0]
        spans = spans[at.lengths[spans].argsort(descending=True)]
        while len(spans):
            longest = int(at.lengths[spans[0]].clamp(max=window) if window else at.lengths[spans[0]])
            count = max(1, GATHERED_KV_TOKENS // longest)
            group, spans = spans[:count], spans[count:]
            positions = at.lengths[group, None] + torch.arange(-longest, 0, device=group.device)
            mask = self._cache.store.new_zeros(positions.shape).masked_fill_(positions < 0, -torch.inf)
            slots = self._slots(group, positions.clamp(min=0)).flatten()
            yield _Decoding(at.borders[group].long(), slots, mask[:, None, None])

    def _slots(self, spans: Tensor, positions: Tensor) -> Tensor:
        size = self._cache.page_tokens
        return self._at.page_table[spans[:, None], positions // size].long() * size + positions % size


def _decode(query: Tensor, keys: Tensor, values: Tensor, decoding: _Decoding) -> Tensor:
    keys, values = (
        pool.index_select(0, decoding.slots).unflatten(0, (len(query), -1)).transpose(1, 2) for pool in (keys, values)
    )
    # A group's query heads take the place of positions, so its keys are read once.
    grouped = query.unflatten(1, (keys.shape[1], -1))
    return functional.scaled_dot_product_attention(grouped, keys, values, decoding.mask).flatten(1, 2)
