"""Defines the command that shows a plan."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import AsJson, Overrides, ProfilePath, say

logger = logging.getLogger("realplan")


def show(
    plan: Annotated[
        Path | None, typer.Argument(metavar="[PLAN]", help="The plan to show.  [default: plan.yaml, or the run's]")
    ] = None,
    profile: ProfilePath = None,
    program: Annotated[bool, typer.Option("--program", help="Print the instructions that it compiles to.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one page with all the figures.")] = None,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the timeline for Perfetto.")] = None,
    run: Annotated[Path | None, typer.Option(metavar="DIR", help="Set this run's times beside the prediction.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Predict a plan's time and memory, draw its timeline, and say why it takes that long."""
    from rich.console import Console

    from realplan.planner.io.files import write_text
    from realplan.planner.plan import load_plan, view_of
    from realplan.planner.report.headline import memory_warnings
    from realplan.planner.report.measured import plan_of_run, read_run
    from realplan.planner.report.measured_blocks import measured_blocks
    from realplan.planner.report.page import check_destinations, html_page, predicted_trace

    check_destinations(html, trace)
    as_run = plan_of_run(run) if run else None
    loaded = load_plan(plan or as_run or "plan.yaml", overrides or (), profile)
    measured = read_run(run) if run else None
    if plan and as_run and load_plan(as_run).calls != loaded.calls:
        logger.warning("%s ran with other calls than those of %s; its own plan is %s.", run, plan, as_run)
    view = view_of(loaded)
    beside = measured_blocks(view, measured) if measured else []
    if html:
        write_text(html, html_page(view, beside))
    if trace:
        write_text(trace, predicted_trace(view))

    if as_json:
        listing = {"program": str(loaded.program).splitlines()} if program else {}
        print(json.dumps(loaded.predict().to_dict() | listing | ({"measured": measured.to_dict()} if measured else {})))
        return
    console = Console()
    if program:
        print(loaded.program)
        for warning in memory_warnings(loaded.predict()):
            logger.warning("%s", warning)
    else:
        console.print(loaded)
    for block in beside:
        console.print(block.in_terminal())
    if written := [str(path) for path in (html, trace) if path]:
        say(f"\nWrote {' and '.join(written)}.")
