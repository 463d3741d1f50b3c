"""Sends each step's metrics to Weights & Biases."""

import importlib.util
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.spec.job import Job
from realplan.runtime.output.run_folder import RunFolder

logger = logging.getLogger("realplan")


def check_installed(job: Job) -> None:
    if job.logging and job.logging.wandb and importlib.util.find_spec("wandb") is None:
        raise InputError(
            f"{job.origin.label}: logging.wandb needs the 'wandb' extra; in a clone of realplan, run: "
            "pip install '.[run,wandb]'"
        )


@contextmanager
def wandb_logger(job: Job, folder: RunFolder) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that logs a step, if the job asks for it. Once W&B has started, no fault of it ends the run."""
    if not (job.logging and (options := job.logging.wandb)):
        yield lambda line: None
        return
    import wandb

    # A run that resumes goes on in the same one of W&B's.
    id_file = folder.path / ".wandb-id"
    try:
        run = wandb.init(
            **options.model_dump(exclude_none=True, exclude={"name"}),
            name=options.name or folder.path.resolve().name,
            id=id_file.read_text().strip() if id_file.exists() and folder.checkpoints.finished() else None,
            resume="allow",
            dir=folder.path,
            config=job.to_document(folder.path),
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
    except Exception as error:  # It raises its own errors, its validator's and its transport's.
        raise InputError(
            f"{job.origin.label}: logging.wandb: cannot start ({error}); run 'wandb login', or set its mode to offline"
        ) from None
    id_file.write_text(run.id)
    # W&B's own step only rises, and a resumed run repeats those since its checkpoint.
    run.define_metric("*", step_metric="step")
    has_failed = False

    def log(line: dict[str, Any]) -> None:
        nonlocal has_failed
        try:
            run.log(dict(line))
        except Exception as error:
            if not has_failed:
                logger.warning("Weights & Biases failed (%s). The run goes on, and metrics.jsonl has it all.", error)
            has_failed = True

    status = 1
    try:
        yield log
        status = 0
    finally:
        with suppress(Exception):
            run.finish(status)
