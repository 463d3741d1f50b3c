"""Kills runs at random moments, resumes each under another plan, and compares it with the uninterrupted run.

python -m benchmarks.kills [--first 0] [--trials 30]

A trial's seed is its number. Its victim is the controller or a worker, and its moment is any, or one at which the run
is held inside a reallocation or a checkpoint. It fails if a finished checkpoint is lost or a process survives.
"""

import argparse
import logging
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import yaml

import realplan
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import RunSettings, train_on
from realplan.runtime.worker_api import WorkerApi
from tests import tiny
from tests.processes import running, worker_of
from tests.runtime.test_invariance import assert_same_run

STEPS = 5
KILLED_PLANS = [
    {"default": {"devices": "0-1"}, "actor_train": {"devices": "0-1", "tp": 2, "offload": True}},
    {"default": {"devices": "0-1", "pp": 2}, "actor_generate": {"devices": "0-1"}},
]
RESUMING_PLANS = [
    {"default": {"devices": 0}},
    {"default": {"devices": "0-2"}, "actor_train": {"devices": "0-2", "pp": 3}},
]
MOMENTS = ("any moment", "mid-reallocation", "mid-checkpoint", "mid-commit")
# A reward's file is imported by the controller and by each worker. This one also makes a process wait, and say so, at
# one call of a function, because a tiny model's reallocations and checkpoints last only milliseconds.
HOLDING = """
import itertools, pathlib, sys, time

def hold(module, owner, name, call):
    owner = getattr(sys.modules[module], owner) if owner else sys.modules[module]
    real, calls = getattr(owner, name), itertools.count(1)

    def held(*arguments, **keywords):
        result = real(*arguments, **keywords)
        is_due = name != "_round" or sys._getframe(2).f_code.co_name == "run"
        if is_due and next(calls) == call:
            (pathlib.Path(__file__).parent / "held").touch()
            while (pathlib.Path(__file__).parent / "held").exists():
                time.sleep(0.01)
        return result

    setattr(owner, name, held)
"""
HOLDS = {
    "mid-reallocation": ("realplan.runtime.device.exchange", "Exchange", "_round"),
    "mid-checkpoint": ("realplan.runtime.checkpoints.storage", "", "write_files"),
    "mid-commit": ("realplan.runtime.checkpoints.manifest", "Manifest", "write"),
}


def job_of(inputs: Path, rewards: Path) -> dict:
    job = tiny.job(inputs, models={"actor": str(inputs / "actor"), "reward": f"{rewards}:even_share"})
    return job | {"training": job["training"] | {"steps": STEPS, "checkpoint_every": 1}}


def finish(workers: LocalWorkers, job: dict, calls: dict, out: Path) -> Path:
    plan, folder = realplan.load_plan({"job": job, "calls": calls}), RunFolder(out, resumes=True)
    folder.claim()
    train_on(workers, plan, prepare(plan, folder.actor_draft), folder, settings=RunSettings(resumes=True))
    folder.release()
    return out


def kill(number: int, inputs: Path, folder: Path) -> tuple[str, str, float | None]:
    """Return the victim, the moment, and how long a worker's death took to end the run."""
    generator, out = random.Random(number), folder / "run"
    moment, kills_a_worker = MOMENTS[number // 2 % len(MOMENTS)], number % 2 == 1
    source = tiny.REWARD_SOURCE
    if hold := HOLDS.get(moment):
        source += f"{HOLDING}\nif {hold[0]!r} in sys.modules: hold(*{hold}, {generator.randint(1, STEPS - 1)})\n"
    (folder / "rewards.py").write_text(source)
    plan = {"job": job_of(inputs, folder / "rewards.py"), "calls": generator.choice(KILLED_PLANS)}
    (folder / "plan.yaml").write_text(yaml.safe_dump(plan))
    sign = folder / "held" if hold else out / f"checkpoints/step-{generator.randint(1, STEPS - 3):06}"
    with running(["run", folder / "plan.yaml", "--out", out], sign.exists) as (run, _):
        time.sleep(0 if hold else generator.uniform(0, 0.3))
        if not kills_a_worker:
            run.kill()
            return "controller", moment, None
        device = generator.randrange(2)
        worker, killed_s = worker_of(out, device), time.monotonic()
        os.kill(worker.pid, signal.SIGKILL)
        (folder / "held").unlink(missing_ok=True)
        errors = run.communicate(timeout=60)[1]
        assert f"error: device {device} " in errors, errors
        return "worker", moment, time.monotonic() - killed_s


class Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--trials", type=int, default=30)
    options, notices = parser.parse_args(), Notices()
    logging.getLogger("realplan").addHandler(notices)
    logging.getLogger("realplan").setLevel(logging.INFO)
    naming_s = []
    with tempfile.TemporaryDirectory() as scratch, LocalWorkers(3, True, None, [WorkerApi.module()]) as workers:
        inputs = tiny.save_inputs(Path(scratch))
        job = job_of(inputs, inputs / "rewards.py")
        whole = finish(workers, job, RESUMING_PLANS[0], inputs / "whole")
        for number in range(options.first, options.first + options.trials):
            (folder := inputs / str(number)).mkdir()
            victim, moment, time_s = kill(number, inputs, folder)
            newest, notices.lines = next(iter(RunFolder(folder / "run", True).checkpoints.finished()), 0), []
            # A step is recorded only after the checkpoint before it has finished.
            metrics = folder / "run/metrics.jsonl"
            recorded = metrics.read_text().count("\n") if metrics.exists() else 0
            assert newest >= recorded - 1, "a finished checkpoint is gone"
            assert_same_run(finish(workers, job, random.Random(-number).choice(RESUMING_PLANS), folder / "run"), whole)
            assert not newest or any(line.startswith(f"Resuming after step {newest},") for line in notices.lines)
            naming_s.append(time_s or 0)
            print(f"trial {number}: {victim} killed {moment}; resumed after step {newest}; matches", flush=True)
    print(f"{len(naming_s)} of {options.trials} match. A killed worker ended its run within {max(naming_s):.1f} s.")


if __name__ == "__main__":
    main()
