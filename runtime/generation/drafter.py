"""Guesses a rollout's next tokens from what its prompt, its group and earlier responses to its prompt have said."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from realplan.planner.program.limits import DRAFT_TABLE_BYTES
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.history import ResponseHistory
from realplan.runtime.generation.ngrams import NgramTable, Text


class Drafter(Protocol):
    """Guesses tokens. Any guess is safe, so long as all ranks of a replica make the same."""

    def add(self, rollouts: Sequence[Rollout]) -> None:
        """Take note of rollouts that the engine is to extend."""

    def draft(self, rollouts: Sequence[Rollout], tokens: int) -> list[list[int]]:
        """Return up to so many next tokens for each of these rollouts."""

    def finish(self) -> None:
        """Take note that the engine is done with all the rollouts that were added."""


class SuffixDrafter:
    """Drafts what followed the longest matching suffix.

    It reads a prompt's texts only once one of its rollouts needs a draft, so a large batch costs it nothing.
    """

    def __init__(self, history: ResponseHistory) -> None:
        self._history, self._table = history, NgramTable(DRAFT_TABLE_BYTES)
        self._by_row: dict[int, list[Rollout]] = defaultdict(list)
        # For each row that has been drafted for, how many tokens of its rollouts the table has learnt.
        self._learnt: dict[int, list[int]] = {}

    def add(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            self._by_row[rollout.sample.row].append(rollout)
            self._learnt.pop(rollout.sample.row, None)
        self._history.fetch(list(self._by_row))

    def draft(self, rollouts: Sequence[Rollout], tokens: int) -> list[list[int]]:
        texts: list[Text] = []
        starts: list[int] = []
        for row in dict.fromkeys(rollout.sample.row for rollout in rollouts):
            group = self._by_row[row]
            if row not in self._learnt:
                self._learn_the_past(row, group[0].prompt)
                self._learnt[row] = [rollout.sample.prompt_tokens for rollout in group]
            for member, (rollout, start) in enumerate(zip(group, self._learnt[row], strict=True)):
                if start < len(rollout.tokens):
                    texts.append(Text(row, rollout.tokens))
                    starts.append(start)
                    self._learnt[row][member] = len(rollout.tokens)
        self._table.learn(texts, starts)
        return self._table.extend([Text(rollout.sample.row, rollout.tokens) for rollout in rollouts], tokens)

    def finish(self) -> None:
        self._history.keep(rollout for group in self._by_row.values() for rollout in group)
        self._by_row.clear()
        self._learnt.clear()

    def _learn_the_past(self, row: int, prompt: list[int]) -> None:
        earlier = [Text(row, [*prompt, *response]) for response in self._history.of(row)]
        self._table.learn([Text(row, prompt), *earlier], [0] + [len(prompt)] * len(earlier))
