"""Runs the steps on workers that have started, and the checkpoints and switches between them."""

import signal
from dataclasses import dataclass, field
from typing import Any

from realplan.planner.errors import RunError
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status
from realplan.runtime.control.controller import Controller
from realplan.runtime.control.phases import is_due, phases_after_step
from realplan.runtime.control.resuming import Saved
from realplan.runtime.control.rollout_buffer import RolloutBuffer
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
    """Says how to run a plan. None of these changes the result."""

    resumes: bool = False
    launcher: str = "local"
    verifies: bool = False
    hang_timeouts: HangTimeouts = field(default_factory=HangTimeouts)
    adapts: ReplanningPolicy | None = None


@dataclass
class TrainingLoop:
    """Trains the `steps` of a run, and saves, validates and switches plans between them."""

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
        self._buffer = RolloutBuffer(self._job, self.prepared.rows, self.prepared.held_out_rows)
        self._recorder = Recorder(self.plan, self.prepared, self.folder, self.steps[-1])
        self._replanner = Replanner(self.plan, policy, self.steps, self.status) if policy else None

    def run(self, saved: Saved | None) -> list[dict[str, Any]]:
        """Train, and return each step's metrics. Each plan has a controller, which starts as a resumed run does."""
        if saved and saved.folder and self._job.dataflow.staleness:
            self._buffer.restore(saved.folder, self.prepared.setup.steps)
        controller = self._controller(self.plan, self.prepared, saved)
        try:
            while switch := self._train(controller):
                saved = Saved(self._next_step - 1, None, tuple(controller.open_records()))
                controller = self._controller(switch.plan, self.prepared.under(switch.plan, switch.leftover_gib), saved)
        finally:
            self._recorder.close(controller.open_records(), controller.unfinished_events())
        return self._recorder.history

    def _train(self, controller: Controller) -> Switch | None:
        """Train under one plan until the run ends, is asked to stop, or has found a plan to switch to."""
        with controller.opened():
            if self.stop and self._next_step == self.steps.start:
                self.stop.listen()
            for step in range(self._next_step, self.steps.stop):
                is_last = step == self.steps[-1]
                controller.start_step(step)
                for phase in phases_after_step(self._job, step, is_last):
                    controller.run(phase)
                if is_saved := is_due(self._job.training.checkpoint_every, step, is_last):
                    self._checkpoint(controller, step)
                switch = self._reconsider_plan(controller, step)
                if self._must_stop():
                    if not is_saved:
                        self._checkpoint(controller, step)
                    break
                if switch:
                    self._recorder.begin_switch(switch.plan, switch.move_s)
                    self.status("Moving weights and optimizer state")
                    controller.run(Phase("handover", step))
                    return switch
        return None

    def _checkpoint(self, controller: Controller, step: int) -> None:
        """Save a checkpoint after its step's last phase, so that it stands for all that the step recorded."""
        controller.drain()
        if shortage := self.folder.checkpoints.shortage(self._job):
            raise RunError(f"{shortage}; free some space")
        self.status(f"Saving the checkpoint of step {step}")
        self.folder.checkpoints.draft.mkdir(parents=True)
        controller.run(Phase("checkpoint", step))

    def _reconsider_plan(self, controller: Controller, step: int) -> Switch | None:
        """Search for a better plan if recent steps have drifted from this one's prediction."""
        if not self._replanner or self._must_stop() or not self._replanner.has_cause(step):
            return None
        controller.drain()
        with self._recorder.searching():
            label, limit_s = f"after step {step}", self.settings.hang_timeouts.start_s
            memory = AvailableMemory(
                self.workers.ask_all(Request(remote(WorkerApi.free_host_bytes), label, limit_s)),
                self.workers.ask_all(Request(remote(WorkerApi.memory_bytes), label, limit_s)),
            )
            return self._replanner.reconsider(step, memory, self._must_stop)

    def _record(self, record: PhaseRecord) -> None:
        """Take in a phase that has ended."""
        phase, last_step = record.phase, self.steps[-1]
        self._recorder.add(record)
        if self._replanner and phase.part == "prologue":
            self._replanner.see_loading(max(e.end_s for e in record.events) - min(e.start_s for e in record.events))
        elif self._replanner and phase.part == "body":
            self._replanner.see(StepMeasurement.of(self._job, record, self._recorder.step_s))
        if phase == self._last_phase_of(phase.step):
            self._recorder.end_step()
        if self._next_step <= last_step and phase.part != "handover" and not (self.stop and self.stop.number):
            self.status(f"Training: step {self._next_step} of {last_step}")

    def _last_phase_of(self, step: int) -> Phase:
        *_, last = Phase("body", step), *phases_after_step(self._job, step, step == self.steps[-1])
        return self._buffer.validation_batches(step)[-1] if last.validates else last

    @property
    def _next_step(self) -> int:
        return self.steps.start + len(self._recorder.history)

    def _controller(self, plan: Plan, prepared: Prepared, saved: Saved | None) -> Controller:
        limits, draft = TimeLimits(plan, self.settings.hang_timeouts), self.folder.checkpoints.draft
        return Controller(
            self.workers, prepared, limits, self._buffer, self._record, saved, draft, self.settings.verifies
        )

    def _must_stop(self) -> bool:
        if self.stop and self.workers.were_terminated:
            self.stop.ask(signal.SIGTERM)
        return bool(self.stop and self.stop.number)
