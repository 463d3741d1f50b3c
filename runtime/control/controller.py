"""Walks a program: hands each instruction to its devices once it can be bound to samples, and takes their reports."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from realplan.planner.cost.step.events import Event
from realplan.planner.program.instructions import Instruction, Run
from realplan.runtime.checkpoints.instructions import CheckpointSamples, RestoreSamples
from realplan.runtime.control.binding import Binder
from realplan.runtime.control.phases import batches_of, checkpoint_of, prologue_of
from realplan.runtime.control.resuming import Saved
from realplan.runtime.control.timeouts import TimeLimits
from realplan.runtime.control.verification import mismatches
from realplan.runtime.control.weight_locations import WeightLocations
from realplan.runtime.launch.diagnosis import WorkerError, describe_devices
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import Workers
from realplan.runtime.phase_record import PhaseRecord, read_in_flight, write_in_flight
from realplan.runtime.prepared import Prepared
from realplan.runtime.protocol import Phase, Report
from realplan.runtime.worker_api import WorkerApi

# Steps under way at once. Each transfer holds up both its ends, so no device gets further ahead than this.
_WINDOW = 3


@dataclass(eq=False)
class _Ticket:
    """One instruction of one phase, from when it is queued until all its devices have reported."""

    phase: Phase
    instruction: Instruction
    devices: set[int]
    reports: dict[int, Report] = field(default_factory=dict)

    def __str__(self) -> str:
        if self.phase.part == "saving" or self.phase.keeps_state:
            return f"in '{self.instruction}' after {self.phase}"
        return f"in '{self.instruction}'" + (f" of {self.phase}" if self.phase.step else "")


class Controller:
    """A phase's rows and noise follow from its step and the seed, so it keeps only the batches that are in flight.

    The prologue restores `saved`. A checkpoint goes to `checkpoint_draft`.
    """

    def __init__(
        self,
        workers: Workers,
        prepared: Prepared,
        limits: TimeLimits,
        saved: Saved | None = None,
        checkpoint_draft: Path | None = None,
        verifies: bool = False,
    ) -> None:
        self._workers, self._setup, self._job = workers, prepared.setup, prepared.setup.job
        self._binder, self._limits, self._held_out_rows = Binder(prepared, verifies), limits, prepared.held_out_rows
        self._draft, self._first_step = checkpoint_draft, saved.step + 1 if saved else 1
        # Another plan divides the samples in its own way.
        self._records = {record.phase: replace(record, assignments={}) for record in (saved.in_flight if saved else ())}
        if saved and saved.folder and self._job.dataflow.staleness:
            self._records = read_in_flight(saved.folder)
        program, in_flight = self._setup.program, {phase.step for phase in self._records}
        self._parts = {
            "prologue": prologue_of(program, saved, range(workers.devices), in_flight),
            "body": program.body,
            "saving": program.saving,
            "validation": prepared.validation,
            "pause": (),
            "checkpoint": checkpoint_of(program, checkpoint_draft),
            "handover": checkpoint_of(program, None),
        }
        self._unsent: list[_Ticket] = []
        self._sent: list[deque[_Ticket]] = [deque() for _ in range(workers.devices)]
        # For each device of the program: how many instructions it has yet to finish, and since when it is in the first.
        self._backlog = dict.fromkeys(set().union(*(item.devices for item in program.body)), 0)
        self._busy_since_s: dict[int, float] = {}
        self._whereabouts = WeightLocations(self._job.dataflow)

    def run(self, phases: Iterable[Phase]) -> Iterator[PhaseRecord]:
        """Open the program, yield each phase as it ends, and close the program.

        Only steps overlap. So loading and validation are in no step's time, and what a save wrote stays untouched until
        the caller asks for the next record. The next phase is taken only when a device is about to run out of work.
        """
        try:
            self._workers.ask_all(Request(remote(WorkerApi.open_program, self._setup), limit_s=self._limits.start_s))
            under_way: deque[Phase] = deque()
            for phase in phases:
                while under_way and phase.part != "body":
                    yield from self._advance(under_way)
                under_way += self._enqueue(phase)
                while under_way and not (phase.part == "body" and self._wants_a_step(len(under_way))):
                    yield from self._advance(under_way)
            while under_way:
                yield from self._advance(under_way)
            closing = Request(remote(WorkerApi.close_program), "while closing", self._limits.start_s)
            self._workers.ask_all(closing)
        except WorkerError as error:
            error.details += self._describe_weights()
            raise

    def open_records(self) -> list[PhaseRecord]:
        """The phases that have not ended: those that a failure cut short, and the batches in flight."""
        return list(self._records.values())

    def unfinished_events(self) -> list[Event]:
        """After a failure, what each device was in."""
        now_s = time.time()
        return [
            Event(sent[0].phase.step, sent[0].instruction, range(device, device + 1), self._busy_since_s[device], now_s)
            for device, sent in enumerate(self._sent)
            if sent
        ]

    def _wants_a_step(self, steps_under_way: int) -> bool:
        return steps_under_way < _WINDOW and min(self._backlog.values()) <= 1

    def _enqueue(self, phase: Phase) -> list[Phase]:
        """A validation's batches pass each instruction together, so that its weights move only once."""
        batches = batches_of(phase, self._job, len(self._held_out_rows))
        for batch in batches:
            self._records.setdefault(batch, PhaseRecord(batch))
        for instruction in self._instructions(phase):
            for batch in batches if instruction.calls else batches[:1]:
                own = self._phase_of(instruction, batch)
                if own.step > self._setup.steps:
                    continue
                ticket, record = (
                    _Ticket(own, instruction, instruction.devices),
                    self._records.setdefault(own, PhaseRecord(own)),
                )
                record.unfinished += len(ticket.devices)
                if isinstance(instruction, Run) and instruction.call.verb == "generate":
                    record.version = phase.step if phase.validates else max(phase.step, self._first_step) - 1
                self._unsent.append(ticket)
                for device in ticket.devices & self._backlog.keys():
                    self._backlog[device] += 1
        self._dispatch()
        return batches

    def _instructions(self, phase: Phase) -> Iterator[Instruction]:
        yield from self._parts[phase.part]
        for record in self._in_flight() if phase.keeps_state else ():
            folder = self._draft if phase.part == "checkpoint" else None
            for run in self._setup.program.runs:
                if run.ahead and any(edge.producer == run.call for edge in self._job.dataflow.edges):
                    yield CheckpointSamples(run.call, run.layout, record.phase.step, folder)

    def _in_flight(self) -> list[PhaseRecord]:
        """Between two steps."""
        return [record for phase, record in self._records.items() if phase.part == "body"]

    def _phase_of(self, instruction: Instruction, phase: Phase) -> Phase:
        """Work on a later step's samples belongs to that step."""
        if isinstance(instruction, RestoreSamples):
            return Phase("body", instruction.step)
        if phase.part == "prologue" and instruction.calls:
            phase = Phase("body", self._first_step)
        return phase._replace(step=phase.step + instruction.ahead)

    def _advance(self, under_way: deque[Phase]) -> Iterator[PhaseRecord]:
        """Yield the oldest phase if it has ended, and otherwise take one report."""
        if self._has_ended(under_way[0]):
            record = self._records.pop(under_way.popleft())
            if record.phase.part == "checkpoint" and self._draft and self._job.dataflow.staleness:
                record.state_files.append(write_in_flight(self._in_flight(), self._draft))
            yield record
            return
        device, report = self._workers.receive()
        ticket = self._sent[device].popleft()
        ticket.reports[device], self._busy_since_s[device] = report, report.end_s
        if device in self._backlog:
            self._backlog[device] -= 1
        self._records[ticket.phase].add(ticket.instruction, device, report)
        self._whereabouts.note(ticket.instruction, device, ticket.phase.step, trains=ticket.phase.part == "body")
        if len(ticket.reports) == len(ticket.devices):
            self._conclude(ticket)
        if report.generated or report.paused:
            self._dispatch()

    def _has_ended(self, phase: Phase) -> bool:
        """Some phases also wait for the batches in flight."""
        drains = phase.keeps_state or phase.part == "pause"
        return not (self._records[phase].unfinished or (drains and any(self._sent)))

    def _conclude(self, ticket: _Ticket) -> None:
        reports = ticket.reports.values()
        self._limits.observe(ticket.instruction, max(r.end_s for r in reports) - max(r.start_s for r in reports))
        checksums = {device: report.checksums for device, report in ticket.reports.items() if report.checksums}
        for name, receivers in mismatches(checksums):
            raise WorkerError(f"--verify failed {ticket}: {name} on {describe_devices(receivers)} is not what was sent")

    def _describe_weights(self) -> Iterator[str]:
        heads = {device: sent[0] for device, sent in enumerate(self._sent) if sent and sent[0].phase.part == "body"}
        runs = {device: run for device, ticket in heads.items() if isinstance(run := ticket.instruction, Run)}
        return self._whereabouts.describe({device: run for device, run in runs.items() if run.call.verb == "train"})

    def _dispatch(self) -> None:
        """Send all that can be bound. An instruction that cannot holds back later ones on its own devices only."""
        held_back: set[int] = set()
        unsent, self._unsent = self._unsent, []
        for position, ticket in enumerate(unsent):
            if len(held_back) == self._workers.devices:
                self._unsent += unsent[position:]
                return
            is_next = held_back.isdisjoint(ticket.devices)
            if not (order := is_next and self._binder.order(ticket.instruction, self._records[ticket.phase])):
                held_back |= ticket.devices
                self._unsent.append(ticket)
                continue
            request = Request(remote(WorkerApi.execute, order), str(ticket), self._limits.of(ticket.instruction))
            for device in ticket.devices:
                if not self._sent[device]:
                    self._busy_since_s[device] = time.time()
                self._sent[device].append(ticket)
            self._workers.send(sorted(ticket.devices), request)
