"""A run's steps on workers that have started: each step's phases, and the checkpoints and switches between them."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from realplan.planner.errors import RunError
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status
from realplan.runtime.control.controller import Controller
from realplan.runtime.control.phases import batches_of, is_due, phases_of_step
from realplan.runtime.control.resuming import Saved
from realplan.runtime.control.signals import StopRequest
from realplan.runtime.control.timeouts import HangTimeouts, TimeLimits
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import Workers
from realplan.runtime.output.recorder import Recorder
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared
from realplan.runtime.protocol import Phase
from realplan.runtime.replanning.drift import StepMeasurement
from realplan.runtime.replanning.policy import ReplanningPolicy
from realplan.runtime.replanning.replanner import AvailableMemory, Replanner, Switch
from realplan.runtime.worker_api import WorkerApi


@dataclass(frozen=True)
class RunSettings:
    """How to run a plan. None of these changes the result."""

    resumes: bool = False
    launcher: str = "local"
    verifies: bool = False
    hang_timeouts: HangTimeouts = field(default_factory=HangTimeouts)
    adapts: ReplanningPolicy | None = None


@dataclass
class TrainingLoop:
    workers: Workers
    plan: Plan
    prepared: Prepared
    folder: RunFolder
    steps: range
    settings: RunSettings
    status: Status
    stop: StopRequest | None

    def __post_init__(self) -> None:
        self._job, policy = self.plan.job, self.settings.adapts
        self._recorder = Recorder(self.plan, self.prepared, self.folder, self.steps[-1])
        self._adapter = Replanner(self.plan, policy, self.steps, self.status) if policy else None
        self._switch: Switch | None = None

    def run(self, saved: Saved | None) -> list[dict[str, Any]]:
        """Each plan has a controller of its own, which starts as a resumed run does. Returns each step's metrics."""
        controller = self._controller(self.plan, self.prepared, saved)
        try:
            while True:
                for record in controller.run(self._phases()):
                    self._record(record)
                if not (switch := self._switch):
                    return self._recorder.history
                self._switch, saved = None, Saved(self._next_step - 1, None, tuple(controller.open_records()))
                controller = self._controller(switch.plan, self.prepared.under(switch.plan, switch.leftover_gib), saved)
        finally:
            self._recorder.close(controller.open_records(), controller.unfinished_events())

    @property
    def _next_step(self) -> int:
        return self.steps.start + len(self._recorder.history)

    def _controller(self, plan: Plan, prepared: Prepared, saved: Saved | None) -> Controller:
        limits = TimeLimits(plan, self.settings.hang_timeouts)
        return Controller(self.workers, prepared, limits, saved, self.folder.checkpoints.draft, self.settings.verifies)

    def _record(self, record: PhaseRecord) -> None:
        phase, last_step = record.phase, self.steps[-1]
        self._recorder.add(record)
        if self._adapter and phase.part == "prologue":
            self._adapter.see_loading(max(e.end_s for e in record.events) - min(e.start_s for e in record.events))
        elif self._adapter and phase.part == "body":
            self._adapter.see(StepMeasurement.of(self._job, record, self._recorder.step_s))
        last = phases_of_step(self._job, phase.step, phase.step == last_step)[-1]
        if phase == batches_of(last, self._job, len(self.prepared.held_out_rows))[-1]:
            self._recorder.end_step()
        if self._next_step <= last_step and phase.part != "handover" and not (self.stop and self.stop.number):
            self.status(f"Training: step {self._next_step} of {last_step}")

    def _phases(self) -> Iterator[Phase]:
        """Until the run ends, stops or switches plans."""
        yield Phase("prologue", 0)
        if self.stop and self._next_step == self.steps.start:
            self.stop.listen()
        for step in range(self._next_step, self.steps.stop):
            is_last = step == self.steps[-1]
            yield from phases_of_step(self._job, step, is_last)
            if is_saved := is_due(self._job.training.checkpoint_every, step, is_last):
                yield from self._checkpoint(step)
            switch = None
            if self._adapter and not self._must_stop() and self._adapter.has_cause(step):
                yield Phase("pause", step)
                switch = self._reconsider(self._adapter, step)
            if self._must_stop():
                yield from () if is_saved else self._checkpoint(step)
                return
            if switch:
                self._switch = switch
                self._recorder.begin_switch(switch.plan, switch.move_s)
                self.status("Moving weights and optimizer state")
                yield Phase("handover", step)
                return

    def _checkpoint(self, step: int) -> Iterator[Phase]:
        """It follows its step's last phase, so that it stands for all that the step recorded."""
        yield Phase("pause", step)
        if shortage := self.folder.checkpoints.shortage(self._job):
            raise RunError(f"{shortage}; free some space")
        self.status(f"Saving the checkpoint of step {step}")
        self.folder.checkpoints.draft.mkdir(parents=True)
        yield Phase("checkpoint", step)

    def _reconsider(self, adapter: Replanner, step: int) -> Switch | None:
        label, limit_s = f"after step {step}", self.settings.hang_timeouts.start_s
        room = AvailableMemory(
            self.workers.ask_all(Request(remote(WorkerApi.free_host_bytes), label, limit_s)),
            self.workers.ask_all(Request(remote(WorkerApi.memory_bytes), label, limit_s)),
        )
        switch = adapter.reconsider(step, room, self._must_stop)
        self._recorder.end_search()
        return switch

    def _must_stop(self) -> bool:
        if self.stop and self.workers.were_terminated:
            self.stop.ask(signal.SIGTERM)
        return bool(self.stop and self.stop.number)
