"""Walks a program: binds each instruction to samples from their lengths, and hands it to its devices."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from realplan.planner.cost.timeline import Event
from realplan.planner.program.instructions import Instruction, Move, Run, Score
from realplan.planner.spec.dataflow import Call
from realplan.runtime.data.dataset import RowLengths, positions_of_step
from realplan.runtime.launcher import LocalWorkers, Request
from realplan.runtime.messages import Generated, Mean, Order, Phase, Report, Setup
from realplan.runtime.packing import Assignment, Sample, assign
from realplan.runtime.phases import validation_of

WORKER_MODULE = "realplan.runtime.worker"

# Phases under way at once. Each transfer holds up both its ends, so no device gets further ahead than this.
_WINDOW = 3


@dataclass
class Record:
    """What the devices reported of one phase. Samples go by their ids."""

    phase: Phase
    unfinished: int = 0
    events: list[Event] = field(default_factory=list)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    means: dict[str, Mean] = field(default_factory=dict)
    # By the key that holds their tokens.
    generated: dict[str, dict[int, Generated]] = field(default_factory=lambda: defaultdict(dict))
    scores: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    reward_extras: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    files: dict[str, str] = field(default_factory=dict)

    def add(self, instruction: Instruction, device: int, report: Report) -> None:
        self.unfinished -= 1
        self.events.append(Event(self.phase.step, instruction, range(device, device + 1), report.start_s, report.end_s))
        self.metrics |= report.metrics
        self.files |= report.files
        for name, mean in report.means.items():
            self.means[name] = Mean(self.means.get(name, Mean(0, 0)).total + mean.total, mean.count)
        for name, scores in report.scores.items():
            self.scores[name] |= scores
        for name, values in report.reward_extras.items():
            self.reward_extras[name] += values
        if report.generated and isinstance(instruction, Run):
            self.generated[instruction.call.tokens.name] |= report.generated


class Controller:
    """It keeps nothing from one phase to the next: a phase's rows and noise follow from its step and the seed."""

    def __init__(self, workers: LocalWorkers, setup: Setup, rows: RowLengths, held_out_rows: RowLengths) -> None:
        self._workers, self._setup, self._job = workers, setup, setup.job
        self._rows, self._held_out_rows = rows, held_out_rows
        program = setup.program
        self._parts = {
            "prologue": program.prologue,
            "body": program.body,
            "saving": program.saving,
            "validation": validation_of(program, self._job.dataflow),
        }
        self._runs = {run.call: run for run in program.runs}
        self._records: dict[Phase, Record] = {}
        self._unsent: list[tuple[Phase, Instruction]] = []
        self._sent: list[deque[tuple[Phase, Instruction]]] = [deque() for _ in range(workers.devices)]

    def run(self, phases: Iterable[Phase]) -> Iterator[Record]:
        """Open the program, yield each phase as it ends, and close the program.

        Only phases of one part overlap. So loading and validation are in no step's time, and what a save wrote stays
        untouched until the caller asks for the next record.
        """
        self._workers.ask_all(Request(f"{WORKER_MODULE}:open_program", (self._setup,)))
        under_way: deque[Phase] = deque()
        for phase in phases:
            while under_way and (len(under_way) == _WINDOW or under_way[-1].part != phase.part):
                yield self._finish(under_way.popleft())
            self._enqueue(phase)
            under_way.append(phase)
        yield from map(self._finish, under_way)
        self._workers.ask_all(Request(f"{WORKER_MODULE}:close_program", label="while closing"))

    def _enqueue(self, phase: Phase) -> None:
        for instruction in self._parts[phase.part]:
            own = phase._replace(step=phase.step + getattr(instruction, "ahead", 0))
            self._records.setdefault(own, Record(own)).unfinished += len(instruction.devices)
            self._unsent.append((own, instruction))

    def _finish(self, phase: Phase) -> Record:
        self._dispatch()
        while self._records[phase].unfinished:
            device, report = self._workers.receive()
            own, instruction = self._sent[device].popleft()
            self._records[own].add(instruction, device, report)
            self._dispatch()
        return self._records.pop(phase)

    def _dispatch(self) -> None:
        """Send all that can be bound. An instruction that cannot holds back later ones on its own devices only."""
        held_back: set[int] = set()
        unsent, self._unsent = self._unsent, []
        for position, (phase, instruction) in enumerate(unsent):
            if len(held_back) == self._workers.devices:
                self._unsent += unsent[position:]
                return
            devices = instruction.devices
            assignments = self._bind(phase, instruction) if held_back.isdisjoint(devices) else None
            if assignments is None:
                held_back |= devices
                self._unsent.append((phase, instruction))
                continue
            label = f"in '{instruction}'" + (f" of {phase}" if phase.step else "")
            order = Order(instruction, phase, assignments)
            self._workers.send(sorted(devices), Request(f"{WORKER_MODULE}:execute", (order,), label))
            for device in devices:
                self._sent[device].append((phase, instruction))

    def _bind(self, phase: Phase, instruction: Instruction) -> dict[str, Assignment] | None:
        """The samples of each call that the instruction names, or None while their lengths are unknown."""
        calls = []
        if isinstance(instruction, Move):
            calls = [instruction.producer, instruction.consumer]
        elif isinstance(instruction, Run | Score):
            calls = [instruction.call]
        known, batch = self._records[phase].assignments, self._job.batch
        for call in (call for call in calls if call.name not in known):
            # Validation draws one response for each prompt.
            group = 1 if phase.validates and self._job.dataflow.generator else call.sequences // batch.prompts
            if (samples := self._samples(phase, call, group)) is None:
                return None
            known[call.name] = assign(samples, self._runs[call], group, 1 if phase.validates else batch.minibatches)
        return {call.name: known[call.name] for call in calls}

    def _samples(self, phase: Phase, call: Call, group: int) -> list[Sample] | None:
        generated = self._records[phase].generated[call.tokens.name]
        reads_generated = call.verb != "generate" and self._job.dataflow.generator
        prompts = len(self._held_out(phase)) if phase.validates else self._job.batch.prompts
        if reads_generated and len(generated) < prompts * group:
            return None
        samples: list[Sample] = []
        for row, prompt_tokens, given in self._held_out(phase) if phase.validates else self._drawn(phase):
            for response_tokens in given or [0] * group:
                index = len(samples)
                tokens = generated[index].response_tokens if reads_generated else response_tokens
                samples.append(Sample(index, row, prompt_tokens, tokens))
        return samples

    def _drawn(self, phase: Phase) -> RowLengths:
        positions = positions_of_step(phase.step, self._job.batch.prompts, len(self._rows), self._job.training.seed)
        return [self._rows[position] for position in positions]

    def _held_out(self, phase: Phase) -> RowLengths:
        prompts = self._job.batch.prompts
        return self._held_out_rows[phase.batch * prompts : (phase.batch + 1) * prompts]
