"""Prices what sequences hold of the cache: pages, windows and recurrent states.

All of it is counted in tokens, of which each stands for `kv_bytes_per_token`. Take a state of 60 MiB, and 20 KiB a
token. A sequence of 1,000 tokens then holds 4,072, and a quarter as many run at once as their pages alone would allow.
"""

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.values import Values
from realplan.planner.spec.cache import SPARE_STATES
from realplan.planner.spec.stages import summed


def kv_bytes_per_token(layouts: LayoutBatch) -> int:
    """Return what a token takes on a device. Where no layer has attention, states are counted in bytes."""
    return max(1, layouts.cache.token_bytes)


def shares_prompts(layouts: LayoutBatch) -> bool:
    """Say whether a prompt's samples share its prefill and its pages."""
    return layouts.engine.shares_recurrent_prompts or not layouts.cache.state_bytes


def state_tokens(layouts: LayoutBatch, draft_tokens: Values = 0) -> Values:
    """Return the size of one running sequence's recurrent state."""
    sizes = layouts.cache
    if not sizes.state_bytes:
        return 0
    drafted_bytes = sizes.state_bytes if layouts.engine.has_state_per_draft else sizes.drafted_bytes
    return (sizes.state_bytes + draft_tokens * drafted_bytes) / kv_bytes_per_token(layouts)


def tokens_for(layouts: LayoutBatch, sequences: Values, draft_tokens: Values = 0) -> Values:
    """Return the cache in which so many sequences can reach the cap."""
    longest = layouts.engine.in_pages(layouts.costs.job.lengths.longest)
    return sequences * longest + (sequences + SPARE_STATES) * state_tokens(layouts, draft_tokens)


def held_tokens(
    layouts: LayoutBatch, sequences: Values, running: Values, paged: Values, draft_tokens: Values = 0
) -> Values:
    """Return the cache that lets these run at once, of a replica's `sequences`, when they have `paged` tokens."""
    paged = with_windows_freed(layouts, running, paged)
    if not layouts.cache.state_bytes:
        return paged
    state = state_tokens(layouts, draft_tokens)
    if not layouts.engine.splits_cache:
        return paged + running * state
    # As in `CacheSizes.split`, states and pages grow in a fixed ratio until every sequence has a state.
    usual = layouts.costs.job.usual_cached_tokens
    for_pages = paged + state * np.minimum(paged / usual, sequences)
    return np.maximum(for_pages, running * (usual + state)) + SPARE_STATES * state


def paged_share(layouts: LayoutBatch) -> Values:
    """Return the share of a usual sequence's cache that is not its state."""
    usual = layouts.costs.job.usual_cached_tokens
    return usual / (usual + state_tokens(layouts))


def with_windows_freed(layouts: LayoutBatch, running: Values, paged: Values) -> Values:
    """Return what is left of these sequences' tokens where layers with a window keep no more than that."""
    window, engine = layouts.shape.sliding_window, layouts.engine
    if not (window and engine.frees_windows and len(layouts.blocks) > 1):
        return paged
    rooflines, total = [each.roofline for each in layouts.blocks], layouts.stages.total
    values = [each.block.mixer.cached_values for each in rooflines]
    windowed = (value * (each.kind.mixer == "windowed") for value, each in zip(values, rooflines, strict=True))
    behind = np.maximum(0, paged - running * (engine.in_pages(window) + engine.page_tokens))
    return paged - behind * summed(total, windowed) / summed(total, values)
