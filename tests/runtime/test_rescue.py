"""A run saves by time, and on every failure that leaves its weights whole, and then resumes as if none had come."""

import shutil
import signal
import subprocess
import sys
from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace
from unittest import mock

import pytest

import realplan
from realplan.runtime.control import checkpointing
from realplan.runtime.control.timeouts import HangTimeouts
from tests import tiny
from tests.planner.spec.samples import write
from tests.processes import running
from tests.runtime import faults
from tests.runtime.probes import ask
from tests.runtime.test_asynchrony import versions
from tests.runtime.test_checkpoints import checkpoints, with_training
from tests.runtime.test_failures import CALLS, waiting_job
from tests.runtime.test_invariance import ONE_DEVICE, PLANS, assert_same_run

# Each fault comes only while the file `faulty` exists.
USER_CODE = """
import os, pathlib, time
import torch.distributed

def is_faulty():
    return (pathlib.Path(__file__).parent / "faulty").exists()

def reward(completions, trainer_state, fault=None, held_out=None):
    if is_faulty() and fault and (held_out if fault == "validation" else trainer_state.global_step == 2):
        {"exit": lambda: os._exit(7), "hang": lambda: time.sleep(600)}.get(fault, lambda: 1 / 0)()
    return [1 / (1 + len(text)) for text in completions]

steps = 0

def count_steps(samples):
    global steps
    steps += 1
    return [sample | {"step": torch.tensor(steps), "place": torch.tensor(at)} for at, sample in enumerate(samples)]

def loss(predictions, sample, place=0, factor=None):
    if is_faulty() and sample["step"] == 3 and sample["place"] == place:
        return predictions * (factor or 1 / 0)
    return -predictions * sample["reward"]

def loss_of_the_last_sample(predictions, sample):
    return loss(predictions, sample, place=6)

def infinite_loss(predictions, sample):
    return loss(predictions, sample, factor=float("inf"))
"""


@pytest.fixture
def job_with(inputs, tmp_path):
    def job(fault=None, loss=None, **training):
        code = write(tmp_path / "user.py", USER_CODE)
        reward = {"function": f"{code}:reward", "kwargs": {"fault": fault}}
        job = with_training(tiny.job(inputs, models={"actor": str(inputs / "actor"), "reward": reward}), steps=4)
        if loss:
            train = {"inputs": ["tokens", "reward"], "loss": f"{code}:{loss}", "prepare": f"{code}:count_steps"}
            calls = {"actor_generate": {"outputs": ["tokens", "logprobs"]}, "actor_train": train}
            calls["reward_infer"] = {"inputs": ["tokens"], "outputs": ["reward"]}
            job["algorithm"] = {"name": "custom", "calls": calls}
        return with_training(job, **training)

    return job


@pytest.fixture
def fail(train, tmp_path):
    def run(job, calls, words, **settings):
        (tmp_path / "faulty").touch()
        with pytest.raises(realplan.RunError, match=words):
            train(job, calls, resume=tmp_path / "run", **settings)
        (tmp_path / "faulty").unlink()
        return tmp_path / "run"

    return run


def steps_in(run, name="metrics.jsonl"):
    return [line["step"] for line in tiny.read_lines(run / name)]


APART = {"default": {"devices": "2-3", "pp": 2}, "actor_generate": {"devices": "0-1"}}
FAULTS = {
    "a reward raises": ("raise", CALLS, "ZeroDivisionError"),
    "a reward raises on meshes of its own": ("raise", APART, "ZeroDivisionError"),
    "a worker that only generates dies": ("exit", APART, "status 7"),
    "a reward hangs": ("hang", {"default": {"devices": "0-3", "tp": 2, "pp": 2}}, "hangs in 'score"),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_failure_between_updates_costs_no_step(job_with, fail, train, name):
    fault, calls, words = FAULTS[name]
    job = job_with(fault)
    run = fail(job, calls, words, hang_timeouts=HangTimeouts(after_s=15 if fault == "hang" else 600))
    assert (checkpoints(run), steps_in(run)) == (["step-000002"], [1, 2])
    assert_same_run(train(job, PLANS["dp"], resume=run), train(job, ONE_DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "words"), [("loss", "ZeroDivisionError"), ("infinite_loss", "not finite")])
def test_a_loss_that_fails_before_the_first_update_costs_no_step(job_with, fail, train, loss, words):
    """The first stage has gone on to wait for the gradient's norm."""
    job = job_with(loss=loss)
    run = fail(job, {"default": {"devices": "0-3", "pp": 2}}, words)
    assert checkpoints(run) == ["step-000002"]
    assert_same_run(train(job, PLANS["dp"], resume=run), train(job, ONE_DEVICE))


def test_weights_that_have_half_a_step_are_not_saved(job_with, fail, caplog):
    run = fail(job_with(loss="loss_of_the_last_sample"), PLANS["dp"], "ZeroDivisionError")
    assert (steps_in(run), list((run / "checkpoints").glob("*"))) == ([1, 2], [])
    assert "Step 2 could not be saved after the failure: a model has already had a part" in caplog.text


@pytest.mark.slow
def test_state_is_held_in_place_and_is_not_rescued_if_an_update_begins_meanwhile(pool):
    assert ask(pool, faults.rescue_beside_an_update)[0] == (True, True, False, ["file"], None)


@pytest.mark.slow
def test_records_that_cannot_be_written_do_not_end_a_run_that_trains(job_with, train, tmp_path, caplog):
    run = tmp_path / "run"

    def on_step(metrics):
        if metrics["step"] == 1:
            shutil.rmtree(run / "tensorboard")
            (run / "rollouts.jsonl").rename(run / "aside")
            (run / "rollouts.jsonl").symlink_to(run / "missing/file")
        if metrics["step"] == 2:
            (run / "aside").replace(run / "rollouts.jsonl")

    train(job_with(), ONE_DEVICE, resume=run, on_step=on_step)
    assert (steps_in(run), set(steps_in(run, "rollouts.jsonl"))) == ([1, 2, 3, 4], {1, 3, 4})
    assert "lacks step 2" in caplog.text


@pytest.mark.slow
def test_a_failed_validation_keeps_the_step_before_it(inputs, job_with, fail, train, tmp_path):
    held_out = tiny.write_lines(tmp_path / "held.jsonl", [{"prompt": "w7", "held_out": True}])
    job = job_with("validation") | {"validation": {"data": str(held_out), "every": 2}}
    run = fail(job, PLANS["offload with reallocation"], "validation batch 1 after step 2")
    assert (checkpoints(run), steps_in(run)) == (["step-000002"], [1, 2])
    assert_same_run(train(job, ONE_DEVICE, resume=run), train(job, ONE_DEVICE))


@pytest.mark.slow
def test_batches_in_flight_are_generated_again_from_the_rescued_weights(job_with, fail, train):
    job = job_with("raise", staleness=1)
    run = fail(job, APART, "ZeroDivisionError")
    assert checkpoints(run) == ["step-000002"]
    train(job, ONE_DEVICE, resume=run)
    assert versions(run) == {1: 0, 2: 0, 3: 2, 4: 2}


def test_checkpoints_come_by_time_unless_that_is_off_or_the_disk_is_full(job_with, train, monkeypatch, caplog):
    def checkpoints_with(**training):
        # The clock is read once a step, and once after each checkpoint.
        monkeypatch.setattr(checkpointing, "time", SimpleNamespace(monotonic=count(0, 20 * 60).__next__))
        return checkpoints(train(job_with(steps=5, keep_checkpoints=9, **training), ONE_DEVICE))

    assert checkpoints_with() == ["step-000002", "step-000004", "step-000005"]
    assert checkpoints_with(checkpoint_every_minutes=None) == ["step-000005"]
    free_bytes = iter([0, 2**40, 2**40, 2**40])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free_bytes)))
    assert checkpoints_with() == ["step-000004", "step-000005"]
    assert "The run goes on without one" in caplog.text


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, FileNotFoundError])
def test_an_error_in_on_step_stops_the_run_with_a_checkpoint(job_with, pool, tmp_path, monkeypatch, kind):
    """A failure to print is no such error."""

    def on_step(metrics):
        print(metrics, flush=True)
        if metrics["step"] == 2:
            raise kind("enough")

    monkeypatch.setattr("realplan.runtime.run._workers", lambda *_: nullcontext(pool(lambda workers: workers)))
    monkeypatch.setattr(sys, "stdout", mock.Mock(**{"write.side_effect": OSError("full")}))
    with pytest.raises(kind, match="enough"):
        realplan.run({"job": job_with(steps=9), "calls": ONE_DEVICE}, out=tmp_path / "run", on_step=on_step)
    assert checkpoints(tmp_path / "run") == [f"step-{steps_in(tmp_path / 'run')[-1]:06}"] < ["step-000009"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "saved"), [(None, 4), (signal.SIGINT, 2), (signal.SIGHUP, 2)])
def test_a_run_outlasts_the_reader_of_its_output(inputs, tmp_path, number, saved):
    """Ctrl-C ends `tee` first."""
    job = waiting_job(inputs, tmp_path, checkpoint_every=None)
    command = ["run", write(tmp_path / "plan.yaml", {"job": job, "calls": CALLS}), "--out", tmp_path / "run"]
    with running(command, (tmp_path / "waiting").exists, stdout=subprocess.PIPE) as (run, _):
        run.stdout.close()
        run.stderr.close()
        if number:
            run.send_signal(number)
        (tmp_path / "go").touch()
        status = run.wait(120)
    assert (status, checkpoints(tmp_path / "run")) == (128 + number if number else 0, [f"step-{saved:06}"])
