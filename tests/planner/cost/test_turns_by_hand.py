"""Eight agents on one ideal device, each with 4 turns and 3 observations of 128 in its 768 tokens."""

import numpy as np
import pytest

from tests.planner.cost import ideal

LENGTHS = {"prompt": 256, "response": 768, "turns": 4, "observation": 128}
SLOW = {"class": "game.py:Game", "time_per_turn_s": 100, "turn_deviation_s": 0}


@pytest.fixture(autouse=True)
def _ideal(monkeypatch):
    ideal.idealize(monkeypatch)


def plan(environment, call=None, lengths=LENGTHS, **changes):
    changes |= {"environment": environment, "lengths": lengths} if environment else {}
    return ideal.plan({"devices": 0} | (call or {}), "generate", **changes)


def generation_s(*arguments, **changes):
    return plan(*arguments, **changes).predict().calls["actor_generate"].time_s


def test_an_observed_token_takes_the_arithmetic_of_a_drawn_one_but_for_the_head():
    heads_s = 8 * 3 * 128 * 2 * ideal.TABLE / 1e12
    assert generation_s(None) - generation_s("game.py:Game") == pytest.approx(heads_s, rel=0.05)


def test_an_observation_reads_the_weights_in_a_step_that_is_taken_anyway():
    share = generation_s("game.py:Game", device=ideal.TRAFFIC) / generation_s(None, device=ideal.TRAFFIC)
    assert 384 / 768 < share < 0.53


@pytest.mark.parametrize(
    ("changes", "waits_s"),
    [({}, 400), ({"class": None, "tools": "tools.py:add"}, 300), ({"concurrency": 2}, 8 * 400 / 2)],
    ids=["a class answers every turn", "tools all but the last", "two at a time"],
)
def test_slow_answers_hide_all_computing_but_a_samples_own(changes, waits_s):
    computing_s = generation_s("game.py:Game")
    assert waits_s < generation_s(SLOW | changes) < waits_s + 0.4 * computing_s


def test_a_step_waits_for_the_unluckiest():
    """The largest of n exponential times has a mean of 1 + 1/2 + ... + 1/n."""
    one_turn = {"prompt": 256, "response": 768, "turns": 1}
    expected_s = 100 * sum(1 / n for n in range(1, 9))
    assert generation_s(SLOW | {"turn_deviation_s": 100}, lengths=one_turn) == pytest.approx(expected_s, rel=0.07)


@pytest.mark.parametrize("deviation_s", [300, 1000, 3000])
def test_rare_slow_answers_are_waited_for(deviation_s):
    shape = (100 / deviation_s) ** 2
    drawn_s = np.random.default_rng(0).gamma(4 * shape, 100 / shape, (100_000, 8)).max(axis=1).mean()
    assert generation_s(SLOW | {"turn_deviation_s": deviation_s}) == pytest.approx(drawn_s, rel=0.15)


def test_without_turns_a_slow_environment_is_taken_at_its_limit_and_a_free_one_changes_nothing():
    lengths = {"prompt": 256, "response": 768}
    assert generation_s(SLOW | {"max_turns": 6}, lengths=lengths) == pytest.approx(600, abs=1)
    assert generation_s({"class": "game.py:Game", "max_turns": 6}, lengths=lengths) == generation_s(None)


def test_a_tail_waits_for_pending_answers_and_replays_the_turns_of_a_class():
    lengths = LENGTHS | {"response": {"mean": 768, "max": 4000}}
    paused = {"devices": "0-1", "tail": {"samples": 4, "devices": 1}}

    def pause_s(environment):
        environment = SLOW | environment | {"max_turns": 4}
        return generation_s(environment, paused, lengths) - generation_s(environment, {"devices": "0-1"}, lengths)

    assert pause_s({"class": None, "tools": "tools.py:add"}) == pytest.approx(100, abs=1)
    assert pause_s({}) == pytest.approx(100 + 300, abs=1)


def test_memory_is_planned_for_a_whole_sample_that_is_prefilled_again():
    """Eight prompts fill only 2,048 tokens of the budget, and eight samples 8,192."""
    budgets = {"micro_batch_tokens": 8192, "kv_cache_gib": 1}
    long_prompts = plan(None, budgets, batch={"prompts": 32}).predict().peak_tensor_gib
    assert plan(SLOW, budgets).predict().peak_tensor_gib == pytest.approx(long_prompts, abs=0.002)
    assert plan(None, budgets).predict().peak_tensor_gib < long_prompts - 0.05
