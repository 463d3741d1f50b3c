"""What `search` prints for a vision model on one device."""

from typer.testing import CliRunner

from realplan.cli import app
from tests.planner.spec import samples

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "Qwen/Qwen3.5-0.8B", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 1},
    "batch": {"prompts": 8, "samples_per_prompt": 4},
    "lengths": {"prompt": 128, "response": 128},
}


def searched(tmp_path, *options):
    line = ["search", str(samples.write(tmp_path / "job.yaml", JOB)), "--out", str(tmp_path / "plan.yaml")]
    return " ".join(CliRunner().invoke(app, [*line, "--proposals=1", *options], catch_exceptions=False).stdout.split())


def test_the_tower_is_named_once_in_a_report_or_else_in_a_notice(tmp_path, caplog):
    assert (searched(tmp_path) + caplog.text).count("vision tower") == 1
    assert (searched(tmp_path, "--json") + caplog.text).count("vision tower") == 1


def test_a_baseline_with_more_pools_than_devices_says_so(tmp_path):
    assert "openrlhf needs 2 devices" in searched(tmp_path)
