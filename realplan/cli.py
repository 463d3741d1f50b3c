"""The command line. Each command imports what it needs itself, which keeps `--help` quick."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from realplan.planner import __version__
from realplan.planner.spec.errors import RealplanError

if TYPE_CHECKING:
    from realplan.planner.report.progress import Status

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

DEFAULT_JOB = Path("job.yaml")

JobPath = Annotated[Path, typer.Argument(metavar="[JOB]", help="A job, or a plan whose job is taken.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, as in cluster.nodes=4.")
]
ProfilePath = Annotated[Path | None, typer.Option("--profile", help="A profile to use in place of the usual one.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Launcher = Annotated[str, typer.Option(help="What starts the workers: local.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"realplan {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A plan compiler for RLHF: profile layers, search for the fastest plan that fits, and run it on Megatron Core."""


@app.command()
def profile(
    job: JobPath = DEFAULT_JOB,
    out: Annotated[Path | None, typer.Option(help="Where to write it.  [default: profile.json beside the job]")] = None,
    launcher: Launcher = "local",
    from_run: Annotated[Path | None, typer.Option(metavar="DIR", help="Time nothing, and learn from this run.")] = None,
    overrides: Overrides = None,
) -> None:
    """Time single layers and links on this machine's devices."""
    from realplan import api
    from realplan.planner.report.profiles import profile_summary

    needs_no_job = from_run and job == DEFAULT_JOB and not job.exists() and not overrides
    loaded = None if needs_no_job else api.load_job(job, overrides or ())
    with _progress() as status:
        measured = api.profile(loaded, out=out, launcher=launcher, from_run=from_run, status=status)
    print(profile_summary(measured))


@app.command()
def search(
    job: JobPath = DEFAULT_JOB,
    minutes: Annotated[
        float, typer.Option(help="A ceiling; the search ends sooner on a proof, or without gains.")
    ] = 10,
    proposals: Annotated[int | None, typer.Option(help="Try exactly this many plans, whatever the clock says.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the chains.")] = 0,
    profile: ProfilePath = None,
    out: Annotated[Path, typer.Option(help="Where to write the plan.")] = Path("plan.yaml"),
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Find the fastest plan that fits in memory."""
    from rich.console import Console

    from realplan.planner.cost.discovery import profile_for
    from realplan.planner.search import planning
    from realplan.planner.spec.plan_file import check_plan_destination, load_job

    loaded = load_job(job, overrides or ())
    check_plan_destination(out)
    with _progress() as status:
        plan = planning.search(loaded, profile_for(loaded, profile), minutes, proposals, seed, status)
    plan.save(out)
    summary = plan.search
    assert summary, "a searched plan has one"
    if as_json:
        print(json.dumps(plan.predict().to_dict() | summary.to_dict()))
    else:
        Console().print(plan)
        print(f"\nWrote {out}: the best of {summary.plans_evaluated:,} plans tried in {summary.search_s:.1f} s.")
    if summary.interrupted:
        raise typer.Exit(128 + signal.SIGINT)


@app.command()
def sweep(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job, or a plan whose job is taken.")],
    axes: Annotated[list[str], typer.Argument(metavar="KEY=V1,V2,...", help="A job key and its values.")],
    minutes: Annotated[float, typer.Option(help="A ceiling for each search.")] = 1,
    seed: Annotated[int, typer.Option(help="Seeds the chains.")] = 0,
    profile: ProfilePath = None,
    out: Annotated[Path, typer.Option(help="Where to write the figure: .png, .svg or .pdf.")] = Path("sweep.png"),
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Search at each value of a job key, to see what more devices or more bandwidth buy."""
    from rich.console import Console

    from realplan.planner.report.sweep import check_figure_destination
    from realplan.planner.search.sweep import sweep

    check_figure_destination(out)
    with _progress() as status:
        result = sweep(job, axes, overrides or (), profile, minutes, seed, status)
    result.save_figure(out)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        Console().print(result)
        print(f"\nWrote {out}.")


@app.command()
def show(
    plan: Annotated[Path, typer.Argument(metavar="[PLAN]", help="The plan to show.")] = Path("plan.yaml"),
    profile: ProfilePath = None,
    program: Annotated[bool, typer.Option("--program", help="Print the instructions that it compiles to.")] = False,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Predict a plan's time and memory, and draw its timeline."""
    from rich.console import Console

    from realplan.planner.plan import load_plan

    loaded = load_plan(plan, overrides or (), profile)
    if as_json:
        listing = {"program": str(loaded.program).splitlines()} if program else {}
        print(json.dumps(loaded.predict().to_dict() | listing))
    elif program:
        print(loaded.program)
    else:
        Console().print(loaded)


@app.command()
def run(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan to execute.")],
    out: Annotated[Path | None, typer.Option(help="The run's folder.  [default: runs/<plan's stem>]")] = None,
    steps: Annotated[int | None, typer.Option(help="Stop after this step, and leave the schedule alone.")] = None,
    launcher: Launcher = "local",
    overrides: Overrides = None,
) -> None:
    """Train with a plan."""
    from realplan import api

    with _progress() as status:
        api.run(api.load_plan(plan, overrides or ()), out=out, steps=steps, launcher=launcher, status=status)


@contextmanager
def _progress() -> "Iterator[Status]":
    from rich.console import Console

    from realplan.planner.report.progress import status_line

    with status_line(Console(stderr=True)) as status:
        yield status


class _Notices(logging.Handler):
    """Looks the stream up each time, because a spinner replaces it while it turns."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr if record.levelno >= logging.WARNING else sys.stdout, flush=True)


def main() -> None:
    logger = logging.getLogger("realplan")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO)
    # Leaving by an exception lets the launcher stop its workers.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="realplan")
    except RealplanError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
