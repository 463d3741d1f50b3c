"""A run that switches plans between two steps is still the one-device run."""

import logging
import signal

import pytest

import realplan
from realplan.planner.correction import corrected_profile, lengths_of, repriced
from realplan.planner.report.measured import read_run
from realplan.runtime.control.signals import StopRequest
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.replanning import replanner
from realplan.runtime.replanning.policy import ReplanningPolicy
from realplan.runtime.replanning.replanner import Replanner, Switch
from realplan.runtime.run import RunSettings, train_on
from tests import tiny
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_asynchrony import versions
from tests.runtime.test_checkpoints import checkpoints, with_training
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run
from tests.runtime.test_training import column

# These runs are too short to pay for anything, so any gain will do. One step after warming up shows a drift.
EAGER = ReplanningPolicy(window_steps=1, shortest_search_s=0, proposals=16_000, least_gain=0, margin=0)
POOR = {"default": {"devices": 1, "micro_batch_sequences": 1}}
# Responses really average about 6 tokens.
WRONG_LENGTHS = {"prompt": {"mean": 4.5, "max": 8}, "response": {"mean": 1.5, "max": 10}}


@pytest.fixture(scope="module")
def job(inputs):
    """A checkpoint waits for its step, so the drift is seen after step 2 however the steps overlap."""
    job = tiny.job(inputs, lengths=WRONG_LENGTHS, pin={"critic_train": {"devices": 1}})
    return with_training(job, steps=4, checkpoint_every=2)


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


@pytest.mark.slow
def test_wrong_lengths_lead_to_another_plan_and_the_same_results(job, train, one_device, caplog, tmp_path):
    caplog.set_level(logging.INFO)
    run = train(job, POOR, adapts=EAGER, verifies=True)
    assert_same_run(run, one_device)
    assert "After step 2, " in caplog.text
    assert "Switching plans: a step would take" in caplog.text

    old, new = (realplan.load_plan(run / name) for name in ("plan-1.yaml", "plan.yaml"))
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert new.calls["critic_train"].layout.mesh == range(1, 2)
    assert column(run, "predicted_s/step") == pytest.approx([old.predict().step_s] * 2 + [new.predict().step_s] * 2)

    moves, runs = tiny.trace_events(run, "Switch"), tiny.trace_events(run, "Run")
    assert {"hand over actor", "hand over critic", "restore actor", "restore critic"} <= {
        event["name"].partition("[")[0] for event in moves
    }
    before, after = ([e for e in runs if (e["args"]["step"] > 2) == is_after] for is_after in (False, True))
    assert {event["tid"] for event in before} == {1} < {event["tid"] for event in after}
    assert max(e["ts"] + e["dur"] for e in before) <= min(e["ts"] for e in moves)
    moved_us = max(e["ts"] + e["dur"] for e in moves)
    assert moved_us <= min(e["ts"] for e in after)

    lines = tiny.read_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines if {"timing_s/search", "timing_s/switch"} & line.keys()] == [3]
    assert lines[2]["timing_s/switch"] * 1e6 >= moved_us - min(event["ts"] for event in moves)
    fourth_us = max(e["ts"] + e["dur"] for e in after)
    assert lines[2]["timing_s/step"] * 1e6 < fourth_us - moved_us

    # The last step is the only one that is warm under the new plan.
    measured = read_run(run)
    assert (measured.steps, measured.step_s) == (2, lines[3]["timing_s/step"])
    profile = realplan.profile(from_run=run, out=tmp_path / "profile.json")
    relearned = realplan.load_plan(run / "plan.yaml", profile=profile).predict().calls["actor_train"].time_s
    assert relearned == pytest.approx(lines[3]["timing_s/update_actor"], rel=1e-3)


@pytest.mark.slow
def test_batches_in_flight_and_their_versions_survive_a_switch(inputs, train):
    """ReMax has two generators."""
    job = job_of(inputs, "remax") | {"lengths": WRONG_LENGTHS, "pin": {"actor_generate": {"devices": "2-3"}}}
    job = with_training(job, steps=5, staleness=1, checkpoint_every=3)
    run, whole = train(job, POOR, adapts=EAGER), train(job, ONE_DEVICE)
    assert_same_run(run, whole)
    assert versions(run) == versions(whole) == {1: 0, 2: 0, 3: 1, 4: 2, 5: 3}
    assert column(run, "greedy_reward/mean") == pytest.approx(column(whole, "greedy_reward/mean"), rel=1e-4)
    generating = sorted(
        (e["args"]["step"], e["tid"]) for e in tiny.trace_events(run, "Run") if e["name"] == "actor_generate"
    )
    assert generating == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 2), (5, 3)]


@pytest.mark.slow
def test_a_run_switches_to_fused_calls_and_back(job, train, one_device, monkeypatch):
    """The decisions are made up, after steps 1 and 3. What the fused steps measure corrects the last plan."""
    calls = {
        "default": {"devices": "0-3", "pp": 2},
        "actor_generate": {"devices": "0-3", "tail": {"samples": 4, "devices": 0}},
        "critic_train": {"devices": "0-3", "pp": 2, "fuse_with": "actor_train"},
    }
    plans = {step: realplan.load_plan({"job": job, "calls": own}) for step, own in {1: calls, 3: POOR}.items()}
    seen = []

    def reconsider(self, step, *_):
        lengths = lengths_of(plans[step].job, seen[-1].lengths)
        return Switch(repriced(plans[step], corrected_profile(plans[step], None, lengths, seen[-1].calls_s)), 1.0)

    monkeypatch.setattr(Replanner, "see", lambda self, sighting: seen.append(sighting))
    monkeypatch.setattr(Replanner, "has_cause", lambda self, step: step in plans)
    monkeypatch.setattr(Replanner, "reconsider", reconsider)
    run = train(job, ONE_DEVICE, adapts=EAGER, verifies=True)
    assert_same_run(run, one_device)
    fused = [
        e for e in tiny.trace_events(run, "Run") if e["name"] in ("actor_train + critic_train", "actor_generate (tail)")
    ]
    assert {event["args"]["step"] for event in fused} == {2, 3}
    line = tiny.read_lines(run / "metrics.jsonl")[2]
    for call, name in {"actor_generate": "gen", "actor_train": "update_actor", "critic_train": "update_critic"}.items():
        assert seen[2].calls_s[call] == pytest.approx(line[f"timing_s/{name}"])
    assert realplan.load_plan(run / "plan-2.yaml").calls["critic_train"].fuse_with == "actor_train"


@pytest.mark.slow
def test_ctrl_c_during_a_search_saves_the_run(job, pool, train, one_device, tmp_path, monkeypatch):
    search_in_subprocess = replanner.search_in_subprocess

    def interrupted(question, must_stop):
        signal.raise_signal(signal.SIGINT)
        return search_in_subprocess(question, must_stop)

    monkeypatch.setattr(replanner, "search_in_subprocess", interrupted)
    # A validation waits for its step too, and saves nothing.
    job = with_training(job, checkpoint_every=None) | {"validation": {"data": job["data"], "every": 2}}
    plan, folder = realplan.load_plan({"job": job, "calls": ONE_DEVICE}), RunFolder(tmp_path / "run")
    prepared, settings = prepare(plan, folder.actor_draft), RunSettings(adapts=EAGER)
    with pytest.raises(KeyboardInterrupt), StopRequest() as stop:
        pool(lambda workers: train_on(workers, plan, prepared, folder, settings=settings, stop=stop))
    folder.release()
    assert checkpoints(folder.path) == ["step-000002"]
    assert_same_run(train(job, ONE_DEVICE, resume=folder.path), one_device)
