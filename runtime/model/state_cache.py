"""Holds the recurrent layers' state in a pool of slots, and describes an engine step's place in it to the device."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, most_stepped_tokens
from realplan.runtime.device.device import Device
from realplan.runtime.kernels.interface import DeltaWeights, StateBatch, StateSpan
from realplan.runtime.model.kv_cache import Span


class StateCache:
    """Has, for each layer and slot, the heads' states and a ring of the last projected rows.

    The convolution looks back on the ring. It also keeps a step's drafts until it is known which were accepted, so
    rejecting one undoes nothing and needs no second state.
    """

    # The engine step that was prepared last.
    batch: StateBatch

    def __init__(self, layers: int, slots: int, draft_tokens: int, like: DeltaWeights) -> None:
        (channels, taps), heads = like.conv.shape, len(like.log_rate)
        self.states = like.conv.new_zeros(layers, slots, heads, like.key_dim, len(like.norm), dtype=torch.float32)
        width = channels + like.value_width + 2 * heads
        self.recent = like.conv.new_zeros(layers, slots, max(1, taps - 1 + draft_tokens), width)
        self._table = like.conv.new_empty(DECODE_BATCH_SEQUENCES, len(StateSpan._fields), dtype=torch.int32)

    @property
    def tensors(self) -> list[Tensor]:
        """Return all whose addresses a CUDA graph records."""
        return [self.states, self.recent, self._table]

    def prepare(self, spans: Sequence[Span], rows: int, device: Device) -> None:
        """Send an engine step to the device, padded to `rows` spans."""
        placed = state_spans(spans)
        table = device.upload(state_table(placed, rows), into=self._table[:rows])
        self.batch = StateBatch(table, placed, most_stepped_tokens(device.is_cpu))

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
