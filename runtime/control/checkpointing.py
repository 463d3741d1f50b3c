"""Decides when a run writes a checkpoint, and has it written: between two steps, or after a failure."""

import logging
import time

from realplan.planner.errors import RunError
from realplan.planner.program.instructions import Program
from realplan.planner.report.progress import Status
from realplan.planner.spec.job import Job
from realplan.runtime.checkpoints.folder import CheckpointFolder
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.control.controller import Controller
from realplan.runtime.control.phases import is_due
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import Workers
from realplan.runtime.protocol import Phase
from realplan.runtime.worker_api import WorkerApi

logger = logging.getLogger("realplan")

# A worker that takes longer to say what it holds is stopped, or is in code that lets no other thread run.
_HOLDING_S = 20.0


class Checkpointer:
    def __init__(self, job: Job, folder: CheckpointFolder, status: Status, after_step: int) -> None:
        self._job, self._folder, self._status = job, folder, status
        # The step of the newest checkpoint.
        self.step = after_step
        self._since_s = time.monotonic()

    def is_due(self, step: int, is_last: bool) -> bool:
        """Say whether the job's steps or minutes have passed. A full disk only skips a checkpoint by time."""
        if is_due(self._job.training.checkpoint_every, step, is_last):
            return True
        minutes = self._job.training.checkpoint_every_minutes
        if not minutes or time.monotonic() - self._since_s < 60 * minutes:
            return False
        if shortage := self._folder.shortage(self._job):
            logger.warning("%s. The run goes on without one, and tries again in %g minutes.", shortage, minutes)
            self._since_s = time.monotonic()
        return not shortage

    def save(self, controller: Controller, step: int) -> None:
        """Save a checkpoint after its step's last phase, so that it stands for all that the step recorded."""
        if step == self.step:
            return
        controller.drain()
        if shortage := self._folder.shortage(self._job):
            raise RunError(f"{shortage}; free some space")
        self._status(f"Saving the checkpoint of step {step}")
        self._folder.draft.mkdir(parents=True)
        controller.run(Phase("checkpoint", step))
        self.step, self._since_s = step, time.monotonic()

    def rescue(self, workers: Workers, program: Program, step: int, limit_s: float) -> list[StateFile] | None:
        """After a failure, fill the draft and return its files, if every worker still has the state after this step.

        Workers may have raised, or wait for one that has. Saving takes no message between them, so a second thread can.
        """
        if not (obstacle := self._folder.shortage(self._job) or _hold(workers, program, step)):
            self._status(f"Saving the checkpoint of step {step}")
            self._folder.draft.mkdir(parents=True, exist_ok=True)
            request = Request(remote(WorkerApi.rescue_state, step, self._folder.draft), limit_s=limit_s)
            written = workers.ask_urgently(training_devices(program), request)
            if written is not None and None not in written:
                return [file for files in written for file in files or ()]
            obstacle = "a worker did not write its part, and its log may say why"
        logger.warning("Step %d could not be saved after the failure: %s.", step, obstacle)
        return None


def _hold(workers: Workers, program: Program, step: int) -> str | None:
    """Have the workers hold the state after a step, or say why they cannot."""
    request = Request(remote(WorkerApi.hold_state, step), limit_s=_HOLDING_S)
    if (held := workers.ask_urgently(training_devices(program), request)) is None:
        return "a worker with a trained model does not answer"
    return None if all(held) else "a model has already had a part of the next step's updates"


def training_devices(program: Program) -> list[int]:
    return sorted({device for load in program.loads if load.trained for device in load.copy.layout.mesh})
