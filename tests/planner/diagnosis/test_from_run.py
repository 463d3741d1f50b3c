"""Diagnosing the folder of one of our runs, written here by hand but for one real run."""

from statistics import median

import pytest

import realplan
from realplan import InputError
from tests import tiny
from tests.profiler.test_from_run import JOB

CALLS = {"default": {"devices": "0-7", "tp": 8, "micro_batch_tokens": 4096}}


def line(step, gen_s=30, predicted_s=1.0):
    timers = {"timing_s/gen": gen_s, "timing_s/update_actor": 5, "timing_s/step": gen_s + 5}
    lengths = {"prompt_length/mean": 100, "response_length/mean": 200}
    return {"step": step, "predicted_s/step": predicted_s, "actor/loss": float("nan"), **timers, **lengths}


@pytest.fixture
def run(tmp_path):
    realplan.load_plan({"job": JOB, "calls": CALLS}).save(tmp_path / "run/plan.yaml")
    tiny.write_lines(tmp_path / "run/metrics.jsonl", [line(1, 99), line(2), line(3)])
    return tmp_path / "run"


@pytest.fixture
def without_search(monkeypatch):
    monkeypatch.setattr("realplan.planner.diagnosis.from_run.faster_plans", lambda *_: [])


def test_the_correction_prices_the_run_as_measured_and_a_search_finds_a_better_plan(run, tmp_path):
    diagnosis = realplan.diagnose(run, out=tmp_path / "profile.json")
    calls = realplan.load_plan(run / "plan.yaml", profile=tmp_path / "profile.json").predict().calls
    assert [call.time_s for call in calls.values()] == pytest.approx([30, 5])
    (change,) = diagnosis.suggestions
    changed = {"job": JOB, "calls": CALLS | change["settings"]}
    assert realplan.load_plan(changed, profile=diagnosis.profile).predict().step_s == pytest.approx(change["step_s"])
    assert change["step_s"] < 35


@pytest.mark.usefixtures("without_search")
def test_the_prediction_has_the_runs_lengths_and_not_its_times(run):
    lengths = {"prompt": {"mean": 100, "max": 512}, "response": {"mean": 200, "max": 2048}}
    calls = {name: call.to_entry() for name, call in realplan.load_plan(run / "plan.yaml").calls.items()}
    expected = realplan.load_plan({"job": JOB | {"lengths": lengths}, "calls": calls}).predict()
    assert realplan.diagnose(run).stages["step"] == {"measured_s": 35, "predicted_s": pytest.approx(expected.step_s)}


@pytest.mark.usefixtures("without_search")
def test_only_whole_lines_under_the_last_plan_count(run):
    path = tiny.write_lines(run / "metrics.jsonl", [line(1), line(2), *(line(step, 12, 2.0) for step in (3, 4, 5, 6))])
    path.write_text(path.read_text()[:-9])
    diagnosis = realplan.diagnose(run)
    assert (diagnosis.steps, diagnosis.stages["gen"]["measured_s"]) == (3, 12)
    assert "The run changed its plan, so the steps before that are left out." in diagnosis.findings


def test_a_folder_that_cannot_be_used_gets_the_cause(run):
    def refused(cause, folder=run, **options):
        with pytest.raises(InputError, match=cause):
            realplan.diagnose(folder, **options)

    refused("no run's, which holds plan.yaml", run.parent)
    refused("ran on h100", device="a100")
    refused("has its own plan", config="run.sh")
    tiny.write_lines(run / "metrics.jsonl", [{"step": 1, "timing_s/step": 3, "timing_s/update_actor": 3}])
    refused("has no time for actor_generate")
    (run / "metrics.jsonl").unlink()
    refused("has no finished step")


@pytest.mark.usefixtures("without_search")
def test_a_real_run(inputs, train):
    folder = train(tiny.job(inputs), {"default": {"devices": "0-1"}, "actor_generate": {"devices": "2-3"}})
    lines = tiny.read_lines(folder / "metrics.jsonl")[1:]
    stages = realplan.diagnose(folder).stages
    assert {"gen", "ref", "values", "reward", "update_critic", "update_actor", "update_weights"} < stages.keys()
    for stage, times_s in stages.items():
        assert times_s["measured_s"] == median(each[f"timing_s/{stage}"] for each in lines)
        assert times_s["predicted_s"] > 0
