"""Holds what the controller knows of the samples that go through a step together."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from realplan.planner.program.instructions import Run
from realplan.planner.spec.dataflow import Call
from realplan.runtime.samples.sample import Sample, Turn, VersionSpan


class Generated(NamedTuple):
    """Holds the text and the length of a finished response."""

    prompt: str
    response: str
    response_tokens: int
    # The longest length ended it, and nothing else had.
    truncated: bool = False


class Scored(NamedTuple):
    """Holds what reward functions said of a response, beside its reward."""

    ground_truth: Any
    # Each function's own result before weighting, and the other numbers that it returned, by name.
    parts: dict[str, float | None]
    # How many functions raised, and how many took too long. Their `on_error` stood in.
    errors: int = 0
    timeouts: int = 0


@dataclass
class Tally:
    """Counts what a step's rounds of generation did, under partial rollouts or dynamic sampling."""

    rounds: int = 0
    groups_started: int = 0
    groups_finished: int = 0
    groups_kept: int = 0
    generated_tokens: int = 0
    # Of all responses that a reward function scored, those of dropped groups too.
    rewards: int = 0
    total_reward: float = 0.0
    # Of the groups that the step left over: those that start afresh, and those that the buffer holds.
    groups_restarted: int = 0
    groups_held: int = 0
    # The position in the data, over all steps so far.
    groups_drawn: int = 0

    @property
    def mean_reward(self) -> float | None:
        return self.total_reward / self.rewards if self.rewards else None


@dataclass
class RolloutBatch:
    """Holds the samples of one step, or of one batch of validation, with what workers have reported of them.

    The outer tables go by the name of a key, since a job can generate twice, and the inner ones by sample id.
    """

    # Under the key of their tokens, as the data gives them: with the response that it brings, or else with none.
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    # How many steps had trained the weights that generate the responses. It is None where the data brings them.
    version: int | None = None
    generated: dict[str, dict[int, Generated]] = field(default_factory=lambda: defaultdict(dict))
    # How many tokens each unfinished response had when generation paused.
    paused: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    # With an environment, the turns of the responses that have ended or paused.
    turns: dict[str, dict[int, tuple[Turn, ...]]] = field(default_factory=lambda: defaultdict(dict))
    # A sample that its reward leaves out has NaN.
    scores: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    scored: dict[int, Scored] = field(default_factory=dict)
    reward_extras: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # It is None unless the samples come from a queue of groups.
    tally: Tally | None = None
    # What `finished` last returned. Every call of a step asks for it.
    _finished: dict[str, list[Sample]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def finished(self, call: Call) -> list[Sample]:
        """Return those of a call's samples whose responses have ended."""
        if self.version is None:
            return self.samples[call.tokens.name]
        key = call.tokens.name
        generated = self.generated[key]
        if len(self._finished.get(key, ())) != len(generated):
            ends = {sample: (text.response_tokens, text.truncated) for sample, text in generated.items()}
            self._finished[key] = self._with_responses(key, ends)
        return self._finished.get(key, [])

    def tail(self, call: Call) -> list[Sample] | None:
        """Return the samples that were unfinished when generation paused, or None until all replicas have paused."""
        paused, generated = self.paused[call.tokens.name], self.generated[call.tokens.name]
        if len(paused.keys() | generated.keys()) < len(self.samples[call.tokens.name]):
            return None
        return self._with_responses(call.tokens.name, {sample: (tokens, False) for sample, tokens in paused.items()})

    def covered_by(self, run: Run) -> list[Sample] | None:
        """Return the samples that a run works on, or None while one of their lengths is unknown."""
        key = run.call.tokens.name
        if self.version is None or (run.call.verb == "generate" and not run.resumes):
            return self.samples[key]
        has_ended = len(self.generated[key]) == len(self.samples[key])
        if run.samples == "all":
            return self.finished(run.call) if has_ended else None
        tail = self.tail(run.call)
        if tail is None or run.resumes:
            return tail
        if run.samples == "finished":
            return [sample for sample in self.finished(run.call) if sample.id not in self.paused[key]]
        return [sample for sample in self.finished(run.call) if sample.id in self.paused[key]] if has_ended else None

    def _with_responses(self, key: str, ends: dict[int, tuple[int, bool]]) -> list[Sample]:
        """Return the samples that `ends` has, each with its response's length and whether that was cut off."""
        assert self.version is not None
        versions, turns = (VersionSpan(0, self.version),), self.turns[key]
        samples = [
            sample._replace(response_tokens=end[0], versions=versions, truncated=end[1])
            for sample in self.samples[key]
            if (end := ends.get(sample.id))
        ]
        return [sample.with_turns(turns.get(sample.id, ())) for sample in samples] if turns else samples
