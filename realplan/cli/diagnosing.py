"""Defines the command that explains a run's step from its log."""

import json
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import Arguments, AsJson, Overrides, Variables, progress, refuse_own_options, say, variables_of


def diagnose(
    log: Annotated[
        Path, typer.Argument(metavar="LOG", help="A console log of verl, slime or AReaL, or the folder of a run.")
    ],
    settings: Annotated[
        list[str] | None, typer.Argument(metavar="[-- SETTINGS...]", help="Settings to add to the framework's config.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="The GPU that a log ran on, as in h100.")] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="SCRIPT", help="A launch script, YAML or .log file with the config.")
    ] = None,
    env: Variables = None,
    arguments: Arguments = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the correction, as a profile for check and search.")
    ] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Tell from a run's log where its step's time goes, what is abnormal, and what to change."""
    from rich.console import Console

    from realplan import api
    from realplan.planner.diagnosis.report import next_step

    # A whole launch opens with its program, and a setting with a key or a flag.
    is_launch = bool(settings and "=" not in settings[0] and not settings[0].startswith("-"))
    refuse_own_options(settings or [], is_launch)
    with progress() as status:
        diagnosis = api.diagnose(
            log,
            device=device,
            config=config,
            settings=settings or (),
            env=variables_of(env),
            args=arguments or (),
            overrides=overrides or (),
            out=out,
            status=status,
        )
    if as_json:
        print(json.dumps(diagnosis.to_dict()))
        return
    Console().print(diagnosis, soft_wrap=True)
    for line in next_step(diagnosis, out):
        say(line)
