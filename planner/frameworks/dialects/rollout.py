"""Converts between a serving engine's fraction of the device and the KV cache that its weights leave of that."""

import decimal
import re
from dataclasses import replace
from typing import Literal, NamedTuple

from realplan.planner.cost.calls.cache import kv_bytes_per_token, tokens_for, with_windows_freed
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import part_bytes
from realplan.planner.cost.calls.option_costs import PREFILL_TOKENS, price_options
from realplan.planner.cost.model import CostModel
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.models.positions import Positions
from realplan.planner.rules import device_bytes, tensor_room_bytes
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement, layout_of
from realplan.planner.units import GIB

GENERATE = "actor_generate"

_ROPE_SCALING = re.compile(r"rope[-_](scaling|parameters)|rotary[-_]scaling|rope[-_]type")
_FROM_CONFIG = "--set models.actor=FOLDER reads its config.json"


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
        """Return the cache for one sequence of so many tokens. Only beyond the job's longest is a window freed."""
        layouts = self._layouts
        longest, paged = map(layouts.engine.in_pages, (layouts.costs.job.lengths.longest, tokens))
        beyond = max(with_windows_freed(layouts, 1, paged), min(paged, longest)) - longest
        return float(tokens_for(layouts, 1) + beyond) * kv_bytes_per_token(layouts) / GIB

    def cache(self, fraction: float) -> float:
        """Return the KV cache that a fraction gives, cut to the three digits that a plan states."""
        exact = tensor_room_bytes(fraction * self.device) - self.fixed
        return float(decimal.Context(prec=3, rounding=decimal.ROUND_DOWN).create_decimal_from_float(exact))

    def fraction(self, cache: float) -> float:
        """Return the shortest decimal that gives this cache."""
        exact = device_bytes(cache + self.fixed) / self.device
        rounded_up: list[float] = [(exact * 10**digits // 1 + 1) / 10**digits for digits in range(1, 10)]
        return next((fraction for fraction in rounded_up if self.cache(fraction) == cache), rounded_up[3])


class Context(NamedTuple):
    """Says how a framework chooses its rollout engine's context length, which is the engine's cap on a sequence."""

    # The setting that gives it, if there is one.
    key: str | None = None
    # What it is otherwise: the model's positions, the longest prompt plus response, or a number of tokens.
    default: Literal["positions", "sequence"] | int = "sequence"
    # What the framework or its engine refuses to start with, where that exceeds the model's positions.
    refuses: Literal["context", "sequence"] | None = None
    # Whether the default and the refusal go by the positions with rope scaling, as the engines themselves do,
    # or by `max_position_embeddings` alone.
    counts_scaling: bool = True
    # The config's own `max_position_embeddings`, where it overrides the model's.
    positions: int | None = None


def rollout_entry(
    config: Config,
    job: Job,
    notes: Notes,
    fraction_key: str,
    entry: CallEntry,
    prefill_tokens: int | None = None,
    context: Context = Context(),  # noqa: B008 (it is immutable)
) -> CallEntry:
    """Return the entry of the rollout engine's call. `entry` has the layout, and gains the budgets."""
    fraction = config.number(fraction_key)
    notes.require(0 < fraction <= 1, f"{config.name(fraction_key)} must be above 0 and at most 1, not {fraction:g}")
    tokens = max(prefill_tokens or PREFILL_TOKENS, job.lengths.prompt.max)
    entry = entry.model_copy(update={"micro_batch_tokens": tokens})
    try:
        engine = EngineMemory(job, entry)
    except ValueError as error:
        raise ValueError(f"in the rollout engine, {error}") from None
    cache = engine.cache(min(fraction, 1))
    length, source = _context_length(config, job, notes, context, engine.needs_cache_for_context)
    least_cache, longest = engine.least_cache, "longest sequence"
    if length > job.lengths.longest and engine.needs_cache_for_context:
        least_cache, longest = engine.cache_for(length), f"sequence of {length:,} tokens ({source})"
    if cache < least_cache:
        given, tensors = fraction * engine.device, engine.fixed + least_cache
        needed = device_bytes(tensors)
        # A context beyond the longest sequence can be cut at no cost, so it gets no benefit of the doubt.
        at_least = tensors if least_cache == engine.least_cache else needed
        notes.starved_by = at_least / max(given, 1e-9)
        notes.starved = (
            f"{config.name(fraction_key)} {fraction:g} gives the rollout engine {given:,.1f} GiB, "
            f"and its weights and the KV cache of one {longest} need {needed:,.1f}"
        )
        if at_least <= given:
            notes.starved += f"; a close call, since {needed - tensors:,.1f} of that is an allowance for the allocator"
    return entry.model_copy(update={"kv_cache_gib": max(cache, engine.least_cache)})


def _context_length(config: Config, job: Job, notes: Notes, context: Context, takes_memory: bool) -> tuple[int, str]:
    """Return the engine's context length and where it comes from, and note what it or the positions cut off."""
    model, longest = job.models.actor, job.lengths.longest
    positions = Positions(context.positions, context.positions) if context.positions else model.positions
    key = config.name(context.key) if context.key else "the context length"
    length, source = longest, "a prompt and its response"
    if context.key and (stated := config.optional(context.key)):
        length, source = stated, key
    elif isinstance(context.default, int):
        length, source = context.default, f"the default of {key}"
    elif context.default == "positions":
        way_out = f"{key} is not set" if context.key else "the engine's default"
        if positions:
            length = positions.scaled if context.counts_scaling else positions.configured
            source = f"the model's positions: {way_out}"
        if takes_memory and (not positions or positions.is_guess):
            taken = f"By its name, {model} has {length:,}" if positions else f"Those of {model} are taken as {length:,}"
            notes.assume(f"The KV cache must hold the model's positions ({way_out}). {taken} ({_FROM_CONFIG}).")
        # What lies beyond the positions is remarked on below.
        length = max(length, longest)
        if context.refuses == "context":
            context = context._replace(refuses=None)
    if length < longest:
        notes.unmodelled[f"sequences that are cut at {length:,} tokens ({source})"] = "less memory"
    if positions:
        _hold_to_positions(config, job, notes, context, positions, (length, source))
    return length, source


def _hold_to_positions(
    config: Config, job: Job, notes: Notes, context: Context, positions: Positions, engine: tuple[int, str]
) -> None:
    """Note a violation or a remark where the engine's context, or the sequences, exceed the model's positions."""
    model, longest = job.models.actor, job.lengths.longest
    length, source = engine if context.refuses == "context" else (longest, "a prompt and its response")
    limit = positions.scaled if context.counts_scaling else positions.configured
    sets_scaling = any(_ROPE_SCALING.search(f"{key} {value}") for key, value in config.given.items() if value)
    if context.refuses and length > limit and not (sets_scaling and context.counts_scaling):
        excess = f"{length:,} tokens ({source}) exceed the {limit:,} positions of {model}"
        if positions.is_guess:
            notes.assume(
                f"If its config is the published one, {excess}, and the engine will not start ({_FROM_CONFIG})."
            )
        else:
            notes.require(False, excess)
    elif min(longest, engine[0]) > max(positions.configured, positions.scaled) and not sets_scaling:
        notes.assume(
            f"Sequences of {longest:,} tokens are priced whole, although {model} has {positions.scaled:,} positions"
            f"{' by its name' * positions.is_guess}, and the config sets no rope scaling."
        )


def fraction_of(job: Job, placement: Placement) -> float:
    engine = EngineMemory(job, replace(placement, options=replace(placement.options, kv_cache_gib=None)).to_entry())
    return engine.fraction(placement.options.kv_cache_gib or 2 * engine.least_cache)
