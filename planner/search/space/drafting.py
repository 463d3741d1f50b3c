"""Chooses `draft_tokens` for each layout of a generate call."""

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token, tokens_for
from realplan.planner.cost.calls.drafts import drafts_to_try
from realplan.planner.cost.calls.generation import generation_time_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import PREFILL_TOKENS
from realplan.planner.cost.values import Values
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.dataflow import Call
from realplan.planner.units import GIB

# The cost model cannot tell a smaller share of a call's time from nothing.
LEAST_DRAFT_GAIN = 0.02
# Of drafts that are this near the fastest, the shortest loses least if fewer tokens are accepted than expected.
_AS_FAST = 0.0025


def best_drafts(layouts: LayoutBatch, call: Call, pin: CallEntry, room_bytes: Values) -> Values:
    """Return a column with each layout's choice, which is made for the largest KV cache that it has room for."""
    drafts = drafts_to_try(layouts.costs, pin)
    if len(drafts) == 1:
        return np.full(layouts.dp.shape, drafts[0])
    cache_bytes = pin.kv_cache_gib * GIB if pin.kv_cache_gib else room_bytes
    cache_tokens = np.maximum(cache_bytes / kv_bytes_per_token(layouts), tokens_for(layouts, 1))
    time_s = generation_time_s(layouts, call, PREFILL_TOKENS, cache_tokens, drafts)
    least_s = time_s.min(axis=1, keepdims=True)
    shortest = drafts[np.argmax(time_s <= (1 + _AS_FAST) * least_s, axis=1, keepdims=True)]
    return shortest * (least_s <= (1 - LEAST_DRAFT_GAIN) * time_s[:, :1])
