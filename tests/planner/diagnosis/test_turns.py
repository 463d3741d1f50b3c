"""What `diagnose` reads of an agent's turns, from each framework's log."""

import pytest

from realplan.planner.frameworks.check import check
from tests.planner.diagnosis import logs
from tests.planner.diagnosis.logs import LENGTHS, A

pytestmark = pytest.mark.usefixtures("without_changes")

AGENT = {f"{A}.rollout.multi_turn.enable": True, f"{A}.rollout.multi_turn.max_assistant_turns": 8}
# A prompt, four turns of the model's, and three answers that take 12 s each.
TURNS = {"val-aux/num_turns/mean": 2, "num_turns/mean": "np.float64(8.0)", "timing_s/agent_loop/tool_calls/mean": 36}


def test_verls_turns_and_tools_are_priced_and_reach_check_through_the_correction(diagnosed):
    diagnosis = diagnosed(logs.verl_dump(AGENT) + logs.verl_steps(metrics=LENGTHS | TURNS, gen=90))
    found = diagnosis.to_dict()
    assert found["turns"] == {"turns": 4, "observation": None, "time_per_turn_s": 12}
    assert found["stages"]["gen"]["predicted_s"] > 36
    assert not found["unmodelled"]
    assert "The mean sample has 4.0 turns" in str(diagnosis)
    assert any("Generation waits for tools" in finding for finding in diagnosis.findings)

    verdict = check(None, logs.verl_words(AGENT), device="h100", profile=diagnosis.profile, advise=False)
    assert verdict.prediction.step_s == pytest.approx(found["stages"]["step"]["measured_s"], rel=0.02)
    assert not verdict.to_dict()["unmodelled"]
    assert "How many turns" not in str(verdict)


def test_an_agent_whose_log_counts_no_turns_is_asked_for_them(diagnosed):
    diagnosis = diagnosed(logs.verl_dump(AGENT) + logs.verl_steps(gen=300))
    assert diagnosis.to_dict()["turns"] is None
    assert "How many turns does a sample take? The config allows up to 8." in diagnosis.to_dict()["assumptions"][0]
    assert any("turns that the log does not count" in finding for finding in diagnosis.findings)


def test_a_prompt_and_one_response_are_no_agent(diagnosed):
    diagnosis = diagnosed(logs.verl_dump() + logs.verl_steps(metrics=LENGTHS | {"num_turns/mean": 2}))
    assert diagnosis.to_dict() == diagnosed(logs.verl_dump() + logs.verl_steps()).to_dict()


def slime_log(with_rounds):
    drawn = {"rollout/response_len/mean": 2400.0, "rollout/response_len/max": 3200}
    timers = {"perf/non_generation_time/mean": 6.0, "perf/non_generation_time/max": 20.0, "perf/rollout_time": 50.0}
    rounds = {"multi_turn/multi_turn_metric/round_number_mean": 4.0, "multi_turn/multi_turn_metric/round_number_max": 9}
    steps = (
        f"perf {step}: {drawn | timers}\n" + f"multi_turn {step}: {rounds}\n" * with_rounds + logs.slime_training(step)
        for step in range(3)
    )
    return f"+ {logs.SLIME} --custom-generate-function-path a.b\n{''.join(steps)}"


@pytest.mark.parametrize(("with_rounds", "overrides"), [(True, []), (False, ["lengths.turns=4"])])
def test_slimes_observations_are_what_its_responses_have_beyond_the_drawn_tokens(diagnosed, with_rounds, overrides):
    found = diagnosed(slime_log(with_rounds), overrides=overrides).to_dict()
    assert found["turns"] == {"turns": 4, "observation": 200, "time_per_turn_s": 2}
    assert (found["lengths"]["response"]["mean"], found["lengths"]["response"]["max"]) == (3000, 4000)


def test_areals_turns_make_an_agent_of_a_config_that_shows_none(diagnosed):
    row = "│ eval-rollout/num_turns │  9.0000e+00 │ rollout/num_turns │  2.5000e+00 │\n"
    found = diagnosed(logs.AREAL + "".join(logs.areal_step(step) + row for step in (1, 2, 3))).to_dict()
    assert found["turns"]["turns"] == 2.5
    assert any("--set environment={}. Give check that too." in each for each in found["assumptions"])
