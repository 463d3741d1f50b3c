"""Kills or upsets runs at random moments, resumes each under another plan, and compares it with the uninterrupted run.

python -m benchmarks.kills [--first 0] [--trials 46]

A trial's seed is its number. The first 30 kill the controller or a worker, at any moment, or while the run is held
inside a reallocation or a checkpoint. They fail if a finished checkpoint is lost. Later ones close the run's pipes or
make its reward fail, in a job that asks for no checkpoints, and fail if a step is lost. No process may survive.
"""

import argparse
import logging
import os
import random
import signal
import subprocess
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

STEPS, KILLS = 5, 30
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
# For each accident, what the reward does in a random step, and the run's exit status.
ACCIDENTS = {
    "the pipes close": ("wait()", 0),
    "Ctrl-C closes the pipes": ("wait()", 128 + signal.SIGINT),
    "the reward raises": ("1 / 0", 1),
    "the reward times out": ("time.sleep(600)", 1),
}
UNLUCKY = """
import pathlib, time

def wait():
    (pathlib.Path(__file__).parent / "held").touch()
    while not (pathlib.Path(__file__).parent / "go").exists():
        time.sleep(0.01)

def unlucky(completions, trainer_state):
    if trainer_state.global_step == {done}:
        {accident}
    return [even_share(None, text, None) for text in completions]
"""


def job_of(inputs: Path, rewards: Path) -> dict:
    job = tiny.job(inputs, models={"actor": str(inputs / "actor"), "reward": f"{rewards}:even_share"})
    return job | {"training": job["training"] | {"steps": STEPS, "checkpoint_every": 1}}


def finish(workers: LocalWorkers, job: dict, calls: dict, out: Path) -> Path:
    plan, folder = realplan.load_plan({"job": job, "calls": calls}), RunFolder(out, resumes=True)
    folder.claim()
    train_on(workers, plan, prepare(plan, folder.actor_draft), folder, settings=RunSettings(resumes=True))
    folder.release()
    return out


def kill(number: int, inputs: Path, folder: Path) -> tuple[str, float | None]:
    """Return who was killed when, and how long a worker's death took to end the run."""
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
            return f"controller killed {moment}", None
        device = generator.randrange(2)
        worker, killed_s = worker_of(out, device), time.monotonic()
        os.kill(worker.pid, signal.SIGKILL)
        (folder / "held").unlink(missing_ok=True)
        errors = run.communicate(timeout=60)[1]
        assert f"error: device {device} " in errors, errors
        return f"worker killed {moment}", time.monotonic() - killed_s


def upset(number: int, inputs: Path, folder: Path) -> str:
    """Let an accident happen, check that the run has saved every step that it could, and return which it was."""
    generator, out, accident = random.Random(number), folder / "run", [*ACCIDENTS][number % len(ACCIDENTS)]
    (code, status), done = ACCIDENTS[accident], generator.randint(1, STEPS - 2)
    (folder / "rewards.py").write_text(tiny.REWARD_SOURCE + UNLUCKY.format(done=done, accident=code))
    job, waits = job_of(inputs, folder / "rewards.py"), code == "wait()"
    job["models"]["reward"] = {"function": f"{folder}/rewards.py:unlucky", "timeout_s": None if waits else 3}
    del job["training"]["checkpoint_every"]
    (folder / "plan.yaml").write_text(yaml.safe_dump({"job": job, "calls": generator.choice(KILLED_PLANS)}))
    sign = folder / "held" if waits else out / "plan.yaml"
    with running(["run", folder / "plan.yaml", "--out", out], sign.exists, stdout=subprocess.PIPE) as (run, _):
        if waits:
            run.stdout.close()
            run.stderr.close()
            if status:
                run.send_signal(signal.SIGINT)
            (folder / "go").touch()
        assert run.wait(120) == status
    saved = max(RunFolder(out, True).checkpoints.finished())
    assert saved == STEPS if status == 0 else saved >= done + waits, "a step is lost"
    return accident


class Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--trials", type=int, default=KILLS + 4 * len(ACCIDENTS))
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
            fault, time_s = kill(number, inputs, folder) if number < KILLS else (upset(number, inputs, folder), None)
            newest, notices.lines = next(iter(RunFolder(folder / "run", True).checkpoints.finished()), 0), []
            # A step is recorded only after the checkpoint before it has finished.
            metrics = folder / "run/metrics.jsonl"
            recorded = metrics.read_text().count("\n") if metrics.exists() else 0
            assert newest >= recorded - 1, "a finished checkpoint is gone"
            assert_same_run(finish(workers, job, random.Random(-number).choice(RESUMING_PLANS), folder / "run"), whole)
            assert not newest or any(line.startswith(f"Resuming after step {newest},") for line in notices.lines)
            naming_s.append(time_s or 0)
            print(f"trial {number}: {fault}; resumed after step {newest}; matches", flush=True)
    print(f"{len(naming_s)} of {options.trials} match. A killed worker ended its run within {max(naming_s):.1f} s.")


if __name__ == "__main__":
    main()
