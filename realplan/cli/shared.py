"""Defines the options and the progress line that several commands have."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Launcher = Annotated[str, typer.Option(help="What starts the workers: local, or ray for several nodes.")]


def variables_of(pairs: list[str] | None) -> dict[str, str]:
    if malformed := [pair for pair in pairs or () if "=" not in pair]:
        raise InputError(f"--env {malformed[0]}: write NAME=VALUE, as in --env NNODES=2")
    return dict(pair.split("=", 1) for pair in pairs or ())


@contextmanager
def progress() -> "Iterator[Status]":
    from rich.console import Console

    from realplan.planner.report.progress import status_line

    with status_line(Console(stderr=True)) as status:
        yield status
