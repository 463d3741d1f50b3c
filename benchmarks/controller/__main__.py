"""Runs the real controller on 128 stub workers at 8,192 samples a step, and then `show --run` on its folder.

python -m benchmarks.controller [--steps 1000] [--plan FILE] [--chars-per-token 1] [--partial N] [--out DIR]

The calls are those of the plan. Its models are replaced by narrow ones with as many layers, so that a run's input can
be checked and saved. The stubs have a process of their own, behind the launcher's pipes and threads. So this process's
CPU time and memory are the controller's, and the bytes are those that are written to each device's pipe.
"""

import argparse
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import psutil
import transformers
import yaml

import realplan
from benchmarks.controller import stubs
from realplan.planner.units import GIB, MIB
from realplan.runtime.control.loop import RunSettings
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import train_on
from tests import tiny

PLAN = Path(__file__).parents[2] / "plans" / "searched" / "ppo-70b-128.yaml"
SAMPLES, ROWS = 8192, 20_000
LENGTHS = {"prompt": {"mean": 200, "max": 1024}, "response": {"mean": 400, "max": 1024}}
# Memory counts as flat below this factor.
MOST_GROWTH = 1.03


class Reading(NamedTuple):
    cpu_s: float
    sent_bytes: int
    resident_bytes: int


class StubWorkers(LocalWorkers):
    sent_bytes = 0

    def __enter__(self):
        start = subprocess.Popen
        with mock.patch("subprocess.Popen", lambda words, **options: start([*words[:-1], stubs.__name__], **options)):
            return super().__enter__()

    def _post(self, devices, content):
        self.sent_bytes += len(devices) * len(content)
        super()._post(devices, content)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plan", type=Path, default=PLAN, help="of dense models, and without a tail")
    parser.add_argument("--chars-per-token", type=int, default=1, help="of the stubs' text; English has about 4")
    parser.add_argument("--partial", type=int, metavar="N", help="the job's training.partial_rollout_tokens")
    parser.add_argument("--out", type=Path, help="keep the run's folder here")
    arguments = parser.parse_args()
    if arguments.steps < 10:
        parser.error("--steps must be at least 10")
    transformers.logging.disable_progress_bar()
    os.environ[stubs.CHARS_PER_TOKEN] = str(arguments.chars_per_token)
    logging.getLogger("realplan").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch) / "run"
        plan = narrowed(arguments.plan, Path(scratch), arguments.steps, arguments.partial)
        needed_bytes = arguments.steps * SAMPLES * (plan.job.lengths.mean * arguments.chars_per_token + 300)
        if needed_bytes > shutil.disk_usage(out.parent).free:
            raise SystemExit(f"the run's folder needs about {needed_bytes / GIB:.0f} GiB of free disk")
        if misses := report(plan, readings_of(plan, out), out):
            raise SystemExit(f"above the limit: {'; '.join(misses)}")


def narrowed(path, folder, steps, partial_tokens):
    """Return a plan's calls on a job that can run, with its files in this folder."""
    job, document, generator = realplan.load_plan(path).job, yaml.safe_load(path.read_text()), random.Random(0)
    models = {"reward": f"{folder / 'rewards.py'}:even_share"}
    (folder / "rewards.py").write_text(tiny.REWARD_SOURCE)
    for model, shape in job.shapes.items():
        sizes = {"num_hidden_layers": shape.layers, "num_attention_heads": 8, "num_key_value_heads": 8}
        models[model] = str(tiny.save_model(folder / model, scores=shape.scalar_head, **sizes))
    group = job.batch.samples_per_prompt
    document["job"] |= {
        "models": models,
        "batch": {"prompts": SAMPLES // group, "samples_per_prompt": group, "minibatches": job.batch.minibatches},
        "lengths": LENGTHS,
        "data": str(folder / "prompts.jsonl"),
        "training": {"steps": steps, "staleness": job.training.staleness, "partial_rollout_tokens": partial_tokens},
    }
    if partial_tokens and "actor_infer" not in document["calls"]:
        document["calls"]["actor_infer"] = document["calls"]["reference_infer"]
        document["order"].insert(document["order"].index("reference_infer"), "actor_infer")
    plan = realplan.load_plan({key: document[key] for key in ("job", "calls", "order")})
    lengths = (round(plan.job.lengths.prompt.quantile((row + 0.5) / ROWS)) for row in range(ROWS))
    rows = [{"prompt": " ".join(generator.choices(tiny.WORDS[1:], k=length))} for length in lengths]
    tiny.write_lines(folder / "prompts.jsonl", rows)
    return plan


def readings_of(plan, out):
    """Train, and return a reading from the end of each step."""
    folder, process, readings = RunFolder(out), psutil.Process(), []
    prepared = prepare(plan, folder.actor_draft, is_local=False)

    def read(metrics):
        # Without the pages of libraries, which the kernel drops as it likes, and which could so hide growth.
        memory = process.memory_info()
        readings.append(Reading(time.process_time(), workers.sent_bytes, memory.rss - getattr(memory, "shared", 0)))
        print(f"step {metrics['step']}", f"{readings[-1].resident_bytes / MIB:.0f} MiB", end="\r", file=sys.stderr)

    with StubWorkers(plan.program.device_count, is_cpu=True, logs=None, modules=()) as workers:
        train_on(workers, plan, prepared, folder, settings=RunSettings(on_step=read))
    folder.release()
    return readings


def cost_of(*words):
    """Return a command's time and peak of memory."""
    start_s, peak_bytes = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "realplan", *map(str, words)], stdout=subprocess.DEVNULL) as process:
        # The kernel's own count of a child's peak would begin at this process's size.
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"realplan {words[0]} failed")
    return time.perf_counter() - start_s, peak_bytes


def report(plan, readings, out):
    """Print the figures, and return the names of those above their limits."""
    steps, tenth = len(readings), len(readings) // 10
    # The last steps have less to send, since the controller runs ahead. The first ones fill its caches.
    first, last = readings[tenth], readings[-4]
    between = steps - 4 - tenth
    early, late = (
        median(r.resident_bytes for r in part) / MIB for part in (readings[tenth : 2 * tenth], readings[-tenth:])
    )
    show_s, show_bytes = cost_of("show", "--run", out)
    rows = [
        ("controller's CPU time a step, s", (last.cpu_s - first.cpu_s) / between, 1),
        ("sent to all devices a step, MiB", (last.sent_bytes - first.sent_bytes) / between / MIB, 50),
        (f"controller's memory in steps {tenth + 1} to {2 * tenth}, MiB", early, None),
        (f"in steps {steps - tenth + 1} to {steps}, MiB", late, early * MOST_GROWTH),
        ("`show --run`, s", show_s, 10),
        ("its peak of memory, MiB", show_bytes / MIB, 500),
        *((f"`{name}`, MiB", (out / name).stat().st_size / MIB, None) for name in ("trace.json", "rollouts.jsonl")),
    ]
    print(f"{plan.program.device_count} devices, {SAMPLES:,} samples a step, {steps:,} steps\n")
    print("| | Measured | Limit |\n|---|---|---|")
    for name, value, limit in rows:
        print(f"| {name} | {value:,.2f} | {f'{limit:,.0f}' if limit else ''} |")
    return [name for name, value, limit in rows if limit and value >= limit]


if __name__ == "__main__":
    main()
