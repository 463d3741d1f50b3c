"""Continuous batching: which tokens each pass of generation computes, and in which pages of the KV cache.

Every rank of a replica makes the same decisions from the same tokens.
"""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, KV_GROWTH_ALLOWANCE
from realplan.runtime.model.kv_cache import Span


@dataclass(frozen=True)
class Limits:
    pages: int
    page_tokens: int
    # The most that one pass computes or copies beside its spans of one token.
    prefill_tokens: int
    passes_in_flight: int
    mean_response: float
    longest_response: int

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


@dataclass(eq=False)
class SequenceState:
    """A sequence's state. `tokens` grows in place, and its first `cached` are in `pages` once planned passes end."""

    index: int
    tokens: list[int]
    prompt_tokens: int
    # The running sequences that have this prompt, the oldest first.
    siblings: list["SequenceState"]
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    cached: int = 0
    awaits_token: bool = False

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens


@dataclass
class EngineStep:
    spans: list[Span] = field(default_factory=list)
    # Slots to read and to write, after the spans' keys are stored and before they attend.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # The rows from which a token is drawn, and for whom.
    draws: dict[int, SequenceState] = field(default_factory=dict)
    tokens: int = 0
    prefill_tokens: int = 0


class Scheduler:
    """Passes must be executed in the order in which they were planned: a freed page is given out again at once."""

    def __init__(
        self, sequences: Sequence[tuple[list[int], int]], stop_tokens: Collection[int], limits: Limits
    ) -> None:
        """Each sequence is its tokens so far, and how many of them are the prompt."""
        groups: dict[tuple[int, ...], list[SequenceState]] = defaultdict(list)
        self._limits, self._stop_tokens = limits, stop_tokens
        self._waiting = deque(
            SequenceState(index, tokens, prompt, groups[tuple(tokens[:prompt])])
            for index, (tokens, prompt) in enumerate(sequences)
        )
        self._running: list[SequenceState] = []
        self._free = list(reversed(range(limits.pages)))
        self._holders = [0] * limits.pages

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def seats(self) -> list[SequenceState]:
        """Of the unfinished sequences."""
        return [*self._running, *self._waiting]

    def next_pass(self) -> EngineStep:
        """Running sequences go first, the oldest first, and are spread over the passes in flight."""
        planned, share = EngineStep(), self._share_of(len(self._running))
        for seat in self._running:  # Preemption shortens the list from its end.
            if len(planned.spans) < share and not seat.awaits_token and self._make_room(seat):
                self._advance(seat, planned)
        if self._waiting:
            self._admit(planned)
        return planned

    def accept(self, finished: EngineStep, tokens: Sequence[int]) -> None:
        for seat, token in zip(finished.draws.values(), tokens, strict=True):
            seat.tokens.append(token)
            seat.awaits_token = False
            if token in self._stop_tokens or seat.generated == self._limits.longest_response:
                if seat.pages:
                    self._evict(seat)
                else:
                    self._waiting.remove(seat)

    def _share_of(self, sequences: int) -> int:
        return min(DECODE_BATCH_SEQUENCES, -(-sequences // self._limits.passes_in_flight))

    def _advance(self, seat: SequenceState, planned: EngineStep) -> None:
        """A preempted sequence may be longer than any prompt, and then catches up over several passes."""
        count = len(seat.tokens) - seat.cached
        if count > 1:
            count = min(count, self._limits.prefill_tokens - planned.prefill_tokens)
            planned.prefill_tokens += count
        if count:
            start, seat.cached = seat.cached, seat.cached + count
            pages = seat.pages[: self._limits.pages_for(seat.cached)]
            planned.spans.append(Span(seat.tokens[start : seat.cached], start, pages))
            planned.tokens += count
        if seat.cached == len(seat.tokens):
            planned.draws[planned.tokens - 1], seat.awaits_token = seat, True

    def _make_room(self, seat: SequenceState) -> bool:
        """Pages for all its tokens, at the cost of the newest sequences, which may come down to itself."""
        while len(seat.pages) < self._limits.pages_for(len(seat.tokens)):
            if self._free:
                seat.pages.append(self._free.pop())
                self._holders[seat.pages[-1]] = 1
                continue
            newest = self._running[-1]
            self._evict(newest)
            self._waiting.appendleft(newest)
            if newest is seat:
                return False
        return True

    def _evict(self, seat: SequenceState) -> None:
        self._running.remove(seat)
        seat.siblings.remove(seat)
        for page in seat.pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        seat.pages, seat.cached = array("i"), 0

    def _claim(self, seat: SequenceState) -> int:
        """The pages that a sequence is expected to need. Its last token is never cached."""
        limits = self._limits
        response = max(limits.mean_response, seat.generated * KV_GROWTH_ALLOWANCE, seat.generated + 1)
        return limits.pages_for(seat.prompt_tokens + min(math.ceil(response), limits.longest_response) - 1)

    def _admit(self, planned: EngineStep) -> None:
        """In order, while every running sequence's claim can still be met."""
        limits, share = self._limits, self._share_of(self.unfinished)
        unclaimed = len(self._free) - sum(self._claim(seat) - len(seat.pages) for seat in self._running)
        while self._waiting and len(planned.spans) < share:
            seat = self._waiting[0]
            # A sibling's prompt serves up to its last token, whose result this sequence needs to draw from.
            shared = seat.prompt_tokens - 1 if seat.siblings else 0
            whole_pages, copied = divmod(shared, limits.page_tokens)
            unclaimed -= self._claim(seat) - whole_pages
            prefill_tokens = copied + (len(seat.tokens) - shared > 1)
            if (
                unclaimed < 0
                or seat.awaits_token
                or (seat.siblings and seat.siblings[0].cached < shared)
                or planned.prefill_tokens + prefill_tokens > limits.prefill_tokens
                or len(self._running) == DECODE_BATCH_SEQUENCES * limits.passes_in_flight
            ):
                return
            self._enter(self._waiting.popleft(), shared, planned)

    def _enter(self, seat: SequenceState, shared: int, planned: EngineStep) -> None:
        """Whole pages of the prompt are shared, and the rest is copied, because its page will also hold a response."""
        size = self._limits.page_tokens
        whole_pages, copied = divmod(shared, size)
        seat.siblings.append(seat)
        self._running.append(seat)
        theirs = seat.siblings[0].pages
        seat.pages, seat.cached = theirs[:whole_pages], shared
        for page in seat.pages:
            self._holders[page] += 1
        self._make_room(seat)
        planned.copies += [
            (theirs[whole_pages] * size + slot, seat.pages[whole_pages] * size + slot) for slot in range(copied)
        ]
        planned.prefill_tokens += copied
        self._advance(seat, planned)
