"""Defines the commands that read and write other frameworks' configs."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import Arguments, AsJson, Overrides, Variables, progress, refuse_own_options, say, variables_of

_FRAMEWORKS = "verl, openrlhf, areal or slime"


def check(
    source: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT | CONFIG | LOG | -- LAUNCH COMMAND...",
            help="A launch script (never run), a YAML config, or a log that prints one; settings after -- are added.",
        ),
    ],
    device: Annotated[str | None, typer.Option(metavar="NAME", help="The GPU, as in h100.")] = None,
    framework: Annotated[str | None, typer.Option(metavar="NAME", help=f"{_FRAMEWORKS}.  [default: detected]")] = None,
    framework_version: Annotated[
        str | None, typer.Option(metavar="V", help="As in 0.6, or 0.6+fork.  [default: inferred from the keys]")
    ] = None,
    env: Variables = None,
    arguments: Arguments = None,
    out: Annotated[Path | None, typer.Option(metavar="PLAN", help="Write the config as a plan.")] = None,
    profile: Annotated[Path | None, typer.Option(metavar="FILE", help="A correction that diagnose saved.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Tell whether another framework's config is valid, fits, and could be faster."""
    from rich.console import Console

    from realplan.planner.diagnosis.logs.configs import load_script_or_log
    from realplan.planner.frameworks.check import check
    from realplan.planner.frameworks.verdict import check_destination
    from realplan.planner.report.source import Saved

    variables = variables_of(env)
    if out:
        check_destination(out)
    path, words = _file_and_words(source)
    refuse_own_options(words, is_launch=path is None)
    with progress() as status:
        status("Checking the config, and the changes near it")
        verdict = check(
            path,
            words,
            device=device,
            framework=framework,
            framework_version=framework_version,
            variables=variables,
            arguments=arguments or (),
            overrides=overrides or (),
            profile=profile,
            load=load_script_or_log,
        )
    if as_json:
        print(json.dumps(verdict.to_dict()))
    else:
        Console().print(verdict, soft_wrap=True)
    if out and verdict.plan:
        verdict.save(out)
        Console(stderr=as_json).print(Saved(verdict.plan.job, out), soft_wrap=True)
    elif out:
        say(f"{out} is not written, because the config has no valid layout.", sys.stderr)
    raise typer.Exit(verdict.exit_status)


def _file_and_words(source: list[str]) -> tuple[Path | None, list[str]]:
    first, *rest = source[1:] if source[0] in ("bash", "sh", "sbatch") and len(source) > 1 else source
    is_program = first.endswith(".py") or Path(first).name.startswith(("python", "ray", "uv", "srun", "torchrun"))
    is_named_file = first.lower().endswith((".sh", ".yaml", ".yml", ".json", ".log")) and not {"=", " "} & set(first)
    is_lone_word = not rest and not {"=", " "} & set(first)
    if is_named_file or is_lone_word or (not is_program and os.path.isfile(first)):  # noqa: PTH113 (Path's raises)
        return Path(first), rest
    return None, source


def export(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan to export.")],
    to: Annotated[str, typer.Option(metavar="FRAMEWORK", help=f"{_FRAMEWORKS}.")],
    against: Annotated[
        Path | None, typer.Option(metavar="SCRIPT", help="Print only what to add, change and remove in this script.")
    ] = None,
    framework_version: Annotated[
        str | None, typer.Option(metavar="V", help="As in 0.6.  [default: the script's, or else the plan's]")
    ] = None,
    env: Variables = None,
    arguments: Arguments = None,
    overrides: Overrides = None,
) -> None:
    """Print a plan as another framework's overrides or flags."""
    from rich.console import Console

    from realplan import api
    from realplan.planner.io.quoting import command_line

    exported = api.export(
        api.load_plan(plan, overrides or ()),
        to,
        against=against,
        framework_version=framework_version,
        env=variables_of(env),
        args=arguments or (),
    )
    if against:
        Console().print(exported, soft_wrap=True)
        return
    print(command_line(exported.words))
    for remark in exported.remarks:
        say(remark, sys.stderr)
