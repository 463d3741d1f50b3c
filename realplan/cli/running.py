"""Defines the commands that need the runtime."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import DEFAULT_JOB, AsJson, JobPath, Launcher, Overrides, ProfilePath, progress
from realplan.planner.errors import DoesNotFitError
from realplan.planner.io.streams import outlast


def profile(
    job: JobPath = DEFAULT_JOB,
    out: Annotated[Path | None, typer.Option(help="Where to write it.  [default: profile.json beside the job]")] = None,
    launcher: Launcher = "local",
    from_run: Annotated[Path | None, typer.Option(metavar="DIR", help="Time nothing, and learn from this run.")] = None,
    overrides: Overrides = None,
) -> None:
    """Time single layers and links on this machine's devices, or on two nodes of a Ray cluster."""
    from realplan import api
    from realplan.planner.report.profiles import profile_summary

    needs_no_job = from_run and job == DEFAULT_JOB and not job.exists() and not overrides
    loaded = None if needs_no_job else api.load_job(job, overrides or ())
    with progress() as status:
        measured = api.profile(loaded, out=out, launcher=launcher, from_run=from_run, status=status)
    print(profile_summary(measured))


def rehearse(
    plan: Annotated[Path, typer.Argument(metavar="[PLAN]", help="The plan to rehearse.")] = Path("plan.yaml"),
    profile: ProfilePath = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Play a plan's workers without a GPU or weights, to check its memory and the order of its messages."""
    from rich.console import Console

    from realplan import api

    with progress() as status:
        rehearsal = api.rehearse(api.load_plan(plan, overrides or (), profile), status=status)
    if as_json:
        print(json.dumps(rehearsal.to_dict()))
    else:
        Console().print(rehearsal)
    if not rehearsal.fits:
        raise typer.Exit(DoesNotFitError.exit_status)


def run(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan to execute.")],
    out: Annotated[Path | None, typer.Option(help="The run's folder.  [default: runs/<plan's stem>]")] = None,
    steps: Annotated[int | None, typer.Option(help="Stop after this step, and leave the schedule alone.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the newest checkpoint, if any.")] = False,
    launcher: Launcher = "local",
    adapt: Annotated[bool, typer.Option("--adapt", help="Switch plans when lengths or times drift.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check every transfer by checksum.")] = False,
    hang_after_s: Annotated[float, typer.Option(help="An instruction hangs after this many seconds, plus...")] = 600,
    hang_factor: Annotated[float, typer.Option(help="...this many times its predicted time.")] = 20,
    overrides: Overrides = None,
) -> None:
    """Train with a plan."""
    from realplan import api

    outlast("stdout")
    with progress() as status:
        api.run(
            api.load_plan(plan, overrides or ()),
            out=out,
            steps=steps,
            resume=resume,
            launcher=launcher,
            adapt=adapt,
            verify=verify,
            hang_after_s=hang_after_s,
            hang_factor=hang_factor,
            status=status,
        )


def save_actor(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the model.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint's step.  [default: the newest]")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Add LoRA adapters to their base, for a whole model.")] = False,
) -> None:
    """Turn a checkpoint into a model for from_pretrained."""
    from realplan import api

    with progress() as status:
        step = api.save_actor(run, out=out, step=step, merge=merge, status=status)
    logging.getLogger("realplan").info("The actor of step %d is in %s.", step, out)
