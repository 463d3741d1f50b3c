"""Defines what several commands share: options, the progress line and printing."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from realplan.planner.errors import InputError

if TYPE_CHECKING:
    from realplan.planner.report.progress import Status

DEFAULT_JOB = Path("job.yaml")

JobPath = Annotated[Path, typer.Argument(metavar="[JOB]", help="A job, or a plan whose job is taken.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a job key, as in cluster.nodes=4.")
]
ProfilePath = Annotated[Path | None, typer.Option("--profile", help="A profile to use in place of the usual one.")]
Variables = Annotated[list[str] | None, typer.Option(metavar="K=V", help="A variable that the script reads.")]
Arguments = Annotated[
    list[str] | None, typer.Option("--arg", metavar="VALUE", help="An argument of the script: $1, and then $2.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Launcher = Annotated[str, typer.Option(help="What starts the workers: local, or ray for several nodes.")]


def variables_of(pairs: list[str] | None) -> dict[str, str]:
    if malformed := [pair for pair in pairs or () if "=" not in pair]:
        raise InputError(f"--env {malformed[0]}: write NAME=VALUE, as in --env NNODES=2")
    return dict(pair.split("=", 1) for pair in pairs or ())


def refuse_own_options(words: list[str], is_launch: bool) -> None:
    """Refuse realplan's options among a launch's words.

    A whole launch may begin with a program, such as docker or srun, that has some of the same options.
    """
    ours = (
        ("--set", "--json")
        if is_launch
        else ("--set", "--json", "--device", "--env", "--arg", "--framework", "--framework-version", "--out")
    )
    option = next((name for word in words if (name := word.partition("=")[0]) in ours), None)
    # Megatron, srun and docker have a --profile too, but none of theirs names a JSON file.
    pairs = (*words, *map("=".join, pairwise(words)))
    if any(pair.startswith("--profile=") and pair.lower().endswith(".json") for pair in pairs):
        option = "--profile"
    if option:
        raise InputError(f"{option} stands after --, among the framework's settings; move it before the --")


@contextmanager
def progress() -> "Iterator[Status]":
    from rich.console import Console

    from realplan.planner.report.progress import status_line

    with status_line(Console(stderr=True)) as status:
        yield status


def say(text: str, stream: TextIO | None = None) -> None:
    """Print text that may hold a user's names, with its control characters spelled out."""
    from realplan.planner.report.terminal import printable

    print(printable(text), file=stream, flush=True)
