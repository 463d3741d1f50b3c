"""Bounds generation's time and memory from below, for every KV budget, size of prefill and draft that a plan states.

Decoding's time changes with the KV budget only where a stretch needs one more wave. Take two stretches whose sequences
hold 90 and 60 tokens, and room for 100. Down to a budget of 90, both run at once. Below that the first takes two
waves, below 60 the second does too, below 45 the first takes three, and so on. Each such interval of budgets gets its
own time, and the memory of its lower end.
"""

from dataclasses import replace

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token, tokens_for
from realplan.planner.cost.calls.drafts import drafts_to_try, tokens_gained
from realplan.planner.cost.calls.engine_step import decoding_context, one_token_s, stage_times, step_rates
from realplan.planner.cost.calls.flow_work import queued_waves
from realplan.planner.cost.calls.generation import (
    most_sequences,
    prefill_context,
    prefilled_tokens,
    running_and_cached,
    waves_of,
)
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import generation_bytes, part_bytes
from realplan.planner.cost.calls.parking import unfilled_wave_s, with_turns_s
from realplan.planner.cost.calls.workload import dispatch_s
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, graph_sequences
from realplan.planner.rules import tensor_room_bytes
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.dataflow import Call
from realplan.planner.units import GIB

# So many numbers of waves are priced for each stretch, from the fewest that fit. The last stands for all that follow.
_WAVE_COUNTS = 8
_GRAPH_SIZES = np.unique(graph_sequences(np.arange(1, DECODE_BATCH_SEQUENCES + 1)))


def generation_floors(layouts: LayoutBatch, call: Call, entry: CallEntry, room_bytes: Values) -> tuple[Values, Values]:
    """Return times and working bytes, with a row for each layout.

    Whatever budgets fit in `room_bytes`, some column is no slower and no larger.
    """
    lengths, token_bytes = layouts.costs.job.lengths, kv_bytes_per_token(layouts)
    least_tokens = np.full(layouts.dp.shape, (entry.kv_cache_gib or 0) * GIB / token_bytes)
    most_tokens, drafts = _most_tokens(layouts, entry, room_bytes), drafts_to_try(layouts.costs, entry)
    running, cached = running_and_cached(layouts, call, drafts.min())
    borders, decoding_s = _decoding_intervals(layouts, call, running, cached, most_tokens, drafts)
    lower_ends, upper_ends = np.hstack([borders, least_tokens]), np.hstack([most_tokens, borders])

    prefill_s = _least_prefill_s(layouts, call, prefilled_tokens(layouts, call, cached, upper_ends))
    slowdown = layouts.costs.observed_slowdown(call, layouts.engine_key)
    time_s = (dispatch_s(layouts, call) + prefill_s + decoding_s) * slowdown
    cache_tokens = np.maximum(lower_ends, least_tokens)
    return time_s, generation_bytes(layouts, lengths.prompt.max, most_sequences(layouts, call), cache_tokens)


def least_parts_s(layouts: LayoutBatch, call: Call) -> Values:
    """Return the least time until decoding starts, and of each stretch, along a first axis, within the pins."""
    costs, entry = layouts.costs, layouts.costs.job.pin.get(call.name) or CallEntry()
    room_bytes = tensor_room_bytes(costs.memory_bytes) - part_bytes(layouts, "weights")
    most_tokens, drafts = _most_tokens(layouts, entry, room_bytes), drafts_to_try(costs, entry)
    running, cached = running_and_cached(layouts, call, drafts.min())
    prefill_s = _least_prefill_s(layouts, call, prefilled_tokens(layouts, call, cached, most_tokens))
    _, stretches_s = _stretches_s(layouts, call, running, cached, most_tokens, drafts)
    parts_s = np.vstack([(dispatch_s(layouts, call) + prefill_s).T, stretches_s.min(axis=(0, 3))])
    return parts_s * costs.observed_slowdown(call, layouts.engine_key)


def _most_tokens(layouts: LayoutBatch, entry: CallEntry, room_bytes: Values) -> Values:
    """Return the tokens of the largest cache: the pinned one, or all that there is room for."""
    token_bytes = kv_bytes_per_token(layouts)
    if entry.kv_cache_gib:
        return np.full(layouts.dp.shape, entry.kv_cache_gib * GIB / token_bytes)
    return np.maximum(room_bytes / token_bytes, tokens_for(layouts, 1))


def _stretches_s(
    layouts: LayoutBatch, call: Call, running: Values, cached: Values, most_tokens: Values, drafts: Values
) -> tuple[Values, Values]:
    """Return some numbers of waves for each stretch, from the fewest that fit, and its time in so many.

    The times have a further first axis, for each of `drafts`.
    """
    queued = np.minimum(queued_waves(layouts), running)
    waves = waves_of(layouts, running, cached, most_tokens) + queued * np.arange(_WAVE_COUNTS)
    batches = running / np.minimum(waves, queued * np.ceil(running / queued))
    token_s = running * _least_drafting_token_s(layouts, batches, decoding_context(layouts, call), drafts)
    # The largest cache with so many waves, as a share of what the sequences hold.
    shares = np.minimum(most_tokens / cached, np.insert(1 / waves[..., :-1], 0, np.inf, axis=-1))
    each_draft = drafts[:, None, None, None] if drafts.any() else 0
    token_s = token_s - unfilled_wave_s(layouts, call, running, waves, shares, each_draft)
    if len(drafts) > 1 and layouts.cache.state_bytes:
        # A draft makes the states larger, and so may take more waves than `cached` says.
        token_s = np.minimum.accumulate(token_s[..., ::-1], axis=-1)[..., ::-1]
    token_s = with_turns_s(layouts, call, running, token_s, shares, each_draft)
    return waves, work_of(layouts.costs, call).steps * token_s


def _decoding_intervals(
    layouts: LayoutBatch, call: Call, running: Values, cached: Values, most_tokens: Values, drafts: Values
) -> tuple[Values, Values]:
    """Return the KV budgets below which a stretch takes one more wave, largest first, and the times around them.

    Each time is that of the best of `drafts`.
    """
    waves, stretches_s = _stretches_s(layouts, call, running, cached, most_tokens, drafts)
    borders, delays_s = (
        values.swapaxes(-3, -2).reshape(*values.shape[:-3], len(layouts.dp), -1)
        for values in (cached / waves[..., :-1], np.diff(stretches_s))
    )
    rows, largest_first = np.arange(len(borders))[:, None], np.argsort(-borders, axis=1)
    times_s = np.concatenate([stretches_s[..., :1].sum(axis=1), delays_s[:, rows, largest_first]], axis=2)
    return borders[rows, largest_first], times_s.cumsum(axis=2).min(axis=0)


def _least_drafting_token_s(layouts: LayoutBatch, batches: Values, context: Values, drafts: Values) -> Values:
    """Return `_least_token_s` under each of `drafts`. In a batch below the last, verifying them is taken to be free."""
    plain_s = _least_token_s(layouts, batches, context)
    if not drafts.any():
        return plain_s[None]
    drafts = drafts[:, None, None, None]
    token_s = one_token_s(layouts, batches, context, drafts) / batches
    smaller_s = plain_s[..., -1:] / tokens_gained(layouts.costs, drafts)
    return np.where((np.arange(_WAVE_COUNTS) == _WAVE_COUNTS - 1) & (batches > 1), smaller_s, token_s)


def _least_token_s(layouts: LayoutBatch, batches: Values, context: Values) -> Values:
    """Return the time to decode one token in batches of these falling sizes, and in the last or any smaller one.

    A smaller batch is cheaper for each token only where it just fills a CUDA graph, is the largest that has one, or
    is just too small for one more of a pipeline's micro-batches.
    """
    graphed = max(1, layouts.engine.most_graphed_sequences)
    full_graphs = layouts.pp * np.unique(np.minimum(_GRAPH_SIZES, graphed))
    last = batches[..., -1:]
    just_too_small = np.maximum(np.minimum(np.floor(last), layouts.pp) - 1e-6, np.minimum(1, last))
    smaller_graphs = full_graphs[full_graphs < last.max(initial=0)]
    sizes = np.concatenate([batches, np.minimum(smaller_graphs, last), just_too_small], axis=2)
    token_s = one_token_s(layouts, sizes, context) / sizes
    token_s[..., _WAVE_COUNTS - 1] = token_s[..., _WAVE_COUNTS - 1 :].min(axis=2)
    return token_s[..., :_WAVE_COUNTS]


def _least_prefill_s(layouts: LayoutBatch, call: Call, tokens: Values) -> Values:
    """Return the least time to prefill so many tokens, in passes of any size. The first column has the fewest.

    Between two neighbouring sizes, a token is taken to cost no less than at the cheaper of them.
    """
    prompt, fewest = layouts.costs.job.lengths.prompt, tokens[:, :1]
    # Passes are of equal size, and so at least half as large as the smallest budget, which is one prompt.
    octaves = np.arange(np.floor(np.log2(prompt.moment(1))) - 1, np.log2(tokens.max()) + 0.5, 0.5)
    sizes = np.minimum(2**octaves, tokens.max(axis=1, keepdims=True))
    times = replace(stage_times(layouts, "block_prefill_s", sizes, prefill_context(layouts, call), 1), head_s=0.0)
    rates = step_rates(layouts)
    token_s = (times.slowest_s * rates.prefill_factor + rates.step_s) / sizes
    filling_s = (times.latency_s - times.slowest_s) * rates.prefill_factor
    between_s = fewest * np.minimum(token_s[:, :-1], token_s[:, 1:]) + filling_s[:, :-1]
    return between_s.min(axis=1, keepdims=True) + (tokens - fewest) * token_s.min(axis=1, keepdims=True)
