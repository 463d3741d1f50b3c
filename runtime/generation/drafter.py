"""Guesses a rollout's next tokens from what its prompt, its group and earlier responses to its prompt have said."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

from realplan.planner.program.instructions import Program
from realplan.planner.program.limits import DRAFT_TABLE_BYTES
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.history import ResponseHistory
from realplan.runtime.generation.ngrams import NgramTable, Text
from realplan.runtime.model.groups import Groups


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
        # A prompt goes by its hash. These are each prompt's rollouts, and the prompt of each sample's id.
        self._groups: dict[int, list[Rollout]] = defaultdict(list)
        self._prompts: dict[int, int] = {}
        # For each prompt that has been drafted for, how many tokens of its rollouts the table has learnt.
        self._learnt: dict[int, list[int]] = {}

    def add(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            prompt = self._prompts[rollout.sample.id] = abs(hash(tuple(rollout.prompt)))
            self._groups[prompt].append(rollout)
            self._learnt.pop(prompt, None)
        self._history.fetch(list(self._groups))

    def draft(self, rollouts: Sequence[Rollout], tokens: int) -> list[list[int]]:
        texts = [Text(self._prompts[rollout.sample.id], rollout.tokens) for rollout in rollouts]
        self._table.learn(news for prompt in dict.fromkeys(text.topic for text in texts) for news in self._news(prompt))
        return self._table.extend(texts, tokens)

    def finish(self) -> None:
        for prompt, group in self._groups.items():
            self._history.keep(prompt, group)
        self._groups, self._prompts, self._learnt = defaultdict(list), {}, {}

    def _news(self, prompt: int) -> Iterator[tuple[Text, int]]:
        """Yield a prompt's texts that the table has yet to learn, each with the place from which it is new."""
        group = self._groups[prompt]
        if prompt not in self._learnt:
            tokens = group[0].prompt
            yield Text(prompt, tokens), 0
            yield from ((Text(prompt, [*tokens, *response]), len(tokens)) for response in self._history.of(prompt))
            self._learnt[prompt] = [len(tokens)] * len(group)
        learnt = self._learnt[prompt]
        for member, rollout in enumerate(group):
            if learnt[member] < len(rollout.tokens):
                yield Text(prompt, rollout.tokens), learnt[member]
                learnt[member] = len(rollout.tokens)


def drafters_of(program: Program, groups: Groups) -> dict[str, Drafter]:
    """Return a drafter for the label of each run that drafts. Every worker asks, since replicas share their history."""
    native = (run for run in program.runs if run.layout.engine == "megatron")
    layouts = {run.label: run.layout for run in native if run.options.draft_tokens}
    return {label: SuffixDrafter(ResponseHistory(groups.replicas_on_host(layout))) for label, layout in layouts.items()}
