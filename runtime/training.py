"""A run from end to end: check the input, start the workers, and record each step."""

import logging
import time
from dataclasses import replace
from datetime import timedelta
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

from realplan.planner.cost.timeline import Event
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.terminal import seconds
from realplan.planner.spec.errors import InputError, RunError
from realplan.runtime.controller import WORKER_MODULE, Controller, Record
from realplan.runtime.launcher import LocalWorkers
from realplan.runtime.messages import Phase
from realplan.runtime.metrics import rollout_lines, step_metrics, validation_metrics
from realplan.runtime.phases import phases_of_step
from realplan.runtime.preflight import Prepared, prepare
from realplan.runtime.run_folder import RunFolder

logger = logging.getLogger("realplan")


def train(plan: Plan, out: Path, stop_after: int | None, status: Status) -> list[dict[str, Any]]:
    if stop_after is not None and stop_after < 1:
        raise InputError(f"steps must be at least 1, not {stop_after}")
    folder, cluster, devices = RunFolder(out), plan.job.cluster, plan.program.device_count
    prepared = prepare(plan, folder.actor_draft)
    folder.create(plan)
    status(f"Starting {devices} workers")
    # A profile is measured with this share of the cores.
    sharing = max(devices, cluster.devices_per_node)
    try:
        with LocalWorkers(devices, cluster.is_cpu, folder.logs, [WORKER_MODULE], sharing) as workers:
            history = train_on(workers, plan, prepared, folder, stop_after, status)
    except OSError as error:
        raise RunError(f"{out}: the run stopped: {error}") from error
    measured_s, predicted_s = median(line["timing_s/step"] for line in history), plan.predict().step_s
    logger.info("Median step: %s measured, %s predicted.", seconds(measured_s), seconds(predicted_s))
    if plan.job.dataflow.trainer("actor"):
        logger.info("The trained actor is in %s.", folder.actor)
    else:
        logger.info("The responses are in %s.", out / "rollouts.jsonl")
    return history


def train_on(
    workers: LocalWorkers,
    plan: Plan,
    prepared: Prepared,
    folder: RunFolder,
    stop_after: int | None = None,
    status: Status = no_status,
) -> list[dict[str, Any]]:
    """The workers are free for another program afterwards."""
    steps = min(prepared.setup.steps, stop_after or prepared.setup.steps)

    def phases_of(step: int) -> list[Phase]:
        return phases_of_step(plan.job, step, step == steps, len(prepared.held_out_rows))

    controller = Controller(workers, prepared.setup, prepared.rows, prepared.held_out_rows)
    recorder = _Recorder(plan, prepared, folder, steps)
    phases = chain([Phase("prologue", 0)], chain.from_iterable(map(phases_of, range(1, steps + 1))))
    try:
        for record in controller.run(phases):
            recorder.add(record)
            if record.phase.step and record.phase == phases_of(record.phase.step)[-1]:
                recorder.end_step()
            if len(recorder.history) == record.phase.step < steps:
                status(f"Training: step {record.phase.step + 1} of {steps}")
    finally:
        recorder.close()
    return recorder.history


class _Recorder:
    """Turns the controller's records into the run's folder and a line of progress for each step."""

    def __init__(self, plan: Plan, prepared: Prepared, folder: RunFolder, steps: int) -> None:
        self.history: list[dict[str, Any]] = []
        self._plan, self._prepared, self._folder, self._steps = plan, prepared, folder, steps
        self._timeline: list[Event] = []
        self._line: dict[str, Any] = {}
        self._validation: list[Record] = []
        self._started_s = self._previous_s = self._loaded_s = time.time()
        self._has_warned = False

    def add(self, record: Record) -> None:
        job, end_s = self._plan.job, max(event.end_s for event in record.events)
        match record.phase.part:
            case "prologue":
                self._loaded_s = end_s
            case "body":
                step_s = max(0.0, end_s - self._previous_s)
                self._line = step_metrics(job, record, step_s, self._plan.predict().step_s)
                self._folder.append("rollouts.jsonl", rollout_lines(job, record))
            case "saving":
                source = self._prepared.setup.sources["actor"].folder
                self._folder.publish_actor(record.files, source, self._prepared.tokenizer, job.dtype)
                end_s = time.time()
            case "validation":
                self._validation.append(record)
                self._folder.append("validation.jsonl", rollout_lines(job, record))
        self._previous_s = max(self._previous_s, end_s)
        for event in () if record.phase.validates else record.events:
            start_s, end_s = event.start_s - self._started_s, event.end_s - self._started_s
            self._timeline.append(replace(event, start_s=start_s, end_s=end_s))

    def end_step(self) -> None:
        line, self._line = self._line, {}
        if self._validation:
            line |= validation_metrics(self._plan.job, self._validation)
            self._validation = []
        self.history.append(line)
        self._folder.append_metrics(line)
        left_s = (time.time() - self._loaded_s) / len(self.history) * (self._steps - line["step"])
        logger.info("%s", _progress(line, self._steps, left_s))
        if not self._has_warned and any(value for name, value in line.items() if name.endswith("/cut_ratio")):
            self._has_warned = True
            logger.warning(
                "In a reward model's own tokens, some samples exceed lengths.prompt + lengths.response, and lose their "
                "beginning. Raise lengths.prompt to make room; metrics.jsonl has their share, as cut_ratio."
            )

    def close(self) -> None:
        if self._line:  # The step was trained, and then its save or its validation failed.
            self._folder.append_metrics(self._line)
        self._folder.close(tuple(self._timeline))


def _progress(line: dict[str, Any], steps: int, left_s: float) -> str:
    def headline(prefix: str, reward: str) -> list[str]:
        if reward in line:
            return [f"reward {line[reward]:.3f}"]
        return [f"loss {line[name]:.4f}" for name in [f"{prefix}actor/loss"] if name in line]

    parts = [
        f"step {line['step']}/{steps}",
        *headline("", "critic/score/mean"),
        *(f"held-out {figure}" for figure in headline("val/", "val/score/mean")),
        f"response {line['response_length/mean']:.1f} tokens",
        f"measured {seconds(line['timing_s/step'])}",
        f"predicted {seconds(line['predicted_s/step'])}",
        f"{timedelta(seconds=round(left_s))} left",
    ]
    return "  ".join(parts)
