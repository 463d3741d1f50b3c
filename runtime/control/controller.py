"""Walks a program: hands each instruction to its devices once it can be bound to samples, and takes their reports."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, product
from operator import attrgetter
from pathlib import Path

from realplan.planner.cost.step.events import Event
from realplan.planner.program.instructions import Instruction, Run
from realplan.runtime.checkpoints.instructions import CheckpointSamples, RestoreSamples
from realplan.runtime.control.addressing import addressed
from realplan.runtime.control.binding import Binder
from realplan.runtime.control.generation_round import GenerationRound, is_generation
from realplan.runtime.control.group_queue import GroupQueue
from realplan.runtime.control.phases import checkpoint_of, prologue_of, with_a_queue
from realplan.runtime.control.resuming import Saved
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.control.timeouts import TimeLimits
from realplan.runtime.control.verification import CorruptionError, mismatches
from realplan.runtime.control.weight_locations import WeightLocations
from realplan.runtime.launch.diagnosis import WorkerError, describe_devices
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import Workers
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared
from realplan.runtime.protocol import BoundInstruction, Phase, Report
from realplan.runtime.samples.batch import RolloutBatch
from realplan.runtime.worker_api import WorkerApi

# Steps under way at once. Each transfer holds up both its ends, so no device gets further ahead than this.
_WINDOW = 3
# Samples live for a step and form no cycles. At Python's 700, scanning them and torch's objects takes a second a step.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@dataclass(eq=False)
class _Ticket:
    """Tracks one instruction of one phase, from when it is queued until all its devices have reported."""

    phase: Phase
    instruction: Instruction
    devices: set[int]
    # Where the instruction generates for a queue of groups.
    round: GenerationRound | None = None
    reports: dict[int, Report] = field(default_factory=dict)
    # Rises in the program's order.
    number: int = field(default_factory=count().__next__)

    @property
    def is_done(self) -> bool:
        return len(self.reports) == len(self.devices)

    @property
    def trained_models(self) -> list[str]:
        is_update = self.phase.part == "body" and isinstance(self.instruction, Run)
        return [call.model for call in self.instruction.calls if is_update and call.verb == "train"]

    def __str__(self) -> str:
        if self.phase.part == "saving" or self.phase.keeps_state:
            return f"in '{self.instruction}' after {self.phase}"
        return f"in '{self.instruction}'" + (f" of {self.phase}" if self.phase.step else "")


class Controller:
    """Drives the workers through the phases of one plan, and hands the record of each to `on_end` when it is over.

    Only steps overlap. So loading and validation are in no step's time, and what a save wrote stays untouched until
    `on_end` returns. The prologue restores `saved`, and a checkpoint goes to `checkpoint_draft`.
    """

    def __init__(
        self,
        workers: Workers,
        prepared: Prepared,
        limits: TimeLimits,
        buffer: RolloutBuffer,
        on_end: Callable[[PhaseRecord], None],
        saved: Saved | None = None,
        checkpoint_draft: Path | None = None,
        verifies: bool = False,
    ) -> None:
        self.program = program = with_a_queue(prepared.setup.program) if buffer.queue else prepared.setup.program
        self._workers, self._setup, self._job = workers, prepared.setup, prepared.setup.job
        self._limits, self._buffer, self._on_end = limits, buffer, on_end
        self._binder = Binder(prepared.costs, (*prepared.validation, *program.body), verifies)
        self._draft, self._first_step = checkpoint_draft, saved.step + 1 if saved else 1
        # Another plan divides the samples in its own way.
        self._records = {record.phase: replace(record, assignments={}) for record in (saved.in_flight if saved else ())}
        self._parts = {
            "prologue": prologue_of(program, saved, range(workers.devices), buffer.steps_in_flight),
            "body": program.body,
            "saving": program.saving,
            "validation": prepared.validation,
            "checkpoint": checkpoint_of(program, checkpoint_draft),
            "handover": checkpoint_of(program, None),
        }
        self._under_way: deque[Phase] = deque()
        self._unsent: list[_Ticket] = []
        self._sent: list[deque[_Ticket]] = [deque() for _ in range(workers.devices)]
        # For each device of the program: how many instructions it has yet to finish, and since when it is in the first.
        self._backlog = dict.fromkeys(set().union(*(item.devices for item in program.body)), 0)
        self._busy_since_s: dict[int, float] = {}
        self._weights = WeightLocations(self._job.dataflow)
        # For each trained model, the last step whose updates every device has reported.
        self._trained = {call.model: self._first_step - 1 for call in self._job.dataflow.trainers}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the program and run its prologue. At the end, finish the steps under way and close it."""
        limit_s, thresholds = self._limits.start_s, gc.get_threshold()
        try:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            self._workers.ask_all(Request(remote(WorkerApi.open_program, self._setup), limit_s=limit_s))
            self.run(Phase("prologue", 0))
            yield
            self._finish_phases()
            self._workers.ask_all(Request(remote(WorkerApi.close_program), "while closing", limit_s))
        except WorkerError as error:
            error.details += self._describe_weights()
            raise
        finally:
            gc.set_threshold(*thresholds)

    def start_step(self, step: int) -> None:
        """Queue a step behind those under way, and return when a device is about to run out of work."""
        if self._buffer.queue:
            self._generate_for(step, self._buffer.queue)
        else:
            self._enqueue(Phase("body", step))
        while self._under_way and (len(self._under_way) >= _WINDOW or min(self._backlog.values()) > 1):
            self._advance()

    def run(self, phase: Phase) -> None:
        """Finish the steps under way, and then run a phase alone to its end."""
        self._finish_phases()
        self._enqueue(phase)
        self._finish_phases()

    def drain(self) -> None:
        """Wait until every device is idle: the steps under way have ended, and so has the generation ahead of them."""
        self._finish_phases()
        while any(self._sent):
            self._take_report()

    def settle(self) -> None:
        """After a failure, let the steps end that can still train all their models, and hand on their records."""
        while self._awaits_a_trainable_step():
            for device, report in self._workers.late_answers():
                self._note(device, report)
        while self._under_way and (phase := self._under_way[0]).part == "body":
            if self._records[phase].unfinished and phase.step > min(self._trained.values(), default=0):
                return
            self._hand_on()

    def open_records(self) -> list[PhaseRecord]:
        """Return the records of the phases that a failure cut short, and of the batches in flight."""
        return list(self._records.values())

    def unfinished_events(self) -> list[Event]:
        """Return what each device was in when the run failed."""
        now_s = time.time()
        return [
            Event(sent[0].phase.step, sent[0].instruction, range(device, device + 1), self._busy_since_s[device], now_s)
            for device, sent in enumerate(self._sent)
            if sent
        ]

    def _generate_for(self, step: int, queue: GroupQueue) -> None:
        """Queue a step with its round of generation, and return once that has ended.

        A further round is another pass through the body, without the calls that need a batch. So it finds the weights
        and the memory that the first did, under any plan.
        """
        phase, body, last = Phase("body", step), self._parts["body"], self._setup.steps
        # The batches that earlier steps left short, and those that are in flight when the first starts.
        while queue.is_behind(step, last):
            generation = (item for item in body if is_generation(item) or not item.calls)
            self._pass(phase, generation, queue.start_round(step - 1))
        while True:
            round_ = queue.start_round(step - 1) if queue.has_a_round_in(step, last) else None
            self._under_way.append(phase)
            self._pass(phase, body, round_)
            if queue.state.step > step:
                return
            self._abandon()

    def _pass(self, phase: Phase, instructions: Iterable[Instruction], round_: GenerationRound | None) -> None:
        for item in instructions:
            if not is_generation(item):
                self._add(_Ticket(phase, item, item.devices), phase.step - 1)
            elif round_:
                round_.awaited.add(item)
                self._add(_Ticket(round_.phase, item, item.devices, round_), phase.step - 1)
        self._dispatch()
        while round_ and round_.awaited:
            self._advance()

    def _abandon(self) -> None:
        """End the pass whose round has left its own batch short, and forget what was made of its early samples."""
        phase = self._under_way.pop()
        for ticket in [ticket for ticket in self._unsent if ticket.instruction.calls]:
            self._unsent.remove(ticket)
            self._count(ticket, -1)
        self._dispatch()
        self.drain()
        self._buffer.release(phase)
        self._records[phase].start_again(self._buffer.take(phase, phase.step - 1), self._job.dataflow)

    def _add(self, ticket: _Ticket, version: int) -> None:
        self._record_of(ticket.phase, version)
        self._unsent.append(ticket)
        self._count(ticket, 1)

    def _count(self, ticket: _Ticket, change: int) -> None:
        self._records[ticket.phase].unfinished += change * len(ticket.devices)
        for device in ticket.devices & self._backlog.keys():
            self._backlog[device] += change

    def _enqueue(self, phase: Phase) -> None:
        """Queue a phase's instructions. A validation's batches pass each together, so its weights move only once."""
        batches = self._buffer.validation_batches(phase.step) if phase.validates else [phase]
        # Generation has the weights that a step begins with, or in a validation those that it has left.
        version = phase.step if phase.validates else max(phase.step, self._first_step) - 1
        self._under_way += batches
        for batch in batches:
            self._record_of(batch, version)
        for instruction in self._instructions(phase):
            for batch in batches if instruction.calls else batches[:1]:
                ticket = _Ticket(self._phase_of(instruction, batch), instruction, instruction.devices)
                if ticket.phase.step <= self._setup.steps:
                    self._add(ticket, version)
        self._dispatch()

    def _record_of(self, phase: Phase, version: int) -> PhaseRecord:
        if phase not in self._records:
            has_samples = phase.part in ("body", "validation")
            self._records[phase] = PhaseRecord(
                phase, self._buffer.take(phase, version) if has_samples else RolloutBatch()
            )
        return self._records[phase]

    def _instructions(self, phase: Phase) -> Iterator[Instruction]:
        yield from self._parts[phase.part]
        if phase.keeps_state:
            folder = self._draft if phase.part == "checkpoint" else None
            for step, run in product(self._buffer.steps_in_flight, self._setup.program.runs):
                if run.ahead and any(edge.producer == run.call for edge in self._job.dataflow.edges):
                    yield CheckpointSamples(run.call, run.layout, step, folder)

    def _phase_of(self, instruction: Instruction, phase: Phase) -> Phase:
        """Return the phase that an instruction belongs to, which for a later step's samples is that step."""
        if isinstance(instruction, RestoreSamples):
            return Phase("body", instruction.step)
        if phase.part == "prologue" and instruction.calls:
            phase = Phase("body", self._first_step)
        return phase._replace(step=phase.step + instruction.ahead)

    def _finish_phases(self) -> None:
        while self._under_way:
            self._advance()

    def _advance(self) -> None:
        """Hand on the oldest phase if it has ended, and otherwise take one report."""
        phase = self._under_way[0] if self._under_way else None
        # State is kept only together with the batches in flight.
        if not phase or self._records[phase].unfinished or (phase.keeps_state and any(self._sent)):
            self._take_report()
            return
        self._hand_on()

    def _hand_on(self) -> None:
        record = self._records.pop(phase := self._under_way.popleft())
        self._buffer.release(phase)
        if phase.part == "checkpoint" and self._draft:
            record.state_files += self._buffer.save(self._draft)
        self._on_end(record)

    def _take_report(self) -> None:
        device, report = self._workers.receive()
        ticket = self._sent[device][0]
        self._note(device, report)
        # Only what generation reports lets more be bound, and a round takes effect an instruction at a time.
        may_bind_more = ticket.is_done if ticket.round else report.generated or report.paused
        if may_bind_more:
            self._dispatch()

    def _note(self, device: int, report: Report) -> None:
        ticket = self._sent[device].popleft()
        report = ticket.round.take(report) if ticket.round else report
        ticket.reports[device], self._busy_since_s[device] = report, report.end_s
        if device in self._backlog:
            self._backlog[device] -= 1
        self._records[ticket.phase].add(ticket.instruction, device, report)
        self._weights.note(ticket.instruction, device, ticket.phase)
        if ticket.is_done:
            self._conclude(ticket)

    def _conclude(self, ticket: _Ticket) -> None:
        reports = ticket.reports.values()
        self._trained |= dict.fromkeys(ticket.trained_models, ticket.phase.step)
        self._limits.observe(ticket.instruction, max(r.end_s for r in reports) - max(r.start_s for r in reports))
        if ticket.round and self._buffer.queue:
            self._buffer.queue.conclude(ticket.round, ticket.instruction)
        checksums = {device: report.checksums for device, report in ticket.reports.items() if report.checksums}
        for name, receivers in mismatches(checksums):
            devices = describe_devices(receivers)
            raise CorruptionError(f"--verify failed {ticket}: {name} on {devices} is not what was sent")

    def _viable(self) -> Iterator[_Ticket]:
        """Yield the instructions under way that wait for no stuck device, however indirectly."""
        stuck = self._workers.stuck
        for ticket in sorted({ticket for sent in self._sent for ticket in sent}, key=attrgetter("number")):
            if stuck.isdisjoint(busy := ticket.devices - ticket.reports.keys()):
                yield ticket
            else:
                stuck |= busy

    def _awaits_a_trainable_step(self) -> bool:
        viable = [ticket for ticket in self._viable() if ticket.phase.part == "body"]
        to_come = {model: ticket.phase.step for ticket in viable for model in ticket.trained_models}
        last = min((self._trained | to_come).values(), default=0)
        return any(ticket.phase.step <= last for ticket in viable)

    def _describe_weights(self) -> Iterator[str]:
        heads = {device: sent[0] for device, sent in enumerate(self._sent) if sent and sent[0].phase.part == "body"}
        runs = {device: run for device, ticket in heads.items() if isinstance(run := ticket.instruction, Run)}
        return self._weights.describe({device: run for device, run in runs.items() if run.call.verb == "train"})

    def _bind(self, ticket: _Ticket) -> BoundInstruction | None:
        if ticket.round:
            return ticket.round.bind(ticket.instruction)
        return self._binder.bind(ticket.instruction, self._records[ticket.phase])

    def _dispatch(self) -> None:
        """Send all that can be bound. An instruction that cannot holds back later ones on its own devices only."""
        held_back: set[int] = set()
        unsent, self._unsent = self._unsent, []
        for position, ticket in enumerate(unsent):
            if len(held_back) == self._workers.devices:
                self._unsent += unsent[position:]
                return
            is_next = held_back.isdisjoint(ticket.devices)
            if not (bound := is_next and self._bind(ticket)):
                held_back |= ticket.devices
                self._unsent.append(ticket)
                continue
            label, limit_s = str(ticket), self._limits.of(ticket.instruction)
            calls = [(devices, remote(WorkerApi.execute, part)) for devices, part in addressed(bound)]
            for device in ticket.devices:
                if not self._sent[device]:
                    self._busy_since_s[device] = time.time()
                self._sent[device].append(ticket)
            self._workers.send_each([(devices, Request(call, label, limit_s)) for devices, call in calls])
