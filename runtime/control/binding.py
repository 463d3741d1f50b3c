"""Binds an instruction to the samples that it covers, as soon as their lengths are known."""

from collections.abc import Iterable

from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Instruction, Move, Run, Score
from realplan.planner.program.pipeline.deadlock import check_fused
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule
from realplan.runtime.checkpoints.instructions import RestoreSamples
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.protocol import BoundInstruction
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.packing import assign
from realplan.runtime.samples.selection import SelectedBatch
from realplan.runtime.samples.supply import Supply


class Binder:
    """Divides each run's samples among its replicas and micro-batches, once for each phase."""

    def __init__(self, costs: CostModel, instructions: Iterable[Instruction], verifies: bool) -> None:
        """Prepare to bind these instructions. Where two runs have one label, the later counts."""
        self._costs, self._job, self._verifies = costs, costs.job, verifies
        self._runs = {run.label: run for item in instructions if isinstance(item, Run) for run in item.members}
        self._checked: set[FusedSchedule] = set()

    def bind(self, instruction: Instruction, record: PhaseRecord) -> BoundInstruction | None:
        """Return the instruction with its samples, or None while one of their lengths is unknown."""
        assignments = {}
        for label in _labels(instruction):
            run = self._runs[label]
            if label not in record.assignments:
                if (samples := record.rollouts.covered_by(run)) is None:
                    return None
                minibatches = 1 if record.phase.validates else self._job.batch.minibatches
                record.assignments[label] = assign(samples, run, minibatches)
            assignments[label] = record.assignments[label]
            # A run that pauses starts on all samples, and what follows it has only some of them.
            if run.pauses and isinstance(instruction, Move | Score) and instruction.samples == "finished":
                if (tail := record.rollouts.tail(run.call)) is None:
                    return None
                assignments[label] = assignments[label].without({sample.id for sample in tail})
        if isinstance(instruction, Supply):
            assert isinstance(record.rollouts, SelectedBatch)
            return BoundInstruction(instruction, record.phase, assignments, responses=record.rollouts.responses)
        schedules = self._schedules(instruction, assignments)
        return BoundInstruction(instruction, record.phase, assignments, self._verifies, schedules)

    def _schedules(self, instruction: Instruction, assignments: dict[str, Assignment]) -> tuple[FusedSchedule, ...]:
        """Return fused trainers' schedule for each minibatch, made for the micro-batches that it has."""
        if not (isinstance(instruction, Run) and instruction.partner):
            return ()
        pair = FusedTrainers(self._costs, instruction)
        schedules = tuple(
            pair.schedule(
                {name: [*map(len, assignment.minibatches[minibatch])] for name, assignment in assignments.items()}
            )
            for minibatch in range(self._job.batch.minibatches)
        )
        for schedule in set(schedules) - self._checked:
            check_fused(schedule)
        self._checked = set(schedules)
        return schedules


def _labels(instruction: Instruction) -> tuple[str, ...]:
    """Return the labels of the runs whose samples the instruction handles."""
    match instruction:
        case Move():
            return instruction.labels
        case Run():
            return tuple(run.label for run in instruction.members)
        case Score() | Supply():
            return (instruction.label,)
        case RestoreSamples(call):
            return (call.name,)
    return ()
