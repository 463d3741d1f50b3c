"""Says what `kv_cache_gib` pays for, and how the runtime divides it between pages and recurrent states."""

import math
from functools import lru_cache
from typing import NamedTuple

from realplan.planner.models.shape import Shape
from realplan.planner.spec.stages import kinds_of, stages_of, summed
from realplan.planner.units import GIB

# Beside the running sequences' states is one from the end of the newest prompt, which its samples start from.
SPARE_STATES = 1


class CacheSizes(NamedTuple):
    """Holds what a generating replica keeps on a device. Each figure is that of the stage in which it is largest."""

    # For each token. A window does not lessen it.
    token_bytes: int
    # For each running sequence, and what each token of `draft_tokens` adds to that.
    state_bytes: int
    drafted_bytes: int

    def with_drafts(self, draft_tokens: int) -> "CacheSizes":
        return self._replace(state_bytes=self.state_bytes + draft_tokens * self.drafted_bytes)

    def bytes_for(self, sequences: int, tokens_each: int) -> int:
        return sequences * tokens_each * self.token_bytes + (sequences + SPARE_STATES) * self.state_bytes

    def sequence_bytes(self, tokens: int) -> int:
        return tokens * self.token_bytes + self.state_bytes

    def sequences_in(self, budget_gib: float, tokens_each: int) -> int:
        """Return how many sequences of this length a budget holds."""
        free_bytes = budget_gib * GIB - SPARE_STATES * self.state_bytes
        return max(0, int(free_bytes // max(1, self.sequence_bytes(tokens_each))))

    def gib_for(self, sequences: int, tokens_each: int) -> float:
        """Return the budget that holds this many sequences, rounded up to as few digits as keep it that many."""
        exact = self.bytes_for(sequences, tokens_each) / GIB
        rounded = (math.ceil(exact * 10**digits) / 10**digits for digits in range(2, 12))
        return next((gib for gib in rounded if self.sequences_in(gib, tokens_each) == sequences), exact)

    def split(self, budget_bytes: float, sequences: int, usual_tokens: float, longest_tokens: int) -> tuple[int, int]:
        """Return how many of these sequences have a state and so can run at once, and the tokens that the rest holds.

        The budget goes to as many as it holds at `usual_tokens` each. One longest sequence always has room.
        """
        slots, free_bytes = sequences, budget_bytes - SPARE_STATES * self.state_bytes
        if self.state_bytes:
            usual = free_bytes // (self.state_bytes + usual_tokens * self.token_bytes)
            beside_longest = (free_bytes - longest_tokens * self.token_bytes) // self.state_bytes
            slots = max(1, int(min(usual, beside_longest, sequences)))
        most = sequences * longest_tokens
        tokens = int((free_bytes - slots * self.state_bytes) // self.token_bytes) if self.token_bytes else most
        return slots, min(max(tokens, longest_tokens), most)


@lru_cache(maxsize=4096)
def cache_sizes(shape: Shape, tp: int, stage_layers: tuple[int, ...], value_bytes: int) -> CacheSizes:
    kinds, fullest = kinds_of(shape), stages_of(shape, stage_layers).fullest
    cached = [shape.cached_values(kind, tp) * value_bytes for kind in kinds]
    token_bytes = max(summed(counts, cached) for counts in fullest)
    if not (recurrence := shape.recurrence):
        return CacheSizes(token_bytes, 0, 0)
    layers = max(summed(counts, (kind.is_recurrent for kind in kinds)) for counts in fullest)
    # A state has its matrices, and the last projected rows: those that the convolution reads, and a draft's.
    matrices_bytes = recurrence.model_copy(update={"conv_kernel": 0}).state_bytes(tp, value_bytes)
    row_bytes = (recurrence.conv_width + recurrence.value_width + 2 * recurrence.value_heads) // tp * value_bytes
    state_bytes = matrices_bytes + (recurrence.conv_kernel - 1) * row_bytes
    return CacheSizes(token_bytes, layers * state_bytes, layers * row_bytes)
