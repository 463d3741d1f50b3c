"""Decides when an engine step verifies drafts, and counts how they fare.

A token's noise is keyed on its position, so a drafted token is accepted exactly when it is the one that is drawn.
"""

from collections.abc import Sequence
from itertools import islice

from realplan.planner.program.limits import LEAST_ACCEPTANCE, draft_length
from realplan.runtime.generation.drafter import Drafter
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.scheduler import EngineStep, Scheduler
from realplan.runtime.samples.draft_counts import DraftCounts

# While too few drafts are accepted, one step in this many guesses a token for its first few sequences, and compares it
# with the draw. That needs no work of the device, and little of the host.
STEPS_BETWEEN_GUESSES, GUESSING_SEQUENCES = 4, 8
# The recent acceptance is over about this many trials.
_RECENT_TRIALS = 200


class Speculator:
    """Adds drafts to engine steps. It goes by tokens alone, so all ranks of a replica decide alike."""

    def __init__(self, drafter: Drafter, draft_tokens: int, is_cpu: bool) -> None:
        self.drafter, self.counts = drafter, DraftCounts()
        self._draft_tokens, self._is_cpu = draft_tokens, is_cpu
        self._recent_hits = self._recent_trials = 0.0
        self._steps_without_drafts = 0

    def propose(self, planned: EngineStep, scheduler: Scheduler, rollouts: Sequence[Rollout]) -> None:
        """Give drafts to a step that only decodes, if it has few sequences and drafts are being accepted."""
        if planned.prefill_tokens or not planned.draws:
            return
        if not (length := int(draft_length(self._is_cpu, self._draft_tokens, len(planned.draws)))):
            return
        running = (rollouts[sequence.index] for sequence in planned.draws.values())
        if self._recent_hits >= LEAST_ACCEPTANCE * self._recent_trials:
            scheduler.append_drafts(planned, self.drafter.draft([*running], length), length)
            return
        self._steps_without_drafts += 1
        if self._steps_without_drafts % STEPS_BETWEEN_GUESSES == 0:
            drafts = self.drafter.draft([*islice(running, GUESSING_SEQUENCES)], 1)
            planned.guesses = {row: draft[0] for row, draft in zip(planned.draws, drafts, strict=False) if draft}

    def observe(self, finished: EngineStep, kept: dict[int, int]) -> None:
        """Compare a step's guesses with the tokens that were kept, which go by their rows."""
        outcomes = [guess == kept[row] for row, guess in finished.guesses.items() if row in kept]
        if not outcomes:
            return
        hits, trials, counts = sum(outcomes), len(outcomes), self.counts
        fading = (1 - 1 / _RECENT_TRIALS) ** trials
        self._recent_hits = self._recent_hits * fading + hits
        self._recent_trials = self._recent_trials * fading + trials
        if finished.draft_length:
            counts.drafted += len(finished.guesses)
            counts.accepted += hits
        # Guesses stand for all the draws that had none, or the acceptance would be that of the good stretches alone.
        weight = 1 if finished.draft_length else STEPS_BETWEEN_GUESSES * len(kept) / trials
        counts.trials += weight * trials
        counts.hits += weight * hits
