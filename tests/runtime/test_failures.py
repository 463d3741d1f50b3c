"""What a run says and leaves behind when it is signalled, or when a worker dies, raises or hangs."""

import shlex
import signal
import time
from contextlib import contextmanager

import pytest
import torch

import realplan
from realplan.planner.program.instructions import Run
from realplan.planner.program.validation import validation_of
from realplan.runtime.control import controller
from realplan.runtime.control.timeouts import HangTimeouts, TimeLimits
from realplan.runtime.control.verification import mismatches
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.protocol import Checksums
from realplan.runtime.worker.checksums import of_box
from tests import tiny
from tests.planner.spec.samples import write
from tests.processes import running, worker_of
from tests.runtime import faults
from tests.runtime.probes import ask
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import checkpoints, saved_state, with_training
from tests.runtime.test_invariance import ONE_DEVICE, PLANS, assert_same_run

# Device 1 waits in this function in step 2, for the file `go`.
REWARD = """
import pathlib, subprocess, sys, time
import torch.distributed

def short(completions, trainer_state):
    here = pathlib.Path(__file__).parent
    if trainer_state.global_step == 1 and torch.distributed.get_rank() == 1 and not (here / "go").exists():
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        (here / "waiting").touch()
        while not (here / "go").exists():
            time.sleep(0.02)
    return [1 / (1 + len(text)) for text in completions]
"""
CALLS = {"default": {"devices": "0-1"}, "actor_train": {"devices": "0-1", "tp": 2, "offload": True}}


def waiting_job(inputs, folder, **training):
    models = {"actor": str(inputs / "actor"), "reward": f"{write(folder / 'rewards.py', REWARD)}:short"}
    return with_training(tiny.job(inputs, models=models), **({"steps": 4, "checkpoint_every": 1} | training))


@pytest.fixture(scope="module")
def whole(inputs, train, tmp_path_factory):
    return train(waiting_job(inputs, tmp_path_factory.mktemp("whole")), ONE_DEVICE)


@contextmanager
def in_step_2(job, folder):
    plan = write(folder / "plan.yaml", {"job": job, "calls": CALLS})
    with running(["run", plan, "--out", folder / "run"], (folder / "waiting").exists) as (run, started):
        assert len(started) >= 4
        yield run, started


def assert_resumes(train, job, folder, whole):
    (folder / "go").touch()
    run = train(job, {"default": {"devices": "0-2"}}, resume=folder / "run")
    assert_same_run(run, whole)


@pytest.mark.slow
def test_a_killed_worker_is_named_with_all_that_is_needed_to_go_on(inputs, train, whole, tmp_path):
    job = waiting_job(inputs, tmp_path)
    with in_step_2(job, tmp_path) as (run, _):
        worker, killed_s = worker_of(tmp_path / "run", 1), time.monotonic()
        worker.kill()
        errors = run.communicate(timeout=60)[1]
        assert time.monotonic() - killed_s < 10
    assert (run.returncode, errors.count("error: "), "Traceback" in errors) == (1, 1, False)
    for words in (
        f"process {worker.pid}) failed in 'score the samples of actor_generate on 0-1' of step 2: it was killed by SIG",
        "Weights of the actor: after step 1, in the host memory of devices 0-1 [0-1 dp1 tp2 pp1]",
        "Weights of the critic: after step 1, on devices 0-1",
        "Weights of the reference: as loaded, on devices 0-1",
        "predicted on the fullest device",
        "The last checkpoint is of step 1.",
    ):
        assert words in errors
    folder = str(tmp_path / "run")
    assert shlex.split(errors.split("To resume: ")[1])[2:] == [f"{folder}/plan.yaml", "--out", folder, "--resume"]
    runs, unfinished = (tiny.trace_events(tmp_path / "run", category) for category in ("Run", "Unfinished"))
    assert {(e["name"], e["args"]["step"]) for e in runs} >= {("actor_generate", 2)}
    assert [e["name"][:5] for e in unfinished if e["tid"] == 1] == ["score"]
    assert_resumes(train, job, tmp_path, whole)


@pytest.mark.slow
def test_a_killed_controller_leaves_no_process_not_even_a_stopped_one(inputs, train, whole, tmp_path):
    job = waiting_job(inputs, tmp_path)
    with in_step_2(job, tmp_path) as (run, _):
        with pytest.raises(realplan.InputError, match=f"in use by process {run.pid} "):
            realplan.run(tmp_path / "plan.yaml", out=tmp_path / "run", resume=True)
        worker_of(tmp_path / "run", 0).suspend()
        run.kill()
    assert_resumes(train, job, tmp_path, whole)


@pytest.mark.slow
def test_sigterm_to_the_controller_and_its_workers_saves_and_stops(inputs, train, whole, tmp_path):
    job = waiting_job(inputs, tmp_path, checkpoint_every=None)
    with in_step_2(job, tmp_path) as (run, started):
        for process in (run, *started):
            process.terminate()
        assert any("then saving" in line for line in run.stderr)
        (tmp_path / "go").touch()
        errors = run.communicate(timeout=60)[1]
    assert (run.returncode, checkpoints(tmp_path / "run")) == (128 + signal.SIGTERM, ["step-000002"]), errors
    assert "--resume" in errors
    assert_resumes(train, job, tmp_path, whole)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(inputs, tmp_path):
    with in_step_2(waiting_job(inputs, tmp_path), tmp_path) as (run, _):
        run.send_signal(signal.SIGINT)
        assert any("Signal again" in line for line in run.stderr)
        time.sleep(1.1)
        run.send_signal(signal.SIGINT)
        errors = run.communicate(timeout=60)[1]
    assert (run.returncode, checkpoints(tmp_path / "run")) == (128 + signal.SIGINT, ["step-000001"])
    assert "Traceback" not in errors
    assert "The last checkpoint is of step 1. To resume" in errors


@pytest.mark.parametrize(("tail", "staleness"), [({"samples": 4, "devices": 7}, 0), (None, 1)])
def test_every_run_of_a_long_generation_gets_its_time(tail, staleness):
    """Responses of one length predict no tail. Validation and the first batches in flight are in no prediction."""
    job = {
        "algorithm": "ppo",
        "models": {"actor": "qwen2.5-1.5b"},
        "cluster": {"device": "h100", "devices_per_node": 8},
        "batch": {"prompts": 512},
        "lengths": {"prompt": 512, "response": 30_000},
        "training": {"staleness": staleness},
    }
    calls = {"default": {"devices": "0-3"}, "actor_generate": {"devices": "0-7", "tail": tail}}
    plan = realplan.load_plan({"job": job, "calls": calls})
    limits, whole_s = TimeLimits(plan, HangTimeouts()), plan.predict().calls["actor_generate"].time_s
    everything = *plan.program.prologue, *plan.program.body, *validation_of(plan.job.dataflow, plan.calls, plan.order)
    runs = [item for item in everything if isinstance(item, Run) and item.call.verb == "generate"]
    assert [limits.of(run) for run in runs] == pytest.approx([600 + 20 * whole_s] * 3)
    limits.observe(runs[0], 2 * whole_s)
    assert limits.of(runs[-1]) == pytest.approx(600 + 40 * whole_s)


def test_a_hang_comes_with_the_stack_of_the_device_that_is_waited_for(inputs, train, tmp_path):
    with pytest.raises(realplan.RunError) as failure:
        train(waiting_job(inputs, tmp_path), CALLS, hang_timeouts=HangTimeouts(after_s=4, factor=0))
    message = str(failure.value)
    assert message.startswith("device 1 (node ")
    assert "hangs in 'score the samples of actor_generate on 0-1' of step 2" in message
    assert "Waiting for it: device 0 in 'move" in message
    assert f"{tmp_path}/rewards.py:11 in short" in message


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("stop", r"device 2 .* hangs in a test: its process is stopped, past the limit of 1 s"),
        ("exit", r"device 2 .* failed in a test: it exited with status 7"),
        ("allocate", r"device 2 .* failed in a test: .*allocate"),
    ],
)
@pytest.mark.slow_except("exit-.*")
def test_the_cause_is_blamed_and_not_those_who_wait_for_it(pool, fault, words):
    ask(pool, faults.nothing)  # Starting is not timed.
    request = Request(remote(faults.before_a_barrier, fault, 2), "in a test", 1 if fault == "stop" else 60)
    with pytest.raises(realplan.RunError, match=words) as failure:
        pool(lambda workers: workers.ask_all(request))
    assert bool(failure.value.memory_bytes) == (fault == "allocate")
    assert fault == "exit" or "Waiting for it: devices 0-1, 3 in a test" in str(failure.value)


@pytest.mark.slow
def test_a_gradient_that_is_not_finite_changes_no_weight(inputs, pool):
    assert ask(pool, faults.step_with_an_infinite_gradient, inputs / "actor") == ["refused, and unchanged"] * 4


def test_a_loss_that_is_not_finite_ends_the_run_after_its_last_good_checkpoint(inputs, train, tmp_path):
    job = with_training(job_of(inputs, "sft"), learning_rate=1e9, weight_decay=1e9, checkpoint_every=1)
    with pytest.raises(realplan.RunError, match="not finite"):
        train(job | {"batch": {"prompts": 7}}, PLANS["dp"], resume=tmp_path)
    saved = [
        values for name in checkpoints(tmp_path) for values in saved_state(tmp_path / "checkpoints" / name).values()
    ]
    assert saved
    assert all(values.isfinite().all() for values in saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksums_add_up_over_any_cut_and_notice_a_swap(dtype):
    values = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(dtype)

    def parts(tensor, boxes):
        return {
            ("w", box): of_box(tensor[box[0].start : box[0].stop, box[1].start : box[1].stop], box) for box in boxes
        }

    def differs(arrived):
        sent = parts(values, [(range(2), range(8)), (range(2, 6), range(8))])
        received = parts(arrived, [(range(6), range(3)), (range(6), range(3, 8))])
        return list(mismatches({0: Checksums(sent, {}), 1: Checksums({}, received)}))

    assert differs(values) == []
    assert differs(values[[1, 0, 2, 3, 4, 5]]) == differs(values.flip(1)) == differs(-values) == [("w", {1})]


@pytest.mark.slow
def test_verify_passes_a_sound_run(inputs, train):
    for job, calls in (tiny.job(inputs), PLANS["overlapping meshes"]), (job_of(inputs, "remax"), CALLS):
        assert len(tiny.read_lines(train(job, calls, steps=2, verifies=True) / "metrics.jsonl")) == 2


@pytest.mark.parametrize(("dimensions", "words"), [(2, r"'await actor.*: model\.\S+"), (1, r"'move .* of sample \d")])
@pytest.mark.slow
def test_verify_catches_one_wrong_bit(inputs, pool, train, dimensions, words):
    ask(pool, faults.corrupt_what_arrives, 1, dimensions)
    with pytest.raises(realplan.RunError, match=rf"--verify failed in {words} on devices? \S*1"):
        train(tiny.job(inputs), CALLS, verifies=True)


@pytest.mark.slow
def test_nothing_is_saved_once_a_transfer_has_arrived_changed(inputs, train, tmp_path, monkeypatch):
    def on_step(metrics):
        monkeypatch.setattr(controller, "mismatches", lambda checksums: [("a weight", {1})])

    job = with_training(tiny.job(inputs), steps=9)
    with pytest.raises(realplan.RunError, match="--verify failed"):
        train(job, CALLS, resume=tmp_path / "run", on_step=on_step)
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.slow
def test_a_validation_reallocates_once_for_all_its_batches(inputs, train):
    job = tiny.job(inputs, validation={"data": str(inputs / "prompts.jsonl"), "every": 5})
    events = tiny.trace_events(train(job, CALLS, steps=1), "Validation")
    names = [event["name"].split()[0] for event in events if event["tid"] == 0]
    assert (names.count("start"), names.count("actor_generate")) == (1, 3)
