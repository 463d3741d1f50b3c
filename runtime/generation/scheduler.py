"""Decides which tokens each engine step computes, and in which pages of the KV cache: continuous batching.

Every rank of a replica makes the same decisions from the same tokens. Between two turns a sequence is parked: it keeps
its pages and its recurrent state until another needs them, and is then prefilled again.
"""

import math
from array import array
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, KV_GROWTH_ALLOWANCE
from realplan.runtime.data.stops import StopStrings
from realplan.runtime.generation.limits import Limits
from realplan.runtime.generation.pages import PageAllocator
from realplan.runtime.generation.state_slots import StateSlots
from realplan.runtime.model.kv_cache import Span


@dataclass(eq=False)
class SequenceState:
    """Tracks a sequence. `tokens` grows in place, and its first `cached` are in `pages` once the planned steps end."""

    index: int
    tokens: list[int]
    prompt_tokens: int
    # Where the tokens of its latest turn begin.
    turn_start: int
    most_generated: int
    # The running sequences that have this prompt, the oldest first.
    siblings: list["SequenceState"]
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    cached: int = 0
    awaits_token: bool = False
    # Where its recurrent state is, and how many tokens that has taken in. Accepted drafts come a step late.
    slot: int = 0
    in_state: int = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def shareable(self) -> int:
        """Return the tokens that a sibling can supply. The prompt's last is left, since its result is drawn from."""
        return self.prompt_tokens - 1


@dataclass
class EngineStep:
    spans: list[Span] = field(default_factory=list)
    # Slots of the KV cache to read and to write, after the spans' keys are stored and before they attend.
    copies: list[tuple[int, int]] = field(default_factory=list)
    # Slots of recurrent state to read and to write, one after another, before the step.
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    # The rows from which a token is drawn, and for whom.
    draws: dict[int, SequenceState] = field(default_factory=dict)
    # For each of those, the position of the token that it draws.
    positions: list[int] = field(default_factory=list)
    tokens: int = 0
    prefill_tokens: int = 0
    # What some rows are expected to draw. With a `draft_length`, each guess is also the next row's token.
    guesses: dict[int, int] = field(default_factory=dict)
    # No span has more drafted tokens.
    draft_length: int = 0


class Scheduler:
    """Plans engine steps, which must be executed in order because a freed page is given out again at once.

    With `parks`, a sequence that stops is parked until it is resumed or released.
    """

    def __init__(
        self, stop_tokens: Collection[int], limits: Limits, stop_strings: StopStrings | None = None, parks: bool = False
    ) -> None:
        self._limits, self._pages = limits, PageAllocator(limits.pages)
        self._states = StateSlots(limits.state_slots) if limits.state_slots else None
        self._stop_tokens, self._stop_strings, self._parks = stop_tokens, stop_strings, parks
        self._waiting: deque[SequenceState] = deque()
        self._running: list[SequenceState] = []
        self._running_by_prompt: dict[tuple[int, ...], list[SequenceState]] = defaultdict(list)
        # By their indices: all that are parked, and those of them that still have their cache, the latest last.
        self._parked: dict[int, SequenceState] = {}
        self._parked_in_cache: dict[int, SequenceState] = {}
        self._newly_parked: list[int] = []

    @property
    def unfinished(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(
        self, index: int, tokens: list[int], prompt_tokens: int, limit: int | None = None, turn_start: int | None = None
    ) -> None:
        """Queue a sequence, whose list of tokens will grow in place, to a response of at most `limit` tokens."""
        most = min(limit or self._limits.longest_response, self._limits.longest_response)
        siblings = self._running_by_prompt[tuple(tokens[:prompt_tokens])]
        self._waiting.append(SequenceState(index, tokens, prompt_tokens, turn_start or prompt_tokens, most, siblings))

    def take_parked(self) -> list[int]:
        """Return the indices of the sequences that were parked since this was last asked."""
        indices, self._newly_parked = self._newly_parked, []
        return indices

    def resume(self, index: int) -> None:
        """Start a parked sequence's next turn, now that its tokens have grown or were cut back to its prompt."""
        sequence = self._parked.pop(index)
        sequence.turn_start = len(sequence.tokens)
        if sequence.cached >= len(sequence.tokens):
            self._evict_parked(sequence)
        if self._parked_in_cache.pop(index, None):
            self._pages.unpark(sequence.pages)
            self._join(sequence)
        else:
            self._waiting.appendleft(sequence)

    def release(self, index: int) -> None:
        """Forget a parked sequence."""
        if (sequence := self._parked.pop(index)).pages:
            self._evict_parked(sequence)

    def remove_all(self) -> list[int]:
        """Drop the unfinished sequences, and return their indices."""
        indices = [sequence.index for sequence in (*self._running, *self._waiting)]
        for sequence in list(self._running):
            self._evict(sequence)
        self._waiting.clear()
        if self._states:
            self._states.forget_prompt()
        return indices

    def schedule(self) -> EngineStep:
        """Plan the next engine step. Running sequences go first, the oldest first, spread over the steps in flight."""
        planned, share = EngineStep(), self._share_of(len(self._running))
        if self._states:
            planned.state_copies = self._states.begin_step()
        for sequence in self._running:  # Preemption shortens the list from its end.
            if len(planned.spans) < share and not sequence.awaits_token and self._make_room(sequence):
                self._advance(sequence, planned)
        if self._waiting:
            self._admit(planned)
        return planned

    def append_drafts(self, planned: EngineStep, drafts: Sequence[Sequence[int]], length: int) -> None:
        """Add up to `length` drafted tokens to each span of a step that only decodes, and draw from all their rows."""
        sequences, spans, size = list(planned.draws.values()), planned.spans, self._limits.page_tokens
        planned.spans, planned.draws, planned.positions, planned.tokens = [], {}, [], 0
        for sequence, span, draft in zip(sequences, spans, drafts, strict=True):
            # A draft preempts nobody, and leaves the response's last token to be drawn.
            known, row = len(sequence.tokens), planned.tokens
            room = (len(sequence.pages) + self._pages.free_pages) * size - known
            draft = draft[: min(length, room, sequence.most_generated - sequence.generated - 1)]
            while len(sequence.pages) * size < known + len(draft):
                sequence.pages.append(self._pages.allocate())
            planned.spans.append(
                span._replace(tokens=[*span.tokens, *draft], pages=sequence.pages[:], drafted=len(draft))
            )
            planned.tokens += 1 + len(draft)
            planned.draws.update(dict.fromkeys(range(row, planned.tokens), sequence))
            planned.positions += range(known, known + 1 + len(draft))
            planned.guesses.update(enumerate(draft, row))
        planned.draft_length = length if planned.guesses else 0

    def accept(self, finished: EngineStep, tokens: Sequence[int]) -> dict[int, int]:
        """Give sequences their tokens, up to the first that differs from the draft. Return those by their rows."""
        kept, drafted = {}, finished.guesses if finished.draft_length else {}
        for (row, sequence), token in zip(finished.draws.items(), tokens, strict=True):
            if not sequence.awaits_token:
                continue
            sequence.tokens.append(token)
            kept[row], has_ended = token, self._has_ended(sequence)
            sequence.awaits_token = drafted.get(row) == token and not has_ended
            if drafted and sequence.pages and not sequence.awaits_token:
                self._forget_rejected(sequence)
            if has_ended:
                self._stop(sequence)
        return kept

    def _stop(self, sequence: SequenceState) -> None:
        if not sequence.pages:
            self._waiting.remove(sequence)
        elif self._parks:
            # It is no sibling while parked, since its pages may go to another in the very step that would copy them.
            self._leave(sequence)
            self._pages.park(sequence.pages)
            self._parked_in_cache[sequence.index] = sequence
        else:
            self._evict(sequence)
        if self._parks:
            self._parked[sequence.index] = sequence
            self._newly_parked.append(sequence.index)

    def _forget_rejected(self, sequence: SequenceState) -> None:
        sequence.cached = len(sequence.tokens) - 1
        needed = self._limits.pages_for(len(sequence.tokens))
        self._pages.release(sequence.pages[needed:])
        del sequence.pages[needed:]

    def _has_ended(self, sequence: SequenceState) -> bool:
        if sequence.tokens[-1] in self._stop_tokens or sequence.generated >= sequence.most_generated:
            return True
        return self._stop_strings is not None and self._stop_strings.end(sequence.tokens, sequence.turn_start)

    def _share_of(self, sequences: int) -> int:
        return min(DECODE_BATCH_SEQUENCES, -(-sequences // self._limits.steps_in_flight))

    def _advance(self, sequence: SequenceState, planned: EngineStep) -> None:
        """Add a sequence's next tokens to a step.

        A preempted sequence or an observation may be longer than any prompt, and is prefilled over several steps.
        """
        start, count = sequence.cached, len(sequence.tokens) - sequence.cached
        if count > 1:
            count = min(count, self._limits.prefill_tokens - planned.prefill_tokens)
            # Only a short span lets a state take in the accepted drafts that it lacks.
            if self._states and sequence.in_state < start:
                count = min(count, 1)
            # A state cannot be wound back, so the span stops where the next sibling will go on.
            is_awaited = self._waiting and self._waiting[0].siblings is sequence.siblings
            if self._states and is_awaited and start < sequence.shareable <= start + count:
                count = sequence.shareable - start
                self._states.save_prompt(sequence.siblings, sequence.slot)
            planned.prefill_tokens += count
        if count:
            end, replayed = start + count, start - sequence.in_state
            pages = sequence.pages[: self._limits.pages_for(end)]
            planned.spans.append(Span(sequence.tokens[start:end], start, pages, sequence.slot, replayed))
            sequence.cached = sequence.in_state = end
            planned.tokens += count
        if sequence.cached == len(sequence.tokens):
            planned.draws[planned.tokens - 1], sequence.awaits_token = sequence, True
            planned.positions.append(sequence.cached)

    def _make_room(self, sequence: SequenceState) -> bool:
        """Get pages for all of a sequence's tokens: a parked one's, or else the newest's, which may be itself."""
        while len(sequence.pages) < self._limits.pages_for(len(sequence.tokens)):
            if self._pages.free_pages:
                sequence.pages.append(self._pages.allocate())
                continue
            if self._parked_in_cache:
                self._evict_latest_parked()
                continue
            newest = self._running[-1]
            self._evict(newest)
            self._waiting.appendleft(newest)
            if newest is sequence:
                return False
        return True

    def _join(self, sequence: SequenceState) -> None:
        self._running.append(sequence)
        sequence.siblings.append(sequence)

    def _leave(self, sequence: SequenceState) -> None:
        self._running.remove(sequence)
        sequence.siblings.remove(sequence)

    def _evict(self, sequence: SequenceState) -> None:
        self._leave(sequence)
        self._drop_cache(sequence)

    def _evict_parked(self, sequence: SequenceState) -> None:
        del self._parked_in_cache[sequence.index]
        self._pages.unpark(sequence.pages)
        self._drop_cache(sequence)

    def _evict_latest_parked(self) -> None:
        """Take the cache that is likely to be needed last."""
        self._evict_parked(next(reversed(self._parked_in_cache.values())))

    def _drop_cache(self, sequence: SequenceState) -> None:
        self._pages.release(sequence.pages)
        if self._states:
            self._states.release(sequence.slot)
        sequence.pages, sequence.cached = array("i"), 0

    def _claim(self, sequence: SequenceState) -> int:
        """Return the pages that a sequence is expected to need. Its last token is never cached."""
        limits = self._limits
        response = max(limits.mean_response, sequence.generated * KV_GROWTH_ALLOWANCE, sequence.generated + 1)
        return limits.pages_for(sequence.prompt_tokens + min(math.ceil(response), sequence.most_generated) - 1)

    def _admit(self, planned: EngineStep) -> None:
        """Admit waiting sequences in order, while every running sequence's claim can still be met."""
        limits, share = self._limits, self._share_of(self.unfinished)
        # A draft in flight may hold pages beyond its sequence's claim.
        unclaimed = self._pages.available_pages - sum(
            max(0, self._claim(sequence) - len(sequence.pages)) for sequence in self._running
        )
        while self._waiting and len(planned.spans) < share:
            sequence = self._waiting[0]
            can_share = sequence.siblings and (not self._states or self._states.has_prompt(sequence.siblings))
            shared = sequence.shareable if can_share else 0
            whole_pages, copied = divmod(shared, limits.page_tokens)
            unclaimed -= self._claim(sequence) - whole_pages
            prefill_tokens = copied + (len(sequence.tokens) - shared > 1)
            if (
                unclaimed < 0
                or sequence.awaits_token
                or any(sibling.cached < sequence.shareable for sibling in sequence.siblings)
                or planned.prefill_tokens + prefill_tokens > limits.prefill_tokens
                or len(self._running) >= limits.most_running
            ):
                return
            self._enter(self._waiting.popleft(), shared, planned)

    def _enter(self, sequence: SequenceState, shared: int, planned: EngineStep) -> None:
        """Start to run a sequence.

        Whole pages of the prompt are shared, and the rest is copied, because its page will also hold a response.
        """
        size = self._limits.page_tokens
        whole_pages, copied = divmod(shared, size)
        self._join(sequence)
        theirs = sequence.siblings[0].pages
        sequence.pages, sequence.cached, sequence.in_state = theirs[:whole_pages], shared, shared
        self._pages.share(sequence.pages)
        self._make_room(sequence)
        planned.copies += [
            (theirs[whole_pages] * size + slot, sequence.pages[whole_pages] * size + slot) for slot in range(copied)
        ]
        planned.prefill_tokens += copied
        if self._states:
            if not self._states.free_slots:
                self._evict_latest_parked()
            sequence.slot = self._states.allocate()
            if shared and not self._states.restore_prompt(sequence.slot):
                return
        self._advance(sequence, planned)
