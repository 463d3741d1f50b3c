"""Holds the recurrent layers' state in a pool of slots, and describes an engine step's place in it to the device."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from realplan.runtime.kernels.interface import DeltaWeights, StateSpan
from realplan.runtime.model.kv_cache import Span


class StateCache:
    """Has, for each layer and slot, the heads' states and a ring of the last projected rows.

    The convolution looks back on the ring. It also keeps a step's drafts until it is known which were accepted, so
    rejecting one undoes nothing and needs no second state.
    """

    def __init__(self, layers: int, slots: int, draft_tokens: int, like: DeltaWeights) -> None:
        (channels, taps), heads = like.conv.shape, len(like.log_rate)
        self.states = like.conv.new_zeros(layers, slots, heads, like.key_dim, len(like.norm), dtype=torch.float32)
        width = channels + like.value_width + 2 * heads
        self.recent = like.conv.new_zeros(layers, slots, max(1, taps - 1 + draft_tokens), width)

    def copy(self, copies: Iterable[tuple[int, int]]) -> None:
        """Copy slots, one pair after another."""
        for source, target in copies:
            for pool in (self.states, self.recent):
                pool[:, target] = pool[:, source]


def state_spans(spans: Sequence[Span]) -> list[StateSpan]:
    rows = accumulate((len(span.tokens) for span in spans), initial=0)
    return [
        StateSpan(row, len(span.tokens), span.start, span.slot, span.replayed, span.drafted)
        for row, span in zip(rows, spans, strict=False)
    ]


def state_table(spans: Sequence[StateSpan], rows: int) -> NDArray[np.int32]:
    """Return `StateBatch`'s table, padded to so many rows."""
    table = np.zeros((rows, len(StateSpan._fields)), dtype=np.int32)
    if spans:
        table[: len(spans)] = spans
    return table


def empty_state_table(rows: int, place: torch.device) -> Tensor:
    return torch.empty(rows, len(StateSpan._fields), dtype=torch.int32, device=place)
