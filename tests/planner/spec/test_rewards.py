"""The functions that a job names as its reward."""

import pytest

import realplan
from realplan import load_job
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal, write

SEVERAL = [
    {"function": "rewards.py:correct", "on_error": 0.0, "time_per_sample_s": 2},
    {"function": "trl.rewards:think_format_reward", "weight": 0.2, "on_error": "stop", "time_per_sample_s": 3},
    "style/short.py:short",
]


def job_with(reward, **sections):
    return samples.job(models={"actor": "qwen3-0.6b", "reward": reward}, **sections)


def test_a_list_of_functions_is_no_model_and_survives_being_written_elsewhere(tmp_path):
    write(tmp_path / "jobs/job.yaml", job_with(SEVERAL))
    job = load_job(tmp_path / "jobs/job.yaml")
    assert "reward" not in job.shapes
    assert [(reward.file, reward.name, reward.weight, reward.on_error) for reward in job.reward_functions] == [
        (tmp_path / "jobs/rewards.py", "correct", 1, 0),
        (None, "think_format_reward", 0.2, None),
        (tmp_path / "jobs/style/short.py", "short", 1, None),
    ]
    document = job.to_document(tmp_path)
    assert [reward["function"] for reward in document["models"]["reward"]] == [
        "jobs/rewards.py:correct",
        "trl.rewards:think_format_reward",
        "jobs/style/short.py:short",
    ]
    assert realplan.Job.parse(document, "again", tmp_path).reward_functions == job.reward_functions


def test_one_function_is_stored_as_one():
    job = load_job(job_with("rewards.py:correct"))
    assert job.reward_functions == (job.reward_function,)
    assert job.to_document(job.reward_function.file.parent)["models"]["reward"]["function"] == "rewards.py:correct"


def test_a_plan_prices_the_time_of_all_functions():
    def step_s(reward):
        job = job_with(reward, algorithm="generate", batch={"prompts": 7})
        return realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}).predict().step_s

    assert step_s(SEVERAL) - step_s("rewards.py:correct") == pytest.approx(7 * (2 + 3))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ([], "models.reward: the list is empty"),
        (["r.py:f", "qwen3-8b"], "models.reward.1: a list holds only functions"),
        (["r.py:f", {"path": "./scorer", "weight": 0.5}], "name it reward_NAME in a custom algorithm"),
        (["r.py:f", {"function": "r.py:g", "wieght": 2}], "models.reward.1: unknown key 'wieght'"),
        ([{"function": "r.py:f", "on_error": "skip"}], "models.reward.0.on_error: expected a number"),
        ({"function": "r.py:f", "weight": float("nan")}, "models.reward.weight: must be"),
        ("my rewards:f", "FILE.py:NAME or MODULE:NAME"),
        (".rewards:f", "FILE.py:NAME or MODULE:NAME"),
    ],
)
def test_a_bad_reward_is_refused(reward, message):
    assert message in refusal(load_job, job_with(reward))
