"""A run from end to end: check the input, start the workers, and record each step."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from realplan.planner.cost.timeline import Event
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.terminal import seconds
from realplan.planner.spec.errors import InputError, RunError
from realplan.runtime.controller import WORKER_MODULE, Controller
from realplan.runtime.launcher import LocalWorkers
from realplan.runtime.metrics import end_of_step_s, rollout_lines, step_metrics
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
    logger.info("The trained actor is in %s.", folder.actor)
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
    job, setup = plan.job, prepared.setup
    steps, every = min(setup.steps, stop_after or setup.steps), job.training.save_actor_every
    history: list[dict[str, Any]] = []
    timeline: list[Event] = []
    started_s = previous_s = time.time()
    controller = Controller(workers, setup, prepared.prompt_tokens)
    try:
        for record in controller.run(steps, lambda step: step == steps or (every is not None and step % every == 0)):
            timeline += [replace(e, start_s=e.start_s - started_s, end_s=e.end_s - started_s) for e in record.events]
            if record.step:
                step_s = max(0.0, end_of_step_s(record) - previous_s)
                history.append(step_metrics(job, record, step_s, plan.predict().step_s))
                folder.append("rollouts.jsonl", rollout_lines(record))
                folder.append("metrics.jsonl", history[-1:])
                logger.info("%s", _step_line(history[-1], steps))
            previous_s = max(previous_s, *(event.end_s for event in record.events))
            if record.files:
                folder.publish_actor(record.files, setup.sources["actor"].folder, prepared.tokenizer, job.dtype)
                previous_s = time.time()
            if record.step < steps:
                status(f"Training: step {record.step + 1} of {steps}")
    finally:
        folder.close(tuple(timeline))
    return history


def _step_line(metrics: dict[str, Any], steps: int) -> str:
    return (
        f"step {metrics['step']}/{steps}  reward {metrics['critic/score/mean']:.3f}  "
        f"response {metrics['response_length/mean']:.1f} tokens  "
        f"measured {seconds(metrics['timing_s/step'])}  predicted {seconds(metrics['predicted_s/step'])}"
    )
