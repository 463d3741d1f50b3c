"""Defines the command that writes a first job."""

import os
from pathlib import Path
from typing import Annotated

import typer

from realplan.cli.shared import DEFAULT_JOB, say
from realplan.planner.errors import InputError
from realplan.planner.io.quoting import as_argument, command_line


def init(
    algorithm: Annotated[
        str, typer.Option(help="ppo, grpo, dapo, gspo, dr_grpo, cispo, rloo, remax, dpo, sft or generate.")
    ] = "grpo",
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A hub id, folder or built-in shape.  [default: a Qwen2.5]")
    ] = None,
    device: Annotated[str, typer.Option(help="A preset, or cpu.")] = "h100",
    nodes: Annotated[int, typer.Option(help="Of 8 GPUs each, or 4 of a GB200 or GB300.")] = 1,
    out: Annotated[Path, typer.Option(help="Where to write the job.")] = DEFAULT_JOB,
) -> None:
    """Write a short job to start from."""
    from realplan.planner.io.files import write_text
    from realplan.planner.spec.template import starter_job

    if os.path.lexists(out):
        raise InputError(f"{out}: exists already, and is never overwritten; choose another --out")
    write_text(out, starter_job(algorithm, model, device, nodes, out.parent))
    search = ["realplan", "search"] if out == DEFAULT_JOB else ["realplan", "search", as_argument(out)]
    say(f"Wrote {out}. Next: {command_line(search)}")
