"""Computes attention over the KV cache, which gathers a few sequences' keys and values at a time."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import GATHERED_KV_TOKENS
from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS
from realplan.runtime.kernels.interface import PagedBatch
from realplan.runtime.kernels.plain.attention import attend_to_prefix


class _Decoding(NamedTuple):
    """Holds equally short spans that are attended together, with their slots padded to one length."""

    # [spans, tokens of each]
    rows: Tensor
    slots: Tensor
    mask: Tensor


class GatheringAttention:
    """Lets each new token attend to its sequence in the cache, which already holds the step's own keys."""

    def __init__(self, batch: PagedBatch) -> None:
        self._batch, self._place = batch, batch.pages.device
        self._prefills: list[tuple[slice, Tensor]] = []
        # By its tokens, the first row and the sequence's length of each span that decodes, with or without a draft.
        self._short_spans: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._decodings: dict[int | None, list[_Decoding]] = {}
        rows = accumulate((tokens for tokens, _ in batch.sizes), initial=0)
        for row, (tokens, length) in zip(rows, batch.sizes, strict=False):
            if tokens == 1 or tokens < min(length, MAX_DRAFT_TOKENS + 2):
                self._short_spans[tokens].append((row, length))
            else:
                slots = self._slots(batch.first_pages[row], torch.arange(length, device=self._place))
                self._prefills.append((slice(row, row + tokens), slots))

    def __call__(self, query: Tensor, cache: Tensor, window: int | None) -> Tensor:
        keys, values = cache
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for rows, slots in self._prefills:
            output[rows] = attend_to_prefix(query[rows], keys[slots], values[slots], window)
        if window not in self._decodings:
            self._decodings[window] = [
                decoding
                for tokens in self._short_spans
                for decoding in self._group(tokens, window, query, keys.shape[1])
            ]
        for decoding in self._decodings[window]:
            output[decoding.rows] = _decode(query[decoding.rows], keys, values, decoding)
        return output

    def _group(self, tokens: int, window: int | None, query: Tensor, kv_heads: int) -> Iterator[_Decoding]:
        """Take the longest first, so that little is padding."""
        spans = sorted(self._short_spans[tokens], key=lambda span: -span[1])
        offsets = torch.arange(tokens, device=self._place)
        while spans:
            longest = min(spans[0][1], (window or spans[0][1]) + tokens - 1)
            count = max(1, GATHERED_KV_TOKENS // longest)
            (rows, lengths), spans = torch.tensor(spans[:count], device=self._place).T, spans[count:]
            from_end = torch.arange(-longest, 0, device=self._place)
            positions, behind = lengths[:, None] + from_end, (offsets - tokens)[:, None] - from_end
            is_hidden = (positions < 0)[:, None] | (behind < 0) | (behind >= (window or longest))
            mask = query.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
            if tokens > 1:
                mask = mask.repeat(1, query.shape[1] // kv_heads, 1)
            slots = self._slots(self._batch.first_pages[rows, None], positions.clamp(min=0)).flatten()
            yield _Decoding(rows[:, None] + offsets, slots, mask[:, None])

    def _slots(self, first_pages: Tensor, positions: Tensor) -> Tensor:
        size = self._batch.page_tokens
        return self._batch.pages[first_pages + positions // size].long() * size + positions % size


def _decode(query: Tensor, keys: Tensor, values: Tensor, decoding: _Decoding) -> Tensor:
    keys, values = (
        pool.index_select(0, decoding.slots).unflatten(0, (len(query), -1)).transpose(1, 2) for pool in (keys, values)
    )
    # A group's query heads join the span's positions, so its keys are read once.
    by_head = query.transpose(1, 2)
    grouped = by_head.reshape(*keys.shape[:2], -1, keys.shape[-1])
    return (
        functional.scaled_dot_product_attention(grouped, keys, values, decoding.mask)
        .reshape_as(by_head)
        .transpose(1, 2)
    )
