"""Tells the user how a run has ended, and how to go on."""

import logging
import os
from statistics import median
from typing import Any

from realplan.planner.cost.step.rounding import rough_gib
from realplan.planner.errors import RunError
from realplan.planner.io.quoting import command_line
from realplan.planner.plan import Plan
from realplan.planner.report.headline import with_range
from realplan.planner.report.terminal import seconds
from realplan.planner.units import GIB
from realplan.runtime.control.group_queue import OutOfRoundsError
from realplan.runtime.control.loop import RunSettings
from realplan.runtime.control.timeouts import HangTimeouts
from realplan.runtime.launch.diagnosis import WorkerError
from realplan.runtime.output.actors import step_of
from realplan.runtime.output.run_folder import RunFolder

logger = logging.getLogger("realplan")

# A median step that misses its prediction by this factor gets advice on profiling.
_FAR_OFF = 1.5


def summarise(plan: Plan, folder: RunFolder, history: list[dict[str, Any]]) -> None:
    """Log a finished run's median step beside its prediction, and where its result is."""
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
        if plan.job.training.lora:
            logger.info("It holds only the adapters. 'realplan save-actor --merge' writes a whole model.")
    else:
        command = command_line(["realplan", "save-actor", os.fspath(folder.path), "--out", "DIR"])
        logger.warning("%s does not hold the last step's weights. To write them: %s", actors.newest, command)


def explained_error(
    error: Exception, plan: Plan, folder: RunFolder, stop_after: int | None, settings: RunSettings
) -> RunError:
    """Return the error of a failed run, with its predicted memory if that may be the cause, and how to resume."""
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
        advice = resume_advice(folder, stop_after, settings)
        if isinstance(error, OutOfRoundsError) and (sampling := plan.job.algorithm.dynamic_sampling):
            # The rounds so far still count, so with no more of them the run would stop again at once.
            advice += f" --set algorithm.dynamic_sampling.max_rounds={2 * sampling.max_rounds}"
        details.append(advice)
    return WorkerError(explained.args[0], details)


def resume_advice(folder: RunFolder, stop_after: int | None, settings: RunSettings) -> str:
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
