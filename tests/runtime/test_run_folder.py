"""What a run leaves in its folder, and what it says about going on. No worker starts."""

import json
import logging
import resource
import shutil
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import realplan
from realplan.planner.io.files import write_text
from realplan.runtime import run
from realplan.runtime.control import signals
from realplan.runtime.data.weight_files import INDEX_NAME
from realplan.runtime.output.run_folder import RunFolder
from tests import tiny


@pytest.fixture
def plan(inputs):
    return realplan.load_plan({"job": tiny.job(inputs), "calls": {"default": {"devices": 0}}})


def test_starting_again_without_a_checkpoint_keeps_the_earlier_records(plan, tmp_path):
    for resumes in (False, True):
        folder = RunFolder(tmp_path / "run", resumes)
        assert folder.create(plan) == []
        folder.append("metrics.jsonl", [{"step": 1, "resumes": resumes}])
        folder.release()
    kept = [line for path in (tmp_path / "run").glob("metrics*") for line in tiny.read_lines(path)]
    assert sorted(line["resumes"] for line in kept) == [False, True]


def test_repeating_a_finished_run_keeps_its_last_plan_and_trace(plan, tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.create(plan)
    folder.append("metrics.jsonl", [{"step": 1}])
    folder.close()
    before = {path.name: path.read_bytes() for path in folder.path.iterdir()}
    assert folder.create(None, after_step=1) == [{"step": 1}]
    assert {path.name: path.read_bytes() for path in folder.path.iterdir()} == before
    folder.release()


def test_a_full_disk_takes_all_of_a_steps_records_or_none(tmp_path):
    folder, limits = RunFolder(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    folder.append("rollouts.jsonl", [{"step": 1}])
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            folder.append("rollouts.jsonl", [{"step": 2}] * 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder.append("rollouts.jsonl", [{"step": 3}])
    assert tiny.read_lines(tmp_path / "rollouts.jsonl") == [{"step": 1}, {"step": 3}]


@pytest.fixture
def without_workers(monkeypatch):
    """Sets what happens in place of training, and returns the numbers of workers that were asked for."""
    asked = []
    monkeypatch.setattr(run, "LocalWorkers", lambda devices, *_: nullcontext(asked.append(devices)))

    def set_training(work):
        monkeypatch.setattr(run, "train_on", lambda workers, plan, prepared, folder, *_: work(folder))
        return asked

    return set_training


def test_the_command_that_resumes_keeps_the_flags(plan, tmp_path, without_workers):
    def fail(folder):
        folder.create(plan)
        raise realplan.RunError("a worker failed")

    asked = without_workers(fail)
    with pytest.raises(realplan.RunError) as failure:
        realplan.run(plan, out=tmp_path / "run", steps=2, adapt=True, verify=True, hang_after_s=5)
    assert str(failure.value).endswith("--resume --steps 2 --adapt --verify --hang-after-s 5 --hang-factor 20")
    assert asked == [4]


def test_a_dead_draft_makes_room_before_the_disk_is_checked(plan, tmp_path, without_workers, monkeypatch):
    draft = tmp_path / "run/checkpoints/.draft-dead"
    draft.mkdir(parents=True)
    (tmp_path / "run/.lock").touch()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0 if draft.exists() else 2**40))
    asked = without_workers(lambda folder: [])
    realplan.run(plan, out=tmp_path / "run", resume=True)
    assert asked == [1]


@pytest.mark.parametrize(("spare", "warns"), [(1.02, True), (1.5, False)])
def test_a_run_warns_before_it_starts_of_a_plan_close_to_the_memory_limit(
    plan, tmp_path, without_workers, caplog, spare, warns
):
    plan.save(tmp_path / "plan.yaml")
    tight = realplan.load_plan(tmp_path / "plan.yaml", [f"cluster.memory_gib={spare * plan.predict().peak_memory_gib}"])
    before = []
    without_workers(lambda folder: before.append(caplog.text) or [])
    realplan.run(tight, out=tmp_path / "run")
    assert ("Close to the memory limit" in before[0]) == warns


@pytest.mark.parametrize(("saved_step", "words"), [(3, "The trained actor is in"), (2, "does not hold the last step")])
def test_only_the_last_steps_actor_is_called_the_result(plan, tmp_path, without_workers, caplog, saved_step, words):
    def finish(folder):
        write_text(folder.actors.newest / INDEX_NAME, json.dumps({"metadata": {"step": saved_step}}))
        return [{"step": 3, "timing_s/step": 1.0, "predicted_s/step": 1.0}]

    caplog.set_level(logging.INFO)
    without_workers(finish)
    realplan.run(plan, out=tmp_path / "run")
    assert words in caplog.messages[-1]


def test_a_workers_sigterm_does_not_use_up_the_controllers_first_signal(monkeypatch):
    now_s, delivered = [100.0], []
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=lambda: now_s[0]))
    earlier = signal.signal(signal.SIGTERM, lambda number, _: delivered.append(now_s[0]))
    try:
        with signals.StopRequest() as stop:
            stop.listen()
            stop.ask(signal.SIGTERM)
            for now_s[0] in (200.0, 200.5, 300.0):
                signal.raise_signal(signal.SIGTERM)
            assert delivered == [300.0]
    finally:
        signal.signal(signal.SIGTERM, earlier)
