"""Follows a generating call through time: how many sequences run, and how long their drafts are."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.engine_step import decoding_context, decoding_step
from realplan.planner.cost.calls.generation import running_and_cached, token_time_s, waves_of
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import prices_of_run
from realplan.planner.cost.calls.run_cost import cost_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Run


class DecodingCurve(NamedTuple):
    """Holds stretches of decoding, which lie between `edges_s`. Before the first edge the call prefills."""

    edges_s: Values
    # On all replicas together.
    unfinished: Values
    drafted: Values


def decoding_curve(costs: CostModel, run: Run, resumed: Run | None = None) -> DecodingCurve:
    """Return the curve of a call on all its samples, or up to the pause and then as the run `resumed` has it."""
    whole = _in_one_layout(costs, run)
    if not (resumed and (tail_s := cost_of(costs, resumed).time_s)):
        return whole
    pause_s = cost_of(costs, replace(run, samples="finished", tail=resumed.tail)).time_s
    tail = _in_one_layout(costs, replace(run, layout=resumed.layout))
    done = np.clip((pause_s - whole.edges_s[:-1]) / np.maximum(np.diff(whole.edges_s), 1e-12), 0, 1)
    head, rest = done > 0, done < 1
    left_s = ((1 - done) * np.diff(tail.edges_s))[rest]
    # The tail's new prefill is spread over its stretches.
    edges_s = [*whole.edges_s[:-1][head], pause_s, *(pause_s + tail_s * left_s.cumsum() / left_s.sum())]
    parts = (np.concatenate([before[head], after[rest]]) for before, after in zip(whole[1:], tail[1:], strict=True))
    return DecodingCurve(np.array(edges_s), *parts)


def _in_one_layout(costs: CostModel, run: Run) -> DecodingCurve:
    layouts, call, drafts = LayoutBatch.of(costs, run.call.model, run.layout), run.call, run.options.draft_tokens
    prices, work = prices_of_run(layouts, run), work_of(costs, call)
    running, cached = running_and_cached(layouts, call, drafts)
    times_s = work.steps * token_time_s(layouts, call, running, cached, prices.cache_tokens, drafts)
    decoded_s = np.append(0, times_s.cumsum()) * costs.observed_slowdown(call, run.layout.engine)
    batch = running / waves_of(layouts, running, cached, prices.cache_tokens)
    drafted = decoding_step(layouts, batch, decoding_context(layouts, call), drafts).drafted + np.zeros_like(batch)
    unfinished = np.maximum(1, work.sequences * work.alive)
    return DecodingCurve(prices.time_s.item() - decoded_s[-1] + decoded_s, unfinished.ravel(), drafted.ravel())
