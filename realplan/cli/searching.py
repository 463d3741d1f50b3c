"""Defines the commands that search, and the one that spares a search."""

import json
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from realplan.cli.shared import DEFAULT_JOB, AsJson, JobPath, Overrides, ProfilePath, progress, say
from realplan.planner.io.quoting import as_argument, command_line

if TYPE_CHECKING:
    from realplan.planner.frameworks.searching.start import Start
    from realplan.planner.search.mcmc.chains import SearchBudget
    from realplan.planner.spec.job import Job

ForFramework = Annotated[
    str | None,
    typer.Option("--for", metavar="FRAMEWORK", help="Search only what verl, openrlhf, areal or slime can express."),
]


def search(
    job: JobPath = DEFAULT_JOB,
    minutes: Annotated[
        float, typer.Option(help="A ceiling; the search ends sooner on a proof, or without gains.")
    ] = 10,
    proposals: Annotated[int | None, typer.Option(help="Try exactly this many plans, whatever the clock says.")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the chains.")] = 0,
    profile: ProfilePath = None,
    framework: ForFramework = None,
    engine: Annotated[str | None, typer.Option(metavar="NAME", help="Generate with this engine, such as vllm.")] = None,
    out: Annotated[Path, typer.Option(help="Where to write the plan.")] = Path("plan.yaml"),
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Find the fastest plan that fits in memory."""
    from rich.console import Console

    from realplan.planner.cost.profile.discovery import profile_for
    from realplan.planner.frameworks.searching.start import start_in
    from realplan.planner.frameworks.target import FrameworkTarget
    from realplan.planner.search.search import budget_of, search
    from realplan.planner.spec.generation_engine import with_engine
    from realplan.planner.spec.plan_file import check_plan_destination, load_job

    loaded = load_job(job, overrides or ())
    check_plan_destination(out)
    if engine is not None:
        loaded = with_engine(FrameworkTarget(framework).job_for(loaded), engine)
    if framework := framework or (loaded.framework.name if loaded.framework else None):
        start = start_in(job, framework, overrides or ())
        _search_for(framework, loaded, start, profile, budget_of(minutes, proposals, seed), out, as_json)
        return
    started_s = time.monotonic()
    with progress() as status, _without_notices([] if as_json else loaded.models.remarks_on_towers()):
        plan = search(loaded, profile_for(loaded, profile), minutes, proposals, seed, status)
    plan.save(out)
    summary = plan.search
    assert summary, "a searched plan has one"
    if as_json:
        print(json.dumps(plan.predict().to_dict() | summary.to_dict()))
    else:
        Console().print(plan)
        elapsed_s = time.monotonic() - started_s
        say(f"\nWrote {out}: the best of {summary.plans_evaluated:,} plans tried in {elapsed_s:.1f} s.")
    if summary.interrupted:
        raise typer.Exit(128 + signal.SIGINT)


@contextmanager
def _without_notices(remarks: list[str]) -> Iterator[None]:
    """Hold back the notices that the report is about to repeat."""

    def is_other(record: logging.LogRecord) -> bool:
        return record.getMessage() not in remarks

    logger = logging.getLogger("realplan")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _search_for(
    framework: str,
    job: "Job",
    start: "Start | None",
    profile: Path | None,
    budget: "SearchBudget",
    out: Path,
    as_json: bool,
) -> None:
    from rich.console import Console

    from realplan.planner.frameworks.correction import correction_for
    from realplan.planner.frameworks.dialects.registry import dialect_named
    from realplan.planner.frameworks.search import search_for
    from realplan.planner.frameworks.unrestricted import FrameworkGap, unrestricted_plan

    dialect = dialect_named(framework)
    correction = correction_for(dialect, job, profile)
    with progress() as status:
        plan, summary = search_for(dialect, job, budget, status, correction, start)
        plan.save(out)
        free = None if summary.interrupted else unrestricted_plan(job, budget, status, correction)
    comparison = FrameworkGap(dialect, plan, summary, free)
    if as_json:
        print(json.dumps(comparison.to_dict()))
    else:
        Console().print(comparison)
        export = command_line(["realplan", "export", as_argument(out), "--to", dialect.name])
        say(f"\nWrote {out}. For its settings: {export}")
    if summary.interrupted or (free and free.search and free.search.interrupted):
        raise typer.Exit(128 + signal.SIGINT)


def update(
    plan: Annotated[Path, typer.Argument(metavar="[PLAN]", help="The plan to update.")] = Path("plan.yaml"),
    job: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take this job whole.  [default: the edits to the plan's]")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where to write the plan.  [default: in place]")] = None,
) -> None:
    """Take over the edits to a plan's job file, and keep the placement."""
    from realplan.planner.search.updating import update

    update(plan, job, out or plan)


def sweep(
    job: Annotated[Path, typer.Argument(metavar="JOB", help="A job, or a plan whose job is taken.")],
    axes: Annotated[list[str], typer.Argument(metavar="KEY=V1,V2,...", help="A job key and its values.")],
    deadline_hours: Annotated[
        float | None, typer.Option(metavar="H", help="Name the cheapest point that runs training.steps in this time.")
    ] = None,
    framework: ForFramework = None,
    minutes: Annotated[float, typer.Option(help="A ceiling for each search.")] = 1,
    seed: Annotated[int, typer.Option(help="Seeds the chains.")] = 0,
    profile: ProfilePath = None,
    out: Annotated[Path, typer.Option(help="Where to write the figure: .png, .svg or .pdf.")] = Path("sweep.png"),
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Search at each value of a job key, to see what more devices buy, and which cluster is cheapest."""
    from rich.console import Console

    from realplan.planner.frameworks.searching.start import start_in
    from realplan.planner.frameworks.target import FrameworkTarget
    from realplan.planner.io.documents import to_one_line
    from realplan.planner.report.sweep import check_figure_destination
    from realplan.planner.search.sweep import sweep

    check_figure_destination(out)
    target = FrameworkTarget(framework, start_in(job, framework, [*axes, *(overrides or ())]))
    with progress() as status:
        result = sweep(job, axes, overrides or (), profile, minutes, seed, status, deadline_hours, target)
    result.save_figure(out)
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        Console().print(result)
        say(f"\nWrote {out}.")
        if cheapest := result.cheapest:
            swept = (f"{key}={to_one_line(value)}" for key, value in cheapest.setting.items())
            options = [*(("--set", each) for each in (*(overrides or ()), *swept)), ("--for", framework)]
            options += [("--profile", profile), ("--seed", seed), ("--out", "cheapest.yaml")]
            words = (word for name, value in options if value for word in (name, str(value)))
            say(f"For the cheapest point's plan: {command_line(['realplan', 'search', as_argument(job), *words])}")
