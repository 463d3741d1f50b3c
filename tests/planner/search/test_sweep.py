import numpy as np
import pytest

import realplan
from realplan.planner.report.sweep import Point, Sweep
from realplan.planner.report.terminal import as_text
from realplan.planner.search.sweep import sweep

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "qwen2.5-32b", "reward": "rewards.py:score"},
    "cluster": {"device": "a100-40gb", "devices_per_node": 8},
    "batch": {"prompts": 64, "samples_per_prompt": 4},
    "lengths": {"prompt": 256, "response": 256},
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
    assert "The fewest devices that fit are 32" in as_text(result)
    result.save_figure(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_break_even_is_named():
    points = [Point({"link": link}, 16, 1, step_s, step_s, 10) for link, step_s in ((1, 10), (2, 9.95), (4, 9), (8, 8))]
    assert Sweep(("link",), tuple(points)).findings() == ["Reallocation gains over 1% at link=4, and no longer at 2."]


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
