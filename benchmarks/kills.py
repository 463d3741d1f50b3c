"""Kills or upsets runs at random moments, resumes each under another plan, and compares it with the uninterrupted run.

python -m benchmarks.kills [--first 0] [--trials 94]

A trial's seed is its number. The first 30 kill the controller or a worker, at any moment, or while the run is held
inside a reallocation or a checkpoint. They fail if a finished checkpoint is lost. Later ones close the run's pipes or
make its reward fail, in a job that asks for no checkpoints, and fail if a step is lost. No process may survive.

The first 46 run PPO. Then each of `POLICIES` gets 8 kills and 4 accidents, and its buffer has to match too.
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
from tests.runtime.test_queued_runs import assert_same_queued_run

STEPS, KILLS, PLAIN_TRIALS = 5, 30, 46
POLICIES = {
    "partial rollouts": {"partial_rollout_tokens": 3},
    "dynamic sampling": {},
    "partial rollouts and dynamic sampling": {"partial_rollout_tokens": 3},
    "partial rollouts and dynamic sampling, a step ahead": {"partial_rollout_tokens": 3, "staleness": 1},
}
POLICY_KILLS, POLICY_TRIALS = 8, 12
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
        # Of all exchanges, only a reallocation is called by the `run` of a background thread.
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

# It keeps its name, under which a buffer holds its scores.
score = even_share

def even_share(completions, trainer_state):
    if trainer_state.global_step == {done}:
        {accident}
    return [score(None, text, None) for text in completions]
"""


def trial_of(number: int) -> tuple[str, bool]:
    """Return a trial's policy, which is empty for plain PPO, and whether it kills."""
    if number < PLAIN_TRIALS:
        return "", number < KILLS
    policy, place = divmod(number - PLAIN_TRIALS, POLICY_TRIALS)
    return [*POLICIES][policy % len(POLICIES)], place < POLICY_KILLS


def job_of(inputs: Path, rewards: Path, policy: str) -> dict:
    job = tiny.job(inputs, models={"actor": str(inputs / "actor"), "reward": f"{rewards}:even_share"})
    if "dynamic sampling" in policy:
        job |= {"algorithm": {"name": "grpo", "dynamic_sampling": True}, "lengths": {"prompt": 8, "response": 5}}
        job["batch"] |= {"prompts": 4, "samples_per_prompt": 2}
    return job | {"training": job["training"] | {"steps": STEPS, "checkpoint_every": 1, **POLICIES.get(policy, {})}}


def finish(workers: LocalWorkers, job: dict, calls: dict, out: Path) -> Path:
    plan, folder = realplan.load_plan({"job": job, "calls": calls}), RunFolder(out, resumes=True)
    folder.claim()
    train_on(workers, plan, prepare(plan, folder.actor_draft), folder, settings=RunSettings(resumes=True))
    folder.release()
    return out


def kill(number: int, policy: str, inputs: Path, folder: Path) -> tuple[str, float | None]:
    """Return who was killed when, and how long a worker's death took to end the run."""
    generator, out = random.Random(number), folder / "run"
    moment, kills_a_worker = MOMENTS[number // 2 % len(MOMENTS)], number % 2 == 1
    source = tiny.REWARD_SOURCE
    if hold := HOLDS.get(moment):
        source += f"{HOLDING}\nif {hold[0]!r} in sys.modules: hold(*{hold}, {generator.randint(1, STEPS - 1)})\n"
    (folder / "rewards.py").write_text(source)
    plan = {"job": job_of(inputs, folder / "rewards.py", policy), "calls": generator.choice(KILLED_PLANS)}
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


def upset(number: int, policy: str, inputs: Path, folder: Path) -> str:
    """Let an accident happen, check that the run has saved every step that it could, and return which it was."""
    generator, out, accident = random.Random(number), folder / "run", [*ACCIDENTS][number % len(ACCIDENTS)]
    (code, status), done = ACCIDENTS[accident], generator.randint(1, STEPS - 2)
    (folder / "rewards.py").write_text(tiny.REWARD_SOURCE + UNLUCKY.format(done=done, accident=code))
    job, waits = job_of(inputs, folder / "rewards.py", policy), code == "wait()"
    job["models"]["reward"] = {"function": f"{folder}/rewards.py:even_share", "timeout_s": None if waits else 3}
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
    saved = max(RunFolder(out, True).checkpoints.finished(), default=0)
    done -= job["training"].get("staleness", 0)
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
    parser.add_argument("--trials", type=int, help="how many; by default all from the first on")
    options, notices = parser.parse_args(), Notices()
    logging.getLogger("realplan").addHandler(notices)
    logging.getLogger("realplan").setLevel(logging.INFO)
    naming_s, trials = [], options.trials or PLAIN_TRIALS + len(POLICIES) * POLICY_TRIALS - options.first
    with tempfile.TemporaryDirectory() as scratch, LocalWorkers(3, True, None, [WorkerApi.module()]) as workers:
        inputs = tiny.save_inputs(Path(scratch))
        for number in range(options.first, options.first + trials):
            (folder := inputs / str(number)).mkdir()
            policy, kills = trial_of(number)
            job, trial = job_of(inputs, inputs / "rewards.py", policy), (number, policy, inputs, folder)
            if not (whole := inputs / f"whole {policy}").exists():
                finish(workers, job, RESUMING_PLANS[0], whole)
            fault, time_s = kill(*trial) if kills else (upset(*trial), None)
            newest, notices.lines = next(iter(RunFolder(folder / "run", True).checkpoints.finished()), 0), []
            # A step is recorded only after the checkpoint before it has finished.
            metrics = folder / "run/metrics.jsonl"
            recorded = metrics.read_text().count("\n") if metrics.exists() else 0
            assert newest >= recorded - 1, "a finished checkpoint is gone"
            resumed = finish(workers, job, random.Random(-number).choice(RESUMING_PLANS), folder / "run")
            (assert_same_queued_run if policy else assert_same_run)(resumed, whole)
            assert not newest or any(line.startswith(f"Resuming after step {newest},") for line in notices.lines)
            naming_s.append(time_s or 0)
            print(f"trial {number}: {policy or 'PPO'}; {fault}; resumed after step {newest}; matches", flush=True)
    print(f"{len(naming_s)} of {trials} match. A killed worker ended its run within {max(naming_s):.1f} s.")


if __name__ == "__main__":
    main()
