"""Runs the steps on workers that have started, and the checkpoints and switches between them."""

import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from realplan.planner.errors import RealplanError
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status
from realplan.runtime.control.checkpointing import Checkpointer, training_devices
from realplan.runtime.control.controller import Controller
from realplan.runtime.control.group_queue import OutOfRoundsError
from realplan.runtime.control.phases import phases_after_step
from realplan.runtime.control.resuming import Saved
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.control.signals import StopRequest
from realplan.runtime.control.timeouts import HangTimeouts, TimeLimits
from realplan.runtime.control.verification import CorruptionError
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import Workers
from realplan.runtime.output.health import HealthWatch
from realplan.runtime.output.recorder import Recorder
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.output.validation import merit_of
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared
from realplan.runtime.protocol import Phase
from realplan.runtime.replanning.drift import StepMeasurement
from realplan.runtime.replanning.policy import ReplanningPolicy
from realplan.runtime.replanning.replanner import AvailableMemory, Replanner, Switch
from realplan.runtime.worker_api import WorkerApi

logger = logging.getLogger("realplan")

OnStep = Callable[[dict[str, Any]], object]


class OnStepError(Exception):
    """Carries what `on_step` raised, once the run has saved and stopped."""


@dataclass(frozen=True)
class RunSettings:
    """Says how to run a plan. None of these changes the result."""

    resumes: bool = False
    launcher: str = "local"
    verifies: bool = False
    hang_timeouts: HangTimeouts = field(default_factory=HangTimeouts)
    adapts: ReplanningPolicy | None = None
    on_step: OnStep | None = None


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
    # The metrics of the steps before a checkpoint.
    earlier: Sequence[dict[str, Any]] = ()

    def __post_init__(self) -> None:
        # A status is passed on only when it changes, since a log would repeat it between the lines of the steps.
        self._show = lru_cache(maxsize=1)(self.status)
        self._job, policy, prepared = self.plan.job, self.settings.adapts, self.prepared
        self._buffer = RolloutBuffer(
            self._job, prepared.rows, prepared.held_out_rows, prepared.loss_masks, prepared.held_out_loss_masks
        )
        health = HealthWatch(self._job, self.earlier)
        self._recorder = Recorder(self.plan, self.prepared, self.folder, self.steps[-1], health)
        self._replanner = Replanner(self.plan, policy, self.steps, self._show) if policy else None
        self._checkpointer = Checkpointer(self._job, self.folder.checkpoints, self._show, self.steps.start - 1)
        self._next_step = self.steps.start
        self._on_step_error: BaseException | None = None

    def run(self, saved: Saved | None) -> list[dict[str, Any]]:
        """Train, and return each step's metrics. Each plan has a controller, which starts as a resumed run does."""
        if saved and saved.folder:
            self._buffer.restore(saved.folder, self.prepared.setup.steps)
        controller = self._controller(self.plan, self.prepared, saved)
        try:
            while switch := self._train(controller):
                saved = Saved(self._next_step - 1, None, tuple(controller.open_records()))
                controller = self._controller(switch.plan, self.prepared.under(switch.plan, switch.leftover_gib), saved)
        finally:
            self._recorder.close(controller.open_records(), controller.unfinished_events())
        if self._on_step_error:
            raise OnStepError(self._on_step_error)
        if (queue := self._buffer.queue) and (left := queue.untrained_groups):
            logger.info(
                "The checkpoint holds %s prompts that were started and not trained on. A longer run goes on with them.",
                f"{left:,}",
            )
        return self._recorder.history

    def _train(self, controller: Controller) -> Switch | None:
        """Train under one plan until the run ends, is asked to stop, or has found a plan to switch to."""
        with controller.opened():
            try:
                return self._take_steps(controller)
            except Exception as error:
                with suppress(OSError, RealplanError):  # The first failure is the one to report.
                    self._rescue(controller, error)
                raise

    def _take_steps(self, controller: Controller) -> Switch | None:
        if self._next_step == 1 and self._job.validation and self._job.validation.before_training:
            self._show("Validating before training")
            controller.run(Phase("validation", 0))
        if self.stop and self._next_step == self.steps.start:
            self.stop.listen()
        for step in range(self._next_step, self.steps.stop):
            is_last = step == self.steps[-1]
            try:
                controller.start_step(step)
            except OutOfRoundsError:
                self._checkpointer.save(controller, step - 1)
                raise
            for phase in phases_after_step(self._job, step, is_last):
                controller.run(phase)
            self._keep_best(controller, step)
            if self._checkpointer.is_due(step, is_last):
                self._checkpointer.save(controller, step)
            switch = self._reconsider_plan(controller, step)
            if self._must_stop():
                self._checkpointer.save(controller, step)
                break
            if switch:
                self._recorder.begin_switch(switch.plan, switch.move_s)
                self._show("Moving weights and optimizer state")
                controller.run(Phase("handover", step))
                return switch
        return None

    def _rescue(self, controller: Controller, error: Exception) -> None:
        """After a failure, save the last step that was trained, if the weights are still those that it left."""
        # A job that trains nothing has only its records, and must not go past one that it could not write.
        lacks_a_record = isinstance(error, OSError) and not self._job.dataflow.trainers
        lacks_a_trainer = not self.workers.ended.isdisjoint(training_devices(controller.program))
        is_lost = lacks_a_record or lacks_a_trainer or isinstance(error, CorruptionError)
        if not is_lost:
            controller.settle()
        if line := self._recorder.end_interrupted_step():
            self._report(line)
        step, limit_s = self._next_step - 1, TimeLimits(self.plan, self.settings.hang_timeouts).checking_s
        if is_lost or step == self._checkpointer.step:
            return
        if (queue := self._buffer.queue) and queue.has_a_round_in(step, self.prepared.setup.steps):
            logger.warning("Step %d could not be saved after the failure: the round that ran beside it is lost.", step)
            return
        if (files := self._checkpointer.rescue(self.workers, controller.program, step, limit_s)) is None:
            return
        if self._buffer.steps_in_flight and self._job.dataflow.staleness:
            logger.warning("The batches in flight are lost. A resumed run generates them from the saved weights.")
            self._buffer.release_all()
        files += self._buffer.save(self.folder.checkpoints.draft)
        self._recorder.add(PhaseRecord(Phase("checkpoint", step), state_files=files))

    def _keep_best(self, controller: Controller, step: int) -> None:
        """Save the actor if it has just validated better than ever."""
        actors, has_ended = self.folder.actors, self._next_step > step
        merit = merit_of(self._recorder.history[-1], self.prepared) if has_ended else None
        if merit and self._job.dataflow.trainer("actor") and actors.is_beaten_by(merit):
            if Phase("saving", step) not in phases_after_step(self._job, step, step == self.steps[-1]):
                controller.run(Phase("saving", step))
            actors.keep_as_best(merit)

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
            self._report(self._recorder.end_step())
        if self._next_step <= last_step and phase.part != "handover" and not (self.stop and self.stop.number):
            self._show(f"Training to step {last_step}")

    def _report(self, line: dict[str, Any]) -> None:
        """Hand a recorded step to `on_step`. If that raises, the run stops as it would on a signal."""
        self._next_step = line["step"] + 1
        if self._replanner:
            self._replanner.see_metrics(line)
        if self.settings.on_step and not self._on_step_error:
            try:
                self.settings.on_step(dict(line))
            except BaseException as error:
                if self.stop and self.stop.number and not isinstance(error, Exception):
                    raise  # A second signal has come.
                self._on_step_error = error

    def _last_phase_of(self, step: int) -> Phase:
        *_, last = Phase("body", step), *phases_after_step(self._job, step, step == self.steps[-1])
        return self._buffer.validation_batches(step)[-1] if last.validates else last

    def _controller(self, plan: Plan, prepared: Prepared, saved: Saved | None) -> Controller:
        limits, draft = TimeLimits(plan, self.settings.hang_timeouts), self.folder.checkpoints.draft
        return Controller(
            self.workers, prepared, limits, self._buffer, self._record, saved, draft, self.settings.verifies
        )

    def _must_stop(self) -> bool:
        if self.stop and self.workers.were_terminated:
            self.stop.ask(signal.SIGTERM)
        return bool(self._on_step_error or (self.stop and self.stop.number))
