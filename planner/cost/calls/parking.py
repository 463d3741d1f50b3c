"""Prices decoding whose sequences are parked between turns: observations, waits, and caches that are lost."""

import numpy as np

from realplan.planner.cost.calls.engine_step import decoding_context, one_token_s, stage_times, step_rates
from realplan.planner.cost.calls.flow_work import queued_waves
from realplan.planner.cost.calls.generation_work import pacing_for, work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.turns import Rates, overlapped_s, turns_of
from realplan.planner.cost.values import Values
from realplan.planner.spec.dataflow import Call


def parks(layouts: LayoutBatch) -> bool:
    """Say whether sequences are parked between turns."""
    return bool((turns := turns_of(layouts.costs.job)) and turns.mean_count > 1)


def unfilled_wave_s(
    layouts: LayoutBatch, call: Call, running: Values, waves: Values, cache_share: Values, draft_tokens: Values
) -> Values:
    """Return what an agent saves of a last wave that is partly empty, since others take the place of the parked."""
    if not (parks(layouts) and np.any(cache_share < 1)):
        return 0.0
    least = np.maximum(np.minimum(queued_waves(layouts), running), running / layouts.engine.most_running_sequences)
    context = decoding_context(layouts, call)
    unfilled = np.clip(waves - np.maximum(np.ceil(least), 1 / cache_share), 0, 1)
    return unfilled * one_token_s(layouts, np.ones_like(context), context, draft_tokens)


def with_turns_s(
    layouts: LayoutBatch, call: Call, running: Values, decoding_s: Values, cache_share: Values, draft_tokens: Values
) -> Values:
    """Return the time in which each running agent gains a token, given `decoding_s` for all to draw one.

    `cache_share` is the KV cache over what the sequences hold. The search's floors rest on this: the result never
    falls with a larger `decoding_s`, or with a smaller cache.
    """
    job = layouts.costs.job
    if not (turns := turns_of(job)):
        return decoding_s
    pacing, steps = pacing_for(layouts.costs, call, turns), work_of(layouts.costs, call).steps
    usual, context, queued = pacing.usual, decoding_context(layouts, call), np.minimum(queued_waves(layouts), running)
    sequences, one = running / queued, np.ones_like(context)
    step_s = one_token_s(layouts, one, context, draft_tokens)
    observing_s, all_observing_s = (
        _observing_s(layouts, batch, context, usual, turns.observation) for batch in (one, sequences)
    )
    alone_s = pacing.longest.drawn * step_s + observing_s
    others_s = usual.drawn * np.maximum(0, decoding_s / queued - step_s) + np.maximum(0, all_observing_s - observing_s)
    if np.any((lacking := 1 - cache_share * queued) > 0):
        # What the cache lacks is taken from the parked sequences, each of which is then prefilled again.
        parked = usual.wait_s / overlapped_s(alone_s, alone_s + others_s, usual.wait_s)
        lost = np.clip(lacking / np.maximum(parked, 1e-9), 0, 1)
        again_s = lost * usual.observations * _prefill_pass_s(layouts, context, context)
        alone_s, others_s = alone_s + again_s, others_s + (sequences - 1) * again_s
    pace_s = np.sum(steps * step_s, axis=-3, keepdims=True) / max(1, steps.sum())
    token_s = overlapped_s(alone_s, alone_s + others_s, pacing.slowest_wait_s(pace_s))
    assert job.environment
    # Other frameworks bound their tools in ways of their own.
    answering_s = sequences * usual.wait_s / job.environment.concurrency if layouts.costs.has_native_rollouts else 0
    return queued * np.maximum(token_s, answering_s)


def _observing_s(layouts: LayoutBatch, batch: Values, context: Values, rates: Rates, tokens: float) -> Values:
    """Return what prefilling observations adds to a token of each sequence. They join the engine steps that decode."""
    if not tokens:
        return 0.0
    arrivals, steps = batch * rates.observations, max(rates.drawn, rates.observations)
    passes = -steps * np.expm1(-arrivals / steps)
    # An observation's tokens see the whole context, and not only half of it.
    with_s, without_s = (
        _prefill_pass_s(layouts, batch + more, 2 * context) for more in (arrivals * tokens / passes, 0)
    )
    return passes * np.maximum(0, with_s - without_s)


def _prefill_pass_s(layouts: LayoutBatch, tokens: Values, context: Values) -> Values:
    return stage_times(layouts, "block_prefill_s", tokens, context, 1).latency_s * step_rates(layouts).prefill_factor
