"""Holds the samples of a step that takes them from a queue of groups, and so learns late which they are."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from realplan.planner.program.instructions import Run
from realplan.planner.spec.dataflow import Call
from realplan.runtime.samples.batch import RolloutBatch, Tally
from realplan.runtime.samples.group import Drawn, Group
from realplan.runtime.samples.sample import Sample


@dataclass
class SelectedBatch(RolloutBatch):
    """Has no samples until it is filled. Until then, no call but the generator can be bound."""

    groups: Sequence[Group] = ()
    # Where generation has paused, the samples that the step will have whatever becomes of the tail.
    early: list[Sample] | None = None
    responses: dict[int, Drawn] = field(default_factory=dict)

    def fill_early(self, groups: Sequence[Group]) -> None:
        self.early = [response.sample for group in groups for response in group.responses]
        self.responses = {response.sample.id: response.drawn for group in groups for response in group.responses}

    def fill(self, call: Call, groups: Sequence[Group], tally: Tally, extras: Mapping[str, list[float]]) -> None:
        """Take the groups that `call` has generated for the step."""
        responses = {response.sample.id: response for group in groups for response in group.responses}
        samples = [response.sample for response in responses.values()]
        self.groups, self.tally, self.reward_extras = groups, tally, defaultdict(list, extras)
        self.samples, self.version = {call.tokens.name: samples}, max(sample.versions[-1].version for sample in samples)
        self.early = samples if self.early is None else self.early
        self.responses = {id_: response.drawn for id_, response in responses.items()}
        self.generated[call.tokens.name] = {id_: text for id_, (_, _, text, _) in responses.items() if text}
        self.scored = {id_: scored for id_, (_, _, _, scored) in responses.items() if scored}
        if call.scored:
            rewards = ((id_, drawn.reward) for id_, drawn in self.responses.items())
            self.scores[call.scored.name] = {id_: reward for id_, reward in rewards if reward is not None}

    def finished(self, call: Call) -> list[Sample]:
        return self.samples[call.tokens.name]

    def tail(self, call: Call) -> list[Sample]:
        """Return no sample, since the tail is a matter of the round that generates."""
        return []

    def covered_by(self, run: Run) -> list[Sample] | None:
        if run.samples == "finished":
            return self.early
        if not self.groups:
            return None
        taken = {sample.id for sample in self.early or ()} if run.samples == "tail" else ()
        return [sample for sample in self.finished(run.call) if sample.id not in taken]
