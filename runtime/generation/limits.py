"""States how much one replica may cache, prefill and run at once."""

import sys
from dataclasses import dataclass

from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES
from realplan.planner.spec.lengths import Lengths
from realplan.planner.spec.placement import Options


@dataclass(frozen=True)
class Limits:
    pages: int
    page_tokens: int
    # The most that one step computes or copies beside its spans of one token.
    prefill_tokens: int
    steps_in_flight: int
    mean_response: float
    longest_response: int
    # For how many sequences there is a recurrent state. It is 0 if the model has none.
    state_slots: int = 0

    @property
    def most_running(self) -> int:
        return min(self.state_slots or sys.maxsize, DECODE_BATCH_SEQUENCES * self.steps_in_flight)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


def prefill_budget(options: Options, lengths: Lengths) -> int:
    """Return the most tokens that a call's options let one engine step prefill."""
    return options.micro_batch_tokens or (options.micro_batch_sequences or 1) * lengths.prompt.max
