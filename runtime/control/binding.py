"""Binds an instruction to the samples that it covers, as soon as their lengths are known."""

from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.program.instructions import Instruction, Move, Run, Score
from realplan.planner.program.pipeline.deadlock import check_fused
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule
from realplan.runtime.checkpoints.instructions import RestoreSamples
from realplan.runtime.data.dataset import RowLengths, positions_of_step
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared
from realplan.runtime.protocol import BoundInstruction, Phase
from realplan.runtime.samples.packing import Assignment, assign
from realplan.runtime.samples.sample import NoiseKey, Sample


class Binder:
    def __init__(self, prepared: Prepared, verifies: bool) -> None:
        self._prepared, self._job, self._verifies = prepared, prepared.setup.job, verifies
        validating = [item for item in prepared.validation if isinstance(item, Run)]
        self._runs = {run.label: run for run in (*validating, *prepared.setup.program.runs)}
        self._checked: set[FusedSchedule] = set()

    def order(self, instruction: Instruction, record: PhaseRecord) -> BoundInstruction | None:
        """None while some length is unknown."""
        assignments = {}
        for label in _labels(instruction):
            if label not in record.assignments:
                if (assignment := self._assign(self._runs[label], record)) is None:
                    return None
                record.assignments[label] = assignment
            assignments[label] = record.assignments[label]
            # A run that pauses starts on all samples, and what follows it has only some of them.
            if self._runs[label].pauses and isinstance(instruction, Move | Score) and instruction.samples == "finished":
                if (tail := self._tail(self._runs[label], record)) is None:
                    return None
                assignments[label] = assignments[label].without(tail)
        return BoundInstruction(
            instruction, record.phase, assignments, self._verifies, self._schedules(instruction, assignments)
        )

    def _assign(self, run: Run, record: PhaseRecord) -> Assignment | None:
        phase, batch = record.phase, self._job.batch
        # Validation draws one response for each prompt.
        group = 1 if phase.validates and self._job.dataflow.generator else run.call.sequences // batch.prompts
        if self._job.dataflow.generator and (run.resumes or run.call.verb != "generate"):
            prompts = len(self._rows(phase)) if phase.validates else batch.prompts
            if (lengths := self._response_tokens(run, record, prompts * group)) is None:
                return None
            covered = (sample for sample in self._samples(phase, group) if sample.id in lengths)
            samples = [sample._replace(response_tokens=lengths[sample.id]) for sample in covered]
        else:
            samples = self._samples(phase, group)
        return assign(samples, run, 1 if run.resumes else group, 1 if phase.validates else batch.minibatches)

    def _response_tokens(self, run: Run, record: PhaseRecord, count: int) -> dict[int, int] | None:
        """Of the samples that the run covers."""
        generated = {sample: own.response_tokens for sample, own in record.generated[run.call.tokens.name].items()}
        if run.samples == "all":
            return generated if len(generated) == count else None
        tail = self._tail(run, record)
        if tail is None or run.resumes:
            return tail
        if run.samples == "finished":
            return {sample: tokens for sample, tokens in generated.items() if sample not in tail}
        return {sample: generated[sample] for sample in tail} if len(generated) == count else None

    def _tail(self, run: Run, record: PhaseRecord) -> dict[int, int] | None:
        """How far each unfinished response had got, once all replicas have paused."""
        paused, generated = record.paused[run.call.tokens.name], record.generated[run.call.tokens.name]
        return paused if len(paused.keys() | generated.keys()) == run.call.sequences else None

    def _samples(self, phase: Phase, group: int) -> list[Sample]:
        """With the responses that the data brings, or else with none."""
        samples: list[Sample] = []
        for prompt, (row, prompt_tokens, given) in enumerate(self._rows(phase)):
            for member, response_tokens in enumerate(given or [0] * group):
                key = NoiseKey(phase.noise_step, len(samples))
                samples.append(Sample(len(samples), row, prompt_tokens, response_tokens, prompt, member, key))
        return samples

    def _rows(self, phase: Phase) -> RowLengths:
        prompts, rows = self._job.batch.prompts, self._prepared.rows
        if phase.validates:
            return self._prepared.held_out_rows[phase.batch * prompts : (phase.batch + 1) * prompts]
        return [rows[at] for at in positions_of_step(phase.step, prompts, len(rows), self._job.training.seed)]

    def _schedules(self, instruction: Instruction, assignments: dict[str, Assignment]) -> tuple[FusedSchedule, ...]:
        """Fused trainers get one for each minibatch, made for the micro-batches that it has."""
        if not (isinstance(instruction, Run) and instruction.partner):
            return ()
        pair = FusedTrainers(self._prepared.costs, instruction)
        schedules = tuple(
            pair.schedule({name: [*map(len, own.minibatches[minibatch])] for name, own in assignments.items()})
            for minibatch in range(self._job.batch.minibatches)
        )
        for schedule in set(schedules) - self._checked:
            check_fused(schedule)
        self._checked = set(schedules)
        return schedules


def _labels(instruction: Instruction) -> tuple[str, ...]:
    """Of the runs whose samples the instruction handles."""
    match instruction:
        case Move():
            return instruction.labels
        case Run():
            return tuple(run.label for run in instruction.members)
        case Score():
            return (instruction.label,)
        case RestoreSamples(call):
            return (call.name,)
    return ()
