"""Follows one round of generation, in which a step's generate call extends the buffer's unfinished responses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from realplan.planner.program.instructions import Instruction, Run, Score
from realplan.runtime.protocol import BoundInstruction, Phase, Report
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.group import Group, Response
from realplan.runtime.samples.sample import Sample, VersionSpan


def is_generation(instruction: Instruction) -> bool:
    """Say whether an instruction is part of a round: a run that generates, or the scoring of its responses."""
    return isinstance(instruction, Run | Score) and instruction.call.verb == "generate"


class GenerationRound:
    """Works on a copy of its groups, so a round that fails leaves the buffer as it was."""

    def __init__(
        self,
        step: int,
        version: int,
        carried: Sequence[Group],
        started: Sequence[Group],
        assign: Callable[[Sequence[Sample], Run], Assignment],
    ) -> None:
        self.phase, self.started, self._version, self._assign = Phase("body", step), started, version, assign
        self._groups = sorted([*carried, *started])
        self._responses = {response.sample.id: response for group in self._groups for response in group.responses}
        self._assignments: dict[str, Assignment] = {}
        # The instructions that some device has yet to report on.
        self.awaited: set[Instruction] = set()
        # The samples that were still decoding when generation paused for its tail.
        self.paused: set[int] = set()
        self.generated_tokens = 0
        self.rewards: list[float] = []
        self.reward_extras: dict[str, list[float]] = defaultdict(list)

    @property
    def awaits_a_pause(self) -> bool:
        return any(isinstance(item, Run | Score) and item.samples == "finished" for item in self.awaited)

    def groups(self) -> list[Group]:
        """Return the groups as far as they have got."""
        return [
            group._replace(responses=tuple(self._responses[response.sample.id] for response in group.responses))
            for group in self._groups
        ]

    def bind(self, instruction: Instruction) -> BoundInstruction | None:
        """Return a run with the responses that it extends, or its scoring. A tail has to wait for the pause."""
        assert isinstance(instruction, Run | Score)
        label, responses = instruction.label, {}
        if isinstance(instruction, Run):
            if instruction.resumes and self.awaits_a_pause:
                return None
            ids = sorted(self.paused) if instruction.resumes else self._responses
            unfinished = [response for id_ in ids if not (response := self._responses[id_]).text]
            self._assignments[label] = self._assign([response.sample for response in unfinished], instruction)
            responses = {sample.id: drawn for sample, drawn, _, _ in unfinished if drawn.tokens}
        return BoundInstruction(instruction, self.phase, {label: self._assignments[label]}, responses=responses)

    def take(self, report: Report) -> Report:
        """Take what a report says of samples, which need not be the step's, and return the rest of it."""
        responses, only_span = self._responses, (VersionSpan(0, self._version),)
        for id_ in report.restarted:
            responses[id_] = Response(responses[id_].sample._replace(response_tokens=0, versions=()).with_turns(()))
        for id_, drawn in report.drawn.items():
            before = sample = responses[id_].sample
            if drawn.length == sample.response_tokens:
                continue
            text = report.generated.get(id_)
            versions = sample.versions or only_span
            if versions[-1].version != self._version:
                versions += (VersionSpan(sample.response_tokens, self._version),)
            sample = sample._replace(
                response_tokens=drawn.length, versions=versions, truncated=bool(text and text.truncated)
            )
            if turns := report.turns.get(id_):
                sample = sample.with_turns(turns)
            responses[id_] = Response(sample, drawn, text)
            self.generated_tokens += sample.trained_tokens - before.trained_tokens
        self.paused.update(report.paused)
        for rewards in report.scores.values():
            self.rewards += rewards.values()
            for id_, reward in rewards.items():
                sample, drawn, text, _ = responses[id_]
                responses[id_] = Response(sample, drawn._replace(reward=reward), text, report.scored[id_])
        for name, values in report.reward_extras.items():
            self.reward_extras[name] += values
        return replace(report, drawn={}, generated={}, paused={}, turns={}, scores={}, scored={}, reward_extras={})
