"""Runs a plan: it checks the input, starts the workers, trains, and says how to go on after a failure."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from realplan.planner.cost.step.rounding import rough_gib
from realplan.planner.errors import InputError, RunError
from realplan.planner.io.quoting import command_line
from realplan.planner.io.streams import outlasting_both
from realplan.planner.plan import Plan
from realplan.planner.report.headline import memory_warnings, with_range
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.terminal import gibibytes, seconds
from realplan.planner.spec.job import Job
from realplan.planner.units import GIB
from realplan.runtime.checkpoints.chunks import BYTES_PER_PARAMETER
from realplan.runtime.checkpoints.folder import state_bytes
from realplan.runtime.control.group_queue import OutOfRoundsError
from realplan.runtime.control.loop import OnStep, OnStepError, RunSettings, TrainingLoop
from realplan.runtime.control.resuming import check_resumable, newest_whole
from realplan.runtime.control.signals import StopRequest
from realplan.runtime.control.timeouts import HangTimeouts, TimeLimits
from realplan.runtime.launch.diagnosis import WorkerError
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers, Workers
from realplan.runtime.output.actors import step_of
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.output.wandb import check_installed, wandb_logger
from realplan.runtime.preflight import check_gpu_memory, devices_to_start, prepare
from realplan.runtime.prepared import Prepared
from realplan.runtime.worker_api import WorkerApi

__all__ = ["RunSettings", "train", "train_on"]

logger = logging.getLogger("realplan")

_FAR_OFF = 1.5


@outlasting_both()
def train(plan: Plan, out: Path, stop_after: int | None, status: Status, settings: RunSettings) -> list[dict[str, Any]]:
    if stop_after is not None and stop_after < 1:
        raise InputError(f"steps must be at least 1, not {stop_after}")
    check_installed(plan.job)
    folder = RunFolder(out, settings.resumes)
    prepared = prepare(plan, folder.actor_draft, settings.launcher == "local", adapts=bool(settings.adapts))
    check_resumable(folder.checkpoints, prepared.identity, plan.job.origin.label)
    for warning in memory_warnings(plan.predict()):
        logger.warning("%s", warning)
    status("Starting the workers")
    with StopRequest() as stop:
        try:
            folder.claim()
            folder.checkpoints.tidy()  # A draft that a kill left behind takes up the room for its successor.
            _check_space(plan.job, folder, settings.resumes, prepared.setup.steps)
            with wandb_logger(plan.job, folder) as log, _workers(plan, prepared, folder, settings) as workers:
                if settings.launcher != "local" and not plan.job.cluster.is_cpu:
                    request = Request(remote(WorkerApi.memory_bytes), limit_s=settings.hang_timeouts.start_s)
                    check_gpu_memory(plan, workers.ask_all(request))
                observed = replace(settings, on_step=_both(log, settings.on_step))
                history = train_on(workers, plan, prepared, folder, stop_after, status, observed, stop)
        except OnStepError as stopped:
            logger.warning("on_step has stopped the run. %s", _resume_advice(folder, stop_after, settings))
            raise stopped.args[0] from None
        except (OSError, RunError) as error:
            raise _explained(error, folder.plan or plan, folder, stop_after, settings) from error
        finally:
            folder.release()
        if stop.number:
            logger.warning("Stopped. %s", _resume_advice(folder, stop_after, settings))
        else:
            _summarise(plan, folder, history)
    return history


def train_on(
    workers: Workers,
    plan: Plan,
    prepared: Prepared,
    folder: RunFolder,
    stop_after: int | None = None,
    status: Status = no_status,
    settings: RunSettings | None = None,
    stop: StopRequest | None = None,
) -> list[dict[str, Any]]:
    """Train on workers that have started, and return the metrics of all steps, those before a checkpoint too.

    The workers can then open another program.
    """
    job, settings = plan.job, settings or RunSettings()
    steps, limits = (
        min(prepared.setup.steps, stop_after or prepared.setup.steps),
        TimeLimits(plan, settings.hang_timeouts),
    )
    saved = newest_whole(folder.checkpoints, workers, prepared.identity, job.origin.label, limits.checking_s)
    done = saved.step if saved else 0
    if settings.resumes and not saved:
        logger.info("There is no checkpoint in %s yet, so the run starts at step 1.", folder.path)
    earlier = folder.create(plan if done < steps else None, done)
    if done >= steps:
        logger.info("Step %d is done already.", steps)
        if job.validation and earlier and not any(name.startswith("val/") for name in earlier[-1]):
            logger.warning("Step %d was not validated. A run validates only after a step that it has trained.", done)
        return earlier
    if prepared.setup.started:
        folder.note_start(prepared.setup.started)
    loop = TrainingLoop(workers, plan, prepared, folder, range(done + 1, steps + 1), settings, status, stop, earlier)
    return earlier + loop.run(saved)


def _workers(plan: Plan, prepared: Prepared, folder: RunFolder, settings: RunSettings) -> Workers:
    cluster, devices = plan.job.cluster, devices_to_start(plan, bool(settings.adapts))
    if settings.launcher == "ray":
        from realplan.runtime.launch.ray_workers import RayWorkers

        return RayWorkers(cluster, devices, folder.logs, [WorkerApi.module()], prepared.inputs, folder.path)
    # A profile is measured with this share of the cores.
    sharing = max(devices, cluster.devices_per_node)
    return LocalWorkers(devices, cluster.is_cpu, folder.logs, [WorkerApi.module()], sharing)


def _both(first: OnStep, second: OnStep | None) -> OnStep:
    return lambda line: (first(line), second and second(line))


def _check_space(job: Job, folder: RunFolder, resumes: bool, steps: int) -> None:
    if shortage := folder.checkpoints.shortage(job):
        if job.training.checkpoint_every or resumes:
            raise InputError(f"{shortage}; free some space, or choose another --out")
        logger.warning(
            "%s. The run will fail at its end, once the actor is saved, unless there is room by then.", shortage
        )
    if (every := job.training.save_actor_every) and job.dataflow.trainer("actor"):
        saves = -(-(steps - max(folder.checkpoints.finished(), default=0)) // every)
        needed_bytes = saves * state_bytes(job, "actor") // BYTES_PER_PARAMETER * job.value_bytes
        if needed_bytes > (free_bytes := shutil.disk_usage(folder.path).free):
            logger.warning(
                "training.save_actor_every will keep %d actors, which need %s, and %s are free. Raise it, or move "
                "saves out of %s as the run goes.",
                saves,
                gibibytes(needed_bytes / GIB),
                gibibytes(free_bytes / GIB),
                folder.actors.kept,
            )


def _summarise(plan: Plan, folder: RunFolder, history: list[dict[str, Any]]) -> None:
    history, actors = [line for line in history if line["step"]], folder.actors
    if history:
        predicted_s = history[-1]["predicted_s/step"]
        alike = [line["timing_s/step"] for line in history if line["predicted_s/step"] == predicted_s]
        title = "Median step" if len(alike) == len(history) else "Median step under the last plan"
        predicted = with_range(predicted_s, (folder.plan or plan).predict().uncertainty, "s")
        logger.info("%s: %s measured, %s predicted.", title, seconds(median(alike)), predicted)
        if len(alike) > 1 and not 1 / _FAR_OFF < median(alike) / predicted_s < _FAR_OFF:
            logger.info("To correct later predictions, profile on idle devices, or with --from-run %s.", folder.path)
    if not plan.job.dataflow.trainer("actor"):
        logger.info("The responses are in %s.", folder.path / "rollouts.jsonl")
    elif history and step_of(actors.newest) == history[-1]["step"]:
        best = step_of(actors.best)
        also = f", and that of step {best}, which validated best, in {actors.best}" if best else ""
        logger.info("The trained actor is in %s%s.", actors.newest, also)
    else:
        command = command_line(["realplan", "save-actor", os.fspath(folder.path), "--out", "DIR"])
        logger.warning("%s does not hold the last step's weights. To write them: %s", actors.newest, command)


def _explained(
    error: Exception, plan: Plan, folder: RunFolder, stop_after: int | None, settings: RunSettings
) -> RunError:
    explained = error if isinstance(error, WorkerError) else WorkerError(f"the run in {folder.path} stopped: {error}")
    details = list(explained.details)
    if explained.memory_bytes:
        prediction = plan.predict()
        details.append(
            f"Memory: {explained.memory_bytes / GIB:,.2f} GiB used, and about {rough_gib(prediction.peak_memory_gib)} "
            f"predicted on the fullest device, of {rough_gib(prediction.memory_limit_gib)}. "
            "If it ran out, search again with a larger cluster.memory_margin."
        )
    if (folder.path / "plan.yaml").exists():
        advice = _resume_advice(folder, stop_after, settings)
        if isinstance(error, OutOfRoundsError) and (sampling := plan.job.algorithm.dynamic_sampling):
            # The rounds so far still count, so with no more of them the run would stop again at once.
            advice += f" --set algorithm.dynamic_sampling.max_rounds={2 * sampling.max_rounds}"
        details.append(advice)
    return WorkerError(explained.args[0], details)


def _resume_advice(folder: RunFolder, stop_after: int | None, settings: RunSettings) -> str:
    """Say how to resume. The folder's own plan has the overrides in it, and is the last that the run switched to."""
    command = ["realplan", "run", os.fspath(folder.path / "plan.yaml"), "--out", os.fspath(folder.path), "--resume"]
    command += ["--steps", str(stop_after)] if stop_after else []
    command += ["--launcher", settings.launcher] if settings.launcher != "local" else []
    command += ["--adapt"] if settings.adapts else []
    command += ["--verify"] if settings.verifies else []
    if (hang_timeouts := settings.hang_timeouts) != HangTimeouts():
        command += ["--hang-after-s", f"{hang_timeouts.after_s:g}", "--hang-factor", f"{hang_timeouts.factor:g}"]
    step = next(iter(folder.checkpoints.finished()), None)
    start = (
        f"The last checkpoint is of step {step}. To resume" if step else "There is no checkpoint yet. To start again"
    )
    return f"{start}: {command_line(command)}"
