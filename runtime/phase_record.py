"""Collects what the devices report of a phase."""

from dataclasses import dataclass, field

from realplan.planner.cost.step.events import Event, FusedTask
from realplan.planner.program.instructions import Instruction, Run
from realplan.planner.spec.dataflow import Dataflow
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.protocol import Mean, Phase, Report
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.batch import RolloutBatch
from realplan.runtime.samples.draft_counts import DraftCounts


@dataclass
class PhaseRecord:
    """Holds what the devices reported of one phase."""

    phase: Phase
    # It is empty in a phase that handles only weights.
    rollouts: RolloutBatch = field(default_factory=RolloutBatch)
    # The reports that have yet to come.
    unfinished: int = 0
    events: list[Event] = field(default_factory=list)
    # How each run divides its samples, by the run's label.
    assignments: dict[str, Assignment] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    means: dict[str, Mean] = field(default_factory=dict)
    drafts: DraftCounts = field(default_factory=DraftCounts)
    # The trajectories that started again, because a replay went differently.
    restarts: int = 0
    files: dict[str, str] = field(default_factory=dict)
    state_files: list[StateFile] = field(default_factory=list)

    def start_again(self, rollouts: RolloutBatch, dataflow: Dataflow) -> None:
        """Forget a step's batch and what was inferred from it. Its time, and its generation, still count."""
        inferring = {call.name for call in dataflow.calls if call.verb == "infer"}
        self.means = {name: mean for name, mean in self.means.items() if name.partition("/")[0] not in inferring}
        self.rollouts, self.assignments = rollouts, {}

    def add(self, instruction: Instruction, device: int, report: Report) -> None:
        self.unfinished -= 1
        step, mesh = self.phase.step, range(device, device + 1)
        self.events.append(Event(step, instruction, mesh, report.start_s, report.end_s))
        self.events += [Event(step, FusedTask(task, mesh), mesh, *times_s) for task, *times_s in report.tasks]
        self.metrics |= report.metrics
        self.rollouts.scored |= report.scored
        if report.drafts:
            self.drafts += report.drafts
        self.restarts += len(report.restarted)
        self.files |= report.files
        self.state_files += report.state_files
        for name, mean in report.means.items():
            self.means[name] = Mean(self.means.get(name, Mean(0, 0)).total + mean.total, mean.count)
        for name, scores in report.scores.items():
            self.rollouts.scores[name] |= scores
        for name, values in report.reward_extras.items():
            self.rollouts.reward_extras[name] += values
        if isinstance(instruction, Run) and instruction.call.verb == "generate":
            self.rollouts.generated[instruction.call.tokens.name] |= report.generated
            self.rollouts.paused[instruction.call.tokens.name] |= report.paused
            self.rollouts.turns[instruction.call.tokens.name] |= report.turns
