"""A run's own plan finds its files, whether its folder moves alone or with the project."""

import json
import shutil

import pytest

from realplan import load_job, load_plan, update
from realplan.planner.plan import save_in_run
from tests import tiny
from tests.planner.spec import samples
from tests.planner.spec.samples import write

NAMES = ("model", "rewards.py", "train.jsonl", "more.jsonl", "test.jsonl", "lengths.txt", "profile.json")


def files_of(run):
    plan = load_plan(run / "plan.yaml")
    job = plan.job
    assert (job.reward_function.kwargs, job.sampling.stop) == ({"table": "../../train.jsonl"}, ("../",))
    data = (*job.data.paths, job.validation.data.path)
    return [job.models.actor.path, job.reward_function.file, *data, job.lengths.response.file, plan.profile.path]


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "project"
    reward = {"function": "rewards.py:score", "kwargs": {"table": "../../train.jsonl"}}
    job = samples.job(
        models={"actor": "./model", "reward": reward},
        lengths={"prompt": 16, "response": {"file": "lengths.txt", "max": 64}},
        data={"path": ["train.jsonl", "more.jsonl"]},
        validation={"data": "test.jsonl"},
        sampling={"stop": "../"},
    )
    write(project / "model/config.json", json.dumps(samples.CONFIG))
    for name in NAMES[1:-1]:
        write(project / name, "5\n")
    samples.profile_of(write(project / "job.yaml", job)).save(project / "profile.json")
    plan = load_plan(samples.plan(job=load_job(project / "job.yaml")), profile=project / "profile.json")
    save_in_run(plan, project / "runs/a/plan.yaml")
    return project


def test_the_folder_moves_alone(project, tmp_path):
    moved = shutil.move(project / "runs/a", tmp_path / "elsewhere/much/deeper/b")
    assert files_of(moved) == [project / name for name in NAMES]


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_the_whole_project_goes_elsewhere(project, tmp_path, transfer, caplog):
    there = transfer(project, tmp_path / "far/away")
    assert files_of(there / "runs/a") == [there / name for name in NAMES]
    assert not caplog.text


def test_a_namesake_at_the_new_place_is_not_taken(project, tmp_path, caplog):
    write(tmp_path / "other/rewards.py", "another reward")
    assert files_of(shutil.move(project / "runs/a", tmp_path / "other/runs/a")) == [project / name for name in NAMES]
    assert f"and not {tmp_path / 'other/rewards.py'}" in caplog.text


def test_a_model_that_the_project_left_behind_is_found(project, tmp_path):
    there = shutil.move(project, tmp_path / "far/away")
    shutil.move(there / "model", project / "model")
    assert files_of(there / "runs/a") == [project / "model", *(there / name for name in NAMES[1:])]


def test_a_runs_plan_does_not_follow_the_job_file_unless_told_to(project, tmp_path, caplog):
    job = project / "job.yaml"
    job.write_text(job.read_text() + "training: {steps: 9}\n")
    assert (load_plan(project / "runs/a/plan.yaml").job.training.steps, caplog.text) == (None, "")
    assert update(project / "runs/a/plan.yaml", job=job).job.training.steps == 9
    assert files_of(shutil.move(project / "runs/a", tmp_path / "b")) == [project / name for name in NAMES]


def test_a_moved_run_resumes_as_one_that_stayed(inputs, train, tmp_path, caplog):
    job, calls = tiny.job(inputs), {"default": {"devices": 0}}
    stayed = train(job, calls, steps=2)
    moved = shutil.move(train(job, calls, steps=1), tmp_path / "elsewhere/deeper/b")
    train(load_plan(moved / "plan.yaml").job, calls, steps=2, resume=moved)
    assert tiny.read_lines(moved / "rollouts.jsonl") == tiny.read_lines(stayed / "rollouts.jsonl")
