"""Converts between a serving engine's fraction of the device and the KV cache that its weights leave of that."""

from dataclasses import replace
from decimal import ROUND_DOWN, Context

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import kv_bytes_per_token, part_bytes
from realplan.planner.cost.calls.option_costs import PREFILL_TOKENS, price_options
from realplan.planner.cost.model import CostModel
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.rules import device_bytes, tensor_room_bytes
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement, layout_of
from realplan.planner.units import GIB

GENERATE = "actor_generate"


class EngineMemory:
    """Gives one engine's memory, in GiB on a device."""

    def __init__(self, job: Job, entry: CallEntry) -> None:
        costs, call = CostModel(job), job.dataflow[GENERATE]
        layouts = self._layouts = LayoutBatch.of(costs, call.model, layout_of(job, GENERATE, entry))
        self.device = costs.memory_bytes / GIB
        self.least_cache = self.cache_for(job.lengths.longest)
        self.fixed: float = part_bytes(layouts, "weights").item() / GIB
        self.needs_cache_for_context = layouts.engine.needs_cache_for_context
        if layouts.engine.fraction_covers_activations:
            smallest = entry.model_copy(update={"kv_cache_gib": self.least_cache})
            self.fixed += price_options(layouts, call, smallest).working_bytes.item() / GIB - self.least_cache

    def cache_for(self, tokens: int) -> float:
        return float(self._layouts.engine.in_pages(tokens)) * kv_bytes_per_token(self._layouts) / GIB

    def cache(self, fraction: float) -> float:
        """Return the KV cache that a fraction gives, cut to the three digits that a plan states."""
        exact = tensor_room_bytes(fraction * self.device) - self.fixed
        return float(Context(prec=3, rounding=ROUND_DOWN).create_decimal_from_float(exact))

    def fraction(self, cache: float) -> float:
        """Return the shortest decimal that gives this cache."""
        exact = device_bytes(cache + self.fixed) / self.device
        rounded_up: list[float] = [(exact * 10**digits // 1 + 1) / 10**digits for digits in range(1, 10)]
        return next((fraction for fraction in rounded_up if self.cache(fraction) == cache), rounded_up[3])


def rollout_entry(
    config: Config,
    job: Job,
    notes: Notes,
    fraction_key: str,
    entry: CallEntry,
    prefill_tokens: int | None = None,
    context_key: str | None = None,
) -> CallEntry:
    """Return the entry of the rollout engine's call.

    `entry` has the layout, and gains the budgets. `context_key` is the engine's own cap on a sequence.
    """
    fraction = config.number(fraction_key)
    notes.require(0 < fraction <= 1, f"{config.name(fraction_key)} must be above 0 and at most 1, not {fraction:g}")
    tokens = max(prefill_tokens or PREFILL_TOKENS, job.lengths.prompt.max)
    entry = entry.model_copy(update={"micro_batch_tokens": tokens})
    engine = EngineMemory(job, entry)
    cache = engine.cache(min(fraction, 1))
    least_cache, longest = engine.least_cache, "longest sequence"
    if context_key and (context := config.optional(context_key)):
        if context < job.lengths.longest:
            notes.unmodelled[f"sequences that are cut at {context:,} tokens ({context_key})"] = "less memory"
        elif context > job.lengths.longest and engine.needs_cache_for_context:
            least_cache, longest = engine.cache_for(context), f"sequence of {context_key} {context}"
    if cache < least_cache:
        needed = device_bytes(engine.fixed + least_cache)
        notes.starved_by = needed / max(fraction * engine.device, 1e-9)
        notes.starved = (
            f"{config.name(fraction_key)} {fraction:g} gives the rollout engine {fraction * engine.device:,.1f} GiB, "
            f"and its weights and the KV cache of one {longest} need {needed:,.1f}"
        )
    return entry.model_copy(update={"kv_cache_gib": max(cache, engine.least_cache)})


def fraction_of(job: Job, placement: Placement) -> float:
    engine = EngineMemory(job, replace(placement, options=replace(placement.options, kv_cache_gib=None)).to_entry())
    return engine.fraction(placement.options.kv_cache_gib or 2 * engine.least_cache)
