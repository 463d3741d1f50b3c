"""Scores three responses with functions that a test gives as source."""

import textwrap
from contextlib import closing, contextmanager
from pathlib import Path

import realplan
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.user.rewards import Response, Rewards
from tests import tiny

PLAIN = [{"question": f"q{index}", "Answer": str(index), "level": index + 1} for index in range(3)]


@contextmanager
def scoring(inputs, folder, source, rows=PLAIN, functions=None, **options):
    """Yields what scores the responses "0", "1" and "7" with `functions`, or else with `f` of the source.

    `rows` are the data, or its files.
    """
    (folder / "own.py").write_text("import asyncio, os, re, signal, time, numpy as np\n" + textwrap.dedent(source))
    models = {"actor": str(inputs / "actor"), "reward": functions or {"function": "own.py:f", **options}}
    files = rows if isinstance(rows[0], Path) else [tiny.write_lines(folder / "d.jsonl", rows)]
    job = realplan.Job.parse(tiny.job(inputs, models=models, data={"path": [*map(str, files)]}), "job", folder)
    dataset = Dataset(job.data, job, None)
    responses = [Response(f"sample {row}", row, text, [row]) for row, text in enumerate("017")]
    with closing(Rewards(job.reward_functions, steps=9)) as rewards:
        rewards.check(dataset)
        yield lambda: rewards(dataset, responses, step=4)
