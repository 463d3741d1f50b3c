"""Counts what becomes of vLLM's drafts, as one of its statistics loggers."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase

from realplan.runtime.samples.draft_counts import DraftCounts


class DraftCounter(StatLoggerBase):  # type: ignore[misc]
    def __init__(self) -> None:
        self.counts = DraftCounts()

    def record(self, scheduler_stats: Any, *others: Any, **named: Any) -> None:
        if stats := scheduler_stats and scheduler_stats.spec_decoding_stats:
            # A draft's first token has a trial, and a later one if the token before it was accepted.
            later = map(min, stats.num_accepted_tokens_per_pos, stats.num_verified_tokens_per_pos[1:])
            accepted = stats.num_accepted_tokens
            self.counts += DraftCounts(stats.num_verified_tokens, accepted, stats.num_drafts + sum(later), accepted)

    def log_engine_initialized(self) -> None:
        pass
