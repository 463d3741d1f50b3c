"""The files that `show` writes, and the run that it reads."""

import json
import re
from itertools import pairwise
from pathlib import Path

import pytest
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from tests import tiny
from tests.planner.spec import samples

LARGEST = Path(__file__).parents[3] / "plans/searched/ppo-405b-1024.yaml"


def show(*arguments):
    return CliRunner().invoke(app, ["show", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.mark.slow
def test_the_largest_page_is_small_and_refers_to_nothing(tmp_path):
    page, trace = tmp_path / "plan.html", tmp_path / "plan.json"
    predicted = json.loads(show(LARGEST, "--html", page, "--trace", trace, "--json"))
    html = page.read_text(encoding="utf-8")
    assert len(html) < 2e6
    assert re.findall(r'(?:src|href)="(\w+:)', html) == ["data:"] * 6
    assert "Why this plan" in html

    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    for name, call in predicted["calls"].items():
        times = {(event["ts"], event["dur"]) for event in events if name in event["name"].split(" + ")}
        assert list(times) == [pytest.approx((1e6 * call["start_s"], 1e6 * call["time_s"]), abs=1)]
    # Perfetto drops slices that overlap on a track.
    for track in {event["tid"] for event in events}:
        own = sorted((event["ts"], event["ts"] + event["dur"]) for event in events if event["tid"] == track)
        assert all(end <= start for (_, end), (start, _) in pairwise(own))


def test_a_run_is_set_beside_its_prediction(inputs, train, tmp_path):
    folder = train(tiny.job(inputs), {"default": {"devices": "0-1"}})
    later = tiny.read_lines(folder / "metrics.jsonl")[1:]
    shown = json.loads(show("--run", folder, "--json"))
    measured = shown["measured"]
    assert measured["calls"].keys() == shown["calls"].keys()
    assert measured["step_s"] == pytest.approx(sum(line["timing_s/step"] for line in later) / 2)
    trained_s = sum(line["timing_s/update_actor"] for line in later) / 2
    assert measured["calls"]["actor_train"]["time_s"] == pytest.approx(trained_s, rel=1e-3)
    ratio = f"{measured['step_s'] / shown['step_s']:.2f}x"
    assert ratio in show("--run", folder, "--html", tmp_path / "run.html")
    assert ratio in (tmp_path / "run.html").read_text(encoding="utf-8")
    assert "would be lost" in samples.refusal(show, "--run", folder, "--trace", folder / "trace.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--html plan.yaml", "would be lost"),
        ("--trace plan.yaml", "would be lost"),
        ("--html . ", "is a folder"),
        ("--html both --trace both", "two files"),
        ("--run absent --html page.html", "is not a run's folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(tmp_path)
    samples.write(tmp_path / "plan.yaml", samples.plan())
    assert message in samples.refusal(show, *line.split())
    assert [path.name for path in tmp_path.iterdir()] == ["plan.yaml"]
    realplan.load_plan("plan.yaml")


def test_an_earlier_trace_is_replaced(tmp_path):
    plan = samples.write(tmp_path / "plan.yaml", samples.plan())
    for _ in range(2):
        assert "Wrote" in show(plan, "--trace", tmp_path / "trace.json")
