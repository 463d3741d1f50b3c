"""Runs a plan: it checks the input, starts the workers, and trains on them."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError, RunError
from realplan.planner.io.streams import outlasting_both
from realplan.planner.plan import Plan
from realplan.planner.report.headline import memory_warnings
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.terminal import gibibytes
from realplan.planner.spec.job import Job
from realplan.planner.units import GIB
from realplan.runtime.checkpoints.chunks import BYTES_PER_PARAMETER
from realplan.runtime.checkpoints.folder import state_bytes
from realplan.runtime.control.ending import explained_error, resume_advice, summarise
from realplan.runtime.control.loop import OnStep, OnStepError, RunSettings, TrainingLoop
from realplan.runtime.control.resuming import check_resumable, newest_whole
from realplan.runtime.control.signals import StopRequest
from realplan.runtime.control.timeouts import TimeLimits
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers, Workers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.output.wandb import check_installed, wandb_logger
from realplan.runtime.preflight import check_gpu_memory, devices_to_start, prepare
from realplan.runtime.prepared import Prepared
from realplan.runtime.worker_api import WorkerApi

__all__ = ["RunSettings", "train", "train_on"]

logger = logging.getLogger("realplan")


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
            logger.warning("on_step has stopped the run. %s", resume_advice(folder, stop_after, settings))
            raise stopped.args[0] from None
        except KeyboardInterrupt:
            if stop.number:
                logger.warning("Stopped at once. %s", resume_advice(folder, stop_after, settings))
            raise
        except (OSError, RunError) as error:
            raise explained_error(error, folder.plan or plan, folder, stop_after, settings) from error
        finally:
            folder.release()
        if stop.number:
            logger.warning("Stopped. %s", resume_advice(folder, stop_after, settings))
        else:
            summarise(plan, folder, history)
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
    steps = min(prepared.setup.steps, stop_after or prepared.setup.steps)
    limits = TimeLimits(plan, settings.hang_timeouts)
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
