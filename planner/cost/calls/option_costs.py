"""Prices the options that a call can take under given layouts, each with its time and its working memory."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token, tokens_for
from realplan.planner.cost.calls.generation import (
    generation_time_s,
    most_sequences,
    replica_prompts,
    round_sequences,
    running_and_cached,
)
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import (
    TrainingMemory,
    generation_bytes,
    inference_bytes,
    part_bytes,
    training_memory,
)
from realplan.planner.cost.calls.passes import TrainingTimes, inference_time_s, training_times
from realplan.planner.cost.calls.pause import Pause, paused_times_s
from realplan.planner.cost.calls.workload import padded_tokens, replica_sequences, unlucky_tokens
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import Run
from realplan.planner.rules import tensor_room_bytes
from realplan.planner.spec.call_entry import CallEntry, Recompute
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options, Placement
from realplan.planner.units import GIB

# Beyond this a larger micro-batch is no faster on any device.
LARGEST_USEFUL_TOKENS = 131_072
# Prefill runs near its best speed at this size, and leaves memory to the KV cache.
PREFILL_TOKENS = 8192
# Filling a device must gain at least this share of a call's time to be preferred.
FULL_DEVICE_GAIN = 0.01
# KV budgets, as shares of what the batch is expected to need at its peak. The first leaves room for an unlucky batch.
_CACHE_SHARES = 2 ** np.array([0.25, 0, -0.25, -0.5, -0.75, -1, -1.25, -1.5, -2, -2.5, -3, -4, -5, -7, -np.inf])
# Where memory limits the cache, those are too far apart. These are shares of the room beside the weights.
_ROOM_SHARES, _LEAST_ROOM_SHARE = 0.975 ** np.arange(1, 48), 2 / 3
# Overheads and activations take up to this much of that room, which is most of it beside large weights.
_MOST_BESIDE_CACHE_BYTES, _SHARES_OF_LITTLE_ROOM = 8 * GIB, 0.93 ** np.arange(1, 40)


class TrainingColumns(NamedTuple):
    """Holds the columns that have one kind of recomputation. The times are before any observed slowdown."""

    times: TrainingTimes
    memory: TrainingMemory


@dataclass(frozen=True)
class OptionCosts:
    """Holds a call's prices, in arrays with a row for each layout and a column for each choice of options."""

    layouts: LayoutBatch
    call: Call
    entry: CallEntry
    time_s: Values
    working_bytes: Values
    budget_tokens: Values
    _: KW_ONLY
    # Inference and training: the micro-batches of the busiest replica in one update.
    micro_batches: Values = None
    # The columns that a search chooses from. Any others are there for the bound.
    tried: Values = field(default_factory=lambda: slice(None))
    # Training.
    recompute: Sequence[Recompute] = ()
    training: tuple[TrainingColumns, ...] = ()
    # Generation. `tail_s` is the part of `time_s` after the pause, and `tail_bytes` the working memory then.
    cache_tokens: Values = None
    tail_s: Values = 0.0
    tail_bytes: Values = 0.0

    def options(self, row: int, column: int) -> Options:
        entry, layouts, kv_cache_gib = self.entry, self.layouts, self.entry.kv_cache_gib
        if self.call.verb == "generate" and not kv_cache_gib:
            kv_cache_gib = float(f"{self.cache_tokens[row, column] * kv_bytes_per_token(layouts) / GIB:.3g}")
        tokens = entry.micro_batch_tokens or int(self.budget_tokens[row, column])
        return Options(
            micro_batch_tokens=None if entry.micro_batch_sequences else tokens,
            micro_batch_sequences=entry.micro_batch_sequences,
            recompute=self.recompute[column] if self.recompute else "none",
            sequence_parallel=_sequence_parallel(layouts, self.call, entry),
            kv_cache_gib=kv_cache_gib,
            fused_memory_factor=entry.fused_memory_factor,
            draft_tokens=entry.draft_tokens or 0,
        )

    @property
    def ranking(self) -> Values:
        """Return each row's columns that a search chooses from, the fastest first."""
        time_s, working = self.time_s[:, self.tried], self.working_bytes[:, self.tried]
        columns = np.arange(self.time_s.shape[1])[self.tried]
        return columns[np.lexsort((working, with_fullness(time_s, working, self.layouts.costs)))]

    def fastest_that_fits(self, row: int, free_bytes: float, free_in_tail: float = np.inf) -> int:
        """Return the column of the fastest choice that fits, or else of the smallest."""
        excess = np.maximum(self.working_bytes - free_bytes, self.tail_bytes - free_in_tail)[row]
        return next(int(column) for column in self.ranking[row] if excess[column] <= max(0, excess.min()))


def with_fullness(time_s: Values, working_bytes: Values, costs: CostModel) -> Values:
    return time_s * (1 + FULL_DEVICE_GAIN * (working_bytes / costs.memory_bytes))


def price_options(layouts: LayoutBatch, call: Call, entry: CallEntry) -> OptionCosts:
    """Price a call's options under each layout. Keys that the entry gives are fixed, and the others vary.

    Generation drafts only if the entry says so.
    """
    if call.verb != "generate":
        return _pass_prices(layouts, call, entry, *_pass_sizes(layouts, call, entry))
    return generation_prices(layouts, call, entry, Pause.of(layouts, entry.tail) if entry.tail else None)


def price_every_pass_size(layouts: LayoutBatch, call: Call, entry: CallEntry) -> OptionCosts:
    """Price the options of inference or training, and beside them every number of micro-batches that a plan can get.

    Time depends only on that number. Each is charged the memory of the fewest tokens that any budget needs for it.
    """
    if entry.micro_batch_tokens or entry.micro_batch_sequences:
        return price_options(layouts, call, entry)
    lengths, sequences = layouts.costs.job.lengths, replica_sequences(layouts, call)
    # Either the micro-batches or the sequences in each are no more than the square root of all sequences.
    few = np.minimum(np.arange(1, np.ceil(np.sqrt(sequences.max())) + 1), sequences)
    every_count = np.maximum(np.hstack([few, np.ceil(sequences / few)]), call.together)
    budgets, counts = _pass_sizes(layouts, call, entry)
    all_budgets = np.hstack([budgets, np.maximum(every_count * lengths.mean, lengths.longest)])
    prices = _pass_prices(layouts, call, entry, all_budgets, np.hstack([counts, every_count]))
    return replace(prices, tried=np.arange(prices.time_s.shape[1]) % all_budgets.shape[1] < budgets.shape[1])


@lru_cache(maxsize=512)
def prices_on(costs: CostModel, call: Call, layout: Layout, entry: CallEntry) -> OptionCosts:
    """Price a call's options under one layout, and remember them. Variants of a plan have most of theirs in common."""
    return price_options(LayoutBatch.of(costs, call.model, layout), call, entry)


def entry_of_run(run: Run) -> CallEntry:
    """Return the entry that fixes every option as the run has it."""
    return Placement(run.call_layout, run.options, tail=run.tail if run.call.verb == "generate" else None).to_entry()


def prices_of_run(layouts: LayoutBatch, run: Run, **changes: Any) -> OptionCosts:
    """Price a run under other layouts, or with some of its options changed."""
    return price_options(layouts, run.call, entry_of_run(replace(run, options=replace(run.options, **changes))))


def _as_observed(prices: OptionCosts) -> OptionCosts:
    slowdown = prices.layouts.costs.observed_slowdown(prices.call, prices.layouts.engine_key)
    return replace(prices, time_s=prices.time_s * slowdown, tail_s=prices.tail_s * slowdown)


def _ladder(top: float) -> Values:
    """Return 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32 and so on, up to the first that reaches `top`."""
    rungs = np.concatenate([[1, 2, 3], np.outer(2 ** np.arange(24), [4, 5, 6]).ravel()])
    return rungs[: np.searchsorted(rungs, top) + 1]


def _sequence_parallel(layouts: LayoutBatch, call: Call, entry: CallEntry) -> bool:
    return layouts.tp > 1 and (call.verb == "train" if entry.sequence_parallel is None else entry.sequence_parallel)


def _micro_batches(
    entry: CallEntry, usual: Values, longest: int, mean: float, sequences: Values
) -> tuple[Values, Values]:
    """Return token budgets, cut to what the sequences can fill, and how many sequences of mean length each takes."""
    if entry.micro_batch_sequences:
        count = np.minimum(entry.micro_batch_sequences, sequences)
        return count * longest, count
    budgets = np.minimum(entry.micro_batch_tokens or usual, sequences * longest)
    return budgets, np.maximum(1, np.floor(budgets / mean))


def _pass_sizes(layouts: LayoutBatch, call: Call, entry: CallEntry) -> tuple[Values, Values]:
    """Return the tokens that each micro-batch to try has memory for, and its sequences."""
    lengths, sequences = layouts.costs.job.lengths, replica_sequences(layouts, call)
    smallest = layouts.costs.job.longest_input(call)
    usual = smallest * _ladder(min(sequences.max() / call.together, LARGEST_USEFUL_TOKENS / smallest))
    budgets, counts = _micro_batches(entry, usual, lengths.longest, lengths.mean, sequences)
    if layouts.engine.pads_micro_batches:
        budgets = padded_tokens(lengths, budgets, counts, is_counted=bool(entry.micro_batch_sequences))
    elif not layouts.engine.sizes_for_cap and entry.micro_batch_sequences:
        budgets = unlucky_tokens(lengths, counts)
    elif not layouts.engine.sizes_for_cap and entry.micro_batch_tokens:
        # A config's budget may be more than a replica's share can fill.
        budgets = np.minimum(budgets, unlucky_tokens(lengths, sequences))
    return budgets, counts


def _pass_prices(layouts: LayoutBatch, call: Call, entry: CallEntry, budgets: Values, counts: Values) -> OptionCosts:
    lengths, sequences = layouts.costs.job.lengths, replica_sequences(layouts, call)
    micro_batches, sequence_parallel = np.ceil(sequences / counts), _sequence_parallel(layouts, call, entry)
    if call.verb == "infer":
        layouts = replace(layouts, adapters_off=True) if call.adapters_off else layouts
        time_s, working = (
            inference_time_s(layouts, call, micro_batches, sequence_parallel),
            inference_bytes(layouts, budgets),
        )
        return _as_observed(OptionCosts(layouts, call, entry, time_s, working, budgets, micro_batches=micro_batches))

    recomputes: list[Recompute] = [entry.recompute] if entry.recompute else ["none", "full"]
    memories = (training_memory(layouts, budgets, recompute, sequence_parallel) for recompute in recomputes)
    training = tuple(
        map(TrainingColumns, training_times(layouts, call, micro_batches, recomputes, sequence_parallel), memories)
    )
    time_s = np.hstack([times.passes_s + times.optimizer_s for times, _ in training])
    working = np.hstack([memory.peak_bytes(sequences * lengths.longest / budgets) for _, memory in training])
    columns = [recompute for recompute in recomputes for _ in range(budgets.shape[1])]
    prices = OptionCosts(
        layouts,
        call,
        entry,
        time_s,
        working,
        np.tile(budgets, len(training)),
        recompute=columns,
        training=training,
        micro_batches=micro_batches,
    )
    return _as_observed(prices)


def generation_prices(
    layouts: LayoutBatch, call: Call, entry: CallEntry, pause: Pause | None, draft_tokens: Values = None
) -> OptionCosts:
    """Price generation. `draft_tokens` takes the place of the entry's, and may differ between the layouts."""
    lengths, given_gib = layouts.costs.job.lengths, entry.kv_cache_gib
    drafts = (entry.draft_tokens or 0) if draft_tokens is None else draft_tokens
    cache_gib = np.full(layouts.dp.shape, given_gib) if given_gib else _cache_choices_gib(layouts, call, pause, drafts)
    cache_tokens = cache_gib * GIB / kv_bytes_per_token(layouts)
    stated = entry.micro_batch_tokens or (entry.micro_batch_sequences or 0) * lengths.prompt.max
    budget = stated or max(lengths.prompt.max, PREFILL_TOKENS)
    budgets, prefill_tokens = _prefill_sizes(layouts, call, entry, budget)
    working = generation_bytes(layouts, budgets, most_sequences(layouts, call), cache_tokens, drafts)
    if pause:
        again = np.minimum(budget, pause.sequences() * lengths.longest)
        head_s, tail_s = paused_times_s(layouts, call, prefill_tokens, cache_tokens, pause, again, drafts)
        tail_bytes = pause.working_bytes(layouts, again, cache_tokens, drafts)
        time_s, budgets = head_s + tail_s, np.maximum(budgets, again)
    else:
        time_s, tail_s, tail_bytes = generation_time_s(layouts, call, prefill_tokens, cache_tokens, drafts), 0.0, 0.0
    budgets = np.broadcast_to(budgets, time_s.shape)
    prices = OptionCosts(layouts, call, entry, time_s, working, budgets, cache_tokens=cache_tokens)
    return _as_observed(replace(prices, tail_s=tail_s, tail_bytes=tail_bytes))


def _prefill_sizes(layouts: LayoutBatch, call: Call, entry: CallEntry, budget: int) -> tuple[Values, Values]:
    """Return the tokens that a pass of prefill has memory for, and those that it is expected to have."""
    job, admission = layouts.costs.job, Admission.of(layouts.costs.job)
    prompts = np.ceil(admission.most_running / layouts.dp) if admission else replica_prompts(layouts, call)
    if job.training.partial_rollout_tokens or (job.environment and layouts.costs.has_native_rollouts):
        budgets = np.minimum(budget, prompts * job.batch.samples_per_prompt * job.lengths.longest)
        return budgets, budgets
    prompt = job.lengths.prompt
    budgets, counts = _micro_batches(entry, budget, prompt.max, prompt.moment(1), prompts)
    return budgets, counts * prompt.moment(1)


def _cache_choices_gib(layouts: LayoutBatch, call: Call, pause: Pause | None, drafts: Values) -> Values:
    """Return the KV budgets to try, rounded up to the three digits that a plan states."""
    sequences, size = round_sequences(layouts, call), 1.0
    needed = running_and_cached(layouts, call, drafts)[1].max(axis=0, initial=0)
    if pause:
        size = pause.token_size(layouts)
        needed = np.maximum(needed, size * pause.running_and_cached(call, drafts)[1].max(axis=0, initial=0))
        sequences = np.maximum(sequences, pause.sequences())
    longest, most = (max(1, size) * tokens_for(layouts, count, drafts) for count in (1, sequences))
    costs, token_bytes = layouts.costs, kv_bytes_per_token(layouts)
    room = (tensor_room_bytes(costs.memory_bytes) - part_bytes(layouts, "weights")) / token_bytes
    least_share = _LEAST_ROOM_SHARE * (1 - costs.job.cluster.memory_margin)
    sure_room = room - (costs.memory_bytes - costs.fillable_bytes + _MOST_BESIDE_CACHE_BYTES) / token_bytes
    lower = least_share * room * _SHARES_OF_LITTLE_ROOM
    lower = lower[:, np.any((lower > np.maximum(sure_room, longest)), axis=0)]
    near_the_limit = np.hstack([room * _ROOM_SHARES[least_share < _ROOM_SHARES], lower])
    is_short = np.any(near_the_limit < needed, axis=0)
    tokens = np.hstack([needed * _CACHE_SHARES, np.minimum(near_the_limit[:, is_short], needed)])
    gib = np.clip(tokens, longest, most) * token_bytes / GIB
    unit = 10 ** (np.floor(np.log10(gib)) - 2)
    return (np.floor(gib / unit) + 1) * unit
