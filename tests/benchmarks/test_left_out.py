"""The fit of real steps, on made-up runs."""

from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.real_steps.runs import run_of
from benchmarks.real_steps.solver import Fit, constants

ROW = {"framework": "verl", "path": "log", "gpu": "H100", "gpus": 2, "shape_as": "Qwen/Qwen2.5-0.5B"}
ROW |= {"rollout_engine": "vllm", "prompts": 8, "samples_per_prompt": 2, "minibatch_prompts": 8, "response_cap": 256}
ROW |= {"dynamic_batch": True, "max_tokens_per_gpu": 4096, "response_mean": 100}


def run(source, update_s):
    return run_of(defaultdict(lambda: None, ROW, source_repo=f"{source}/logs", update_actor_s=update_s))


def test_the_fit_follows_its_sources_and_not_the_one_that_is_left_out():
    ours, theirs = run("ours", 0.9), run("theirs", 0.7)
    slower = replace(theirs, row=theirs.row | {"update_actor_s": 1.2})
    fit, other = Fit([ours, theirs]), Fit([ours, slower])
    assert fit.values(without="theirs") == pytest.approx(other.values(without="theirs"))
    assert fit.values() != pytest.approx(other.values(), rel=0.05)
    with constants(fit.values(without="theirs")):
        assert ours.predicted_s()["update_actor"] == pytest.approx(0.9, rel=0.1)
