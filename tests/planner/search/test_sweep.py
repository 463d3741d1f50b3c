import json
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.cost.profile.file import Logged, Observed
from realplan.planner.report.sweep import Point, Sweep
from realplan.planner.report.terminal import as_text
from realplan.planner.search.sweep import sweep
from tests.planner.spec import samples

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "qwen2.5-32b", "reward": "rewards.py:score"},
    "cluster": {"device": "a100-40gb", "devices_per_node": 8},
    "batch": {"prompts": 64, "samples_per_prompt": 4},
    "lengths": {"prompt": 256, "response": 256},
}
SMALL = JOB | {
    "models": {"actor": "qwen3-0.6b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 2, "price_per_device_hour": {"h100": 3, "a100": 0.1}},
    "training": {"steps": 100},
}


def test_a_sweep_over_nodes(tmp_path):
    result = realplan.sweep(realplan.load_job(JOB), {"cluster.nodes": np.array([1, 4, 8])})
    assert [record["cluster.nodes"] for record in result.to_records()] == [1, 4, 8]
    too_few, fewest, most = result.to_dict()["points"]
    assert not too_few["fits"]
    searched = realplan.search(realplan.load_job(JOB, ["cluster.nodes=4"]))
    searched_s, history = searched.predict().step_s, searched.to_records("convergence")
    assert history[0]["step_s"] >= history[-1]["step_s"] == pytest.approx(searched_s, rel=0.005)
    assert 0 < history[0]["lower_bound_s"] <= history[-1]["lower_bound_s"] <= searched_s * (1 + 1e-6)
    assert fewest["step_s"] == pytest.approx(searched_s)
    assert fewest["tokens_per_device_s"] == pytest.approx(256 * 512 / 32 / searched_s)
    assert fewest["device_hours_per_step"] == pytest.approx(32 * searched_s / 3600)
    assert most["lower_bound_s"] <= most["step_s"] < fewest["step_s"] < fewest["static_s"]
    assert "Of those swept, the fewest devices that fit are 32" in as_text(result)
    result.save_figure(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_break_even_is_named():
    points = [Point({"link": link}, 16, 1, step_s, step_s, 10) for link, step_s in ((1, 10), (2, 9.95), (4, 9), (8, 8))]
    assert Sweep(("link",), tuple(points)).findings() == ["Reallocation gains over 1% at link=4, and no longer at 2."]
    points[-1] = Point({"link": 8}, 16, 1, 10, 10, 10)
    assert Sweep(("link",), tuple(points)).findings() == ["Reallocation gains over 1% only at link=4."]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["cluster.nodes"], "write KEY=V1,V2"),
        ({"cluster.nodes": 4}, "a list of values"),
        ({}, "a list of values"),
        (["cluster.nodes="], "write KEY=V1,V2"),
        (["cluster.node=1,2"], "did you mean 'nodes'"),
        (["cluster.nodes=1,1000000"], "exceed the limit of 65,536 devices"),
        (["cluster.nodes=1", "cluster.nodes=2"], "given twice"),
        ([f"{key}={','.join(map(str, range(1, 18)))}" for key in ("cluster.nodes", "batch.prompts")], "289 points"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_search(axes, message):
    with pytest.raises(realplan.InputError, match=message):
        sweep(JOB, axes, status=pytest.fail)


@pytest.mark.parametrize(
    ("changes", "hours", "message"),
    [
        ([], 0, "above 0"),
        ([], float("nan"), "above 0"),
        ([], "5", "a number of hours above 0, not '5'"),
        (["training.steps=null"], 1, "--set training.steps=500"),
        (["training={epochs: 2}"], 1, "in place of training.epochs"),
        (["cluster.price_per_device_hour={h100: 3}"], 1, "no price for a100"),
    ],
)
def test_a_deadline_that_cannot_be_judged_is_refused_before_any_search(changes, hours, message):
    axes = ["cluster.device=h100,a100"]
    assert message in samples.refusal(sweep, SMALL, axes, changes, status=pytest.fail, deadline_hours=hours)


@pytest.mark.slow
def test_the_deadline_decides_between_a_cheap_device_and_a_fast_one(tmp_path):
    slow, fast = realplan.sweep(SMALL, {"cluster.device": ["a100", "h100"]}).points
    assert slow.run_cost == pytest.approx(100 * slow.step_s / 3600 * 2 * 0.1)
    line = ["sweep", str(samples.write(tmp_path / "job.yaml", SMALL)), "cluster.device=a100,h100", "--json"]
    line += ["--out", str(tmp_path / "sweep.svg"), "--deadline-hours"]
    for hours, device in ((2 * slow.run_hours, "a100"), ((slow.run_hours + fast.run_hours) / 2, "h100")):
        result = json.loads(CliRunner().invoke(app, [*line, str(hours)], catch_exceptions=False).stdout)
        assert result["cheapest"]["setting"] == {"cluster.device": device}


@pytest.mark.slow
def test_a_sweep_prints_the_search_for_its_cheapest_point(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.write(tmp_path / "a job.yaml", SMALL)
    line = ["sweep", "a job.yaml", "cluster.device=h100,a100", "--for", "openrlhf", "--set", "batch.prompts=32"]
    command = CliRunner().invoke(app, line, catch_exceptions=False).stdout.partition("cheapest point's plan: ")[2]
    assert CliRunner().invoke(app, [*shlex.split(command)[1:], "--proposals", "1"]).exit_code == 0
    job = realplan.load_plan("cheapest.yaml").job
    assert (job.cluster.device_name, job.batch.prompts, job.framework.name) == ("a100", 32, "openrlhf")


@pytest.mark.slow
def test_a_sweep_for_a_framework_finds_what_its_search_does_under_a_logs_correction(tmp_path):
    lengths = realplan.load_job(SMALL).lengths
    logged = Logged(framework="verl", calls={"actor_generate": 3})
    observed = Observed(assumed_lengths=lengths, lengths=lengths, slowdowns=(), logged=logged)
    profile = samples.profile_of(SMALL, observed=observed)
    plain, corrected = (realplan.search(SMALL, framework="verl", profile=each) for each in (None, profile))
    assert corrected.job.framework.name == "verl"
    assert corrected.search.lower_bound_s <= corrected.predict().step_s
    assert corrected.predict().step_s > plain.predict().step_s
    assert "baseline" not in repr(plain).lower()
    assert "has no baselines" in samples.refusal(plain.figure, "baselines")

    result = realplan.sweep(SMALL, {"cluster.memory_gib": [1, 79.1]}, framework="verl", profile=profile)
    assert [point.step_s for point in result.points] == [None, pytest.approx(corrected.predict().step_s)]
    text = as_text(result)
    assert "Corrected by a log of verl" in text
    assert "static" not in text
    assert "Reallocation" not in text

    profile.save(tmp_path / "log.json")
    job = str(samples.write(tmp_path / "job.yaml", SMALL))
    options = ["--for", "verl", "--profile", str(tmp_path / "log.json"), "--json", "--out"]
    searched, swept = (
        json.loads(CliRunner().invoke(app, line, catch_exceptions=False).stdout)
        for line in (
            ["search", job, *options, str(tmp_path / "plan.yaml")],
            ["sweep", job, "cluster.nodes=1", *options, str(tmp_path / "sweep.svg")],
        )
    )
    assert searched["step_s"] == swept["points"][0]["step_s"] == pytest.approx(corrected.predict().step_s)


@pytest.mark.parametrize(
    ("job", "framework", "message"),
    [
        (SMALL, "vrl", "did you mean 'verl'"),
        (SMALL | {"training": {"dtype": "fp32"}}, "verl", "in bf16"),
        (SMALL | {"models": {"actor": "qwen3-0.6b"}}, "slime", "cannot run this job"),
    ],
)
def test_a_job_that_the_framework_cannot_run_is_refused(job, framework, message):
    assert message in samples.refusal(realplan.sweep, job, {"cluster.nodes": [1]}, framework=framework)
    assert message in samples.refusal(realplan.search, job, framework=framework)
