"""The command that shows a plan."""

import json
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import AsJson, Overrides, ProfilePath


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
