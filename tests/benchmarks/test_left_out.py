"""The fit of real steps, on made-up runs."""

from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.real_steps.runs import further_syncs, run_of
from benchmarks.real_steps.solver import Fit, constants

ROW = {"framework": "verl", "path": "log", "gpu": "H100", "gpus": 2, "shape_as": "Qwen/Qwen2.5-0.5B"}
ROW |= {"rollout_engine": "vllm", "prompts": 8, "samples_per_prompt": 2, "minibatch_prompts": 8, "response_cap": 256}
ROW |= {"dynamic_batch": True, "max_tokens_per_gpu": 4096, "response_mean": 100}


def run(source, update_s, **cells):
    return run_of(defaultdict(lambda: None, ROW | cells, source_repo=f"{source}/logs", update_actor_s=update_s))


def test_the_fit_follows_its_sources_and_not_the_one_that_is_left_out():
    ours, theirs = run("ours", 0.9), run("theirs", 0.7)
    slower = replace(theirs, row=theirs.row | {"update_actor_s": 1.2})
    fit, other = Fit([ours, theirs]), Fit([ours, slower])
    assert fit.values(without="theirs") == pytest.approx(other.values(without="theirs"))
    assert fit.values() != pytest.approx(other.values(), rel=0.05)
    with constants(fit.values(without="theirs")):
        assert ours.predicted_s()["update_actor"] == pytest.approx(0.9, rel=0.1)


def test_a_run_that_was_still_warming_up_is_not_fitted_on():
    steady, cold = run("ours", 0.9), run("theirs", 9, notes="its times look dominated by warm-up")
    assert Fit([steady, cold]).stages == [("ours", "update_actor")]


def test_a_sync_is_fitted_on_once_even_where_the_rounds_of_generation_are_unknown():
    counted, filtered = run("a", 1, weight_sync_s=2), run("b", 1, weight_sync_s=3, notes="rounds unknown")
    swept, untimed = run("c", 1, weight_sync_s=4, step_s=9), run("c", 1)
    syncs = further_syncs([counted, filtered], [swept, untimed])
    assert [sync.measured_s for sync in syncs] == [{"update_weights": 3}, {"update_weights": 4}]


def test_a_logged_mfu_gives_back_the_mean_length():
    """Qwen2.5-0.5B has 494M parameters and 24 layers of 14 heads of 64. The mean square is 1.5 squared means."""
    flops = 16 * (6 * 494e6 * 400 + 12 * 24 * 14 * 64 * 1.5 * 400**2)
    logged = run("ours", 0.5, response_mean=None, mfu_logged=flops / (2 * 0.5 * 989e12))
    assert logged.lengths.mean == pytest.approx(400, rel=0.01)
