"""The commands that search."""

import json
import signal
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import DEFAULT_JOB, AsJson, JobPath, Overrides, ProfilePath, progress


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
    with progress() as status:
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
    with progress() as status:
        result = sweep(job, axes, overrides or (), profile, minutes, seed, status)
    result.save_figure(out)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        Console().print(result)
        print(f"\nWrote {out}.")
