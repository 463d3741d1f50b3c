"""Learning an agent's turns, observations and waits from a run that is written here by hand."""

import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.report.profiles import profile_summary
from tests import tiny
from tests.planner.report.test_show import show
from tests.profiler.test_from_run_levers import CALLS, LONG_TAILED, learn, step, write_run

AGENT = LONG_TAILED | {
    "environment": {"class": "game.py:Game", "max_turns": 8, "time_per_turn_s": 0.1},
    "lengths": LONG_TAILED["lengths"] | {"turns": 2, "observation": 10},
}
METRICS = {"turns/mean": 4, "observation_length/mean": 50, "timing_s/turn/mean": 3}
METRICS |= {"timing_s/wait/mean": 12, "timing_s/wait/max": 20}


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", AGENT, [step(rounds_s=(21,), **METRICS)] * 3)


def flat(text):
    return " ".join(str(text).split())


def test_a_plan_is_then_priced_with_what_the_run_had(run):
    profile = learn(run)
    assert "Time of an answer: 3 s, where the job assumed 0.1 s" in profile_summary(profile)
    plan = realplan.load_plan({"job": AGENT, "calls": CALLS}, profile=profile)
    figures = plan.predict().rollouts
    assert (figures.turns, figures.observation, figures.trained_tokens, figures.wait_s) == (4, 50, 150, 12)
    assert figures.longest_wait_s == pytest.approx(20, rel=0.03)
    assert profile.observed.slowdowns[0].factor == pytest.approx(1, abs=0.1), "the waits do not pass for a slow engine"
    assert "Measured: a sample has 4 turns, with observations of 50 tokens. Measured: an answer takes 3 s" in flat(plan)
    assert not any("environment" in doubt for doubt in plan.predict().doubts)


def test_neither_queueing_nor_a_tools_last_turn_changes_the_time_of_an_answer(tmp_path):
    queued = METRICS | {"timing_s/wait/mean": 36, "timing_s/wait/max": 60}
    assert learn(write_run(tmp_path / "a", AGENT, [step(**queued)] * 2)).observed.turn_time.mean_s == 3
    tools = AGENT | {"environment": {"tools": "tools.py:add"}}
    assert learn(write_run(tmp_path / "b", tools, [step(**METRICS)] * 2)).observed.turn_time.mean_s == 4


def test_it_yields_to_a_job_that_has_changed(run):
    profile = learn(run)

    def priced(*changes):
        return CostModel(realplan.load_job(AGENT, changes), profile).job

    assert priced("environment.time_per_turn_s=7").environment.time_per_turn_s == 7
    assert priced("environment.max_turns=3").lengths.turns == 3
    assert priced("lengths.turns=6").lengths.turns == 6
    assert priced("environment={tools: tools.py:add, time_per_turn_s: 0.1}").environment.time_per_turn_s == 3


def test_show_and_diagnose_set_the_turns_beside_those_assumed(run):
    assert "turns 2.0 4.0" in flat(show("--run", run))
    finding = "A sample has 4 turns and waits 12.0 s for the environment and for the engine's next step, against 2 and"
    assert finding in flat(realplan.diagnose(run))


def test_a_file_of_rollouts_gives_the_turns_unless_the_job_does(tmp_path):
    samples = [(1, 30, 30), (3, 100, 60), (5, 200, 120)]
    keys = "turns", "response_tokens", "trained_tokens"
    tiny.write_lines(tmp_path / "rollouts.jsonl", [dict(zip(keys, each, strict=True)) for each in samples])
    job = AGENT | {"lengths": {"prompt": 100, "response": {"file": str(tmp_path / "rollouts.jsonl"), "max": 4096}}}
    for changes, expected in [({}, (3, 20)), ({"lengths.turns": 2}, (2, None)), ({"environment": None}, (None, None))]:
        lengths = realplan.load_job(job, changes).lengths
        assert (lengths.turns, lengths.observation) == expected
