"""Moving the last unfinished samples to a few replicas changes no result."""

import json

import pytest

from tests import tiny
from tests.runtime.test_invariance import ONE_DEVICE, ONE_SLOT_GIB, assert_same_run

ON_THE_FIRST = {"devices": "0-3", "tail": {"samples": 6, "devices": 0}}
PLANS = {
    "all inference beside the tail": {"default": {"devices": "1-3"}, "actor_generate": ON_THE_FIRST},
    "none beside it": {"default": {"devices": "0-3"}, "actor_generate": ON_THE_FIRST},
    "some beside it, with reallocation and offload": {
        "default": {"devices": "0-3", "pp": 2, "offload": True},
        "actor_generate": {"devices": "0-3", "tp": 2, "tail": {"samples": 7, "devices": "2-3"}},
        "critic_infer": {"devices": "0-1", "pp": 2},
        "reward_infer": {"devices": 1, "offload": True},
    },
    "weights shared with the trainer, and two replicas that stay": {
        "default": {"devices": "0-3", "offload": True},
        "actor_generate": {"devices": "0-3", "offload": True, "tail": {"samples": 7, "devices": "1-2"}},
        "reference_infer": {"devices": 3},
    },
    "a tail that had not begun": {
        "default": {"devices": 2},
        "actor_generate": ON_THE_FIRST
        | {"devices": "0-1", "kv_cache_gib": ONE_SLOT_GIB, "tail": {"samples": 11, "devices": 0}},
    },
    "no tail left": {
        "default": {"devices": 1},
        "actor_generate": ON_THE_FIRST | {"tail": {"samples": 1, "devices": 0}},
    },
}


def job_of(inputs, **changes):
    validation = {"data": str(inputs / "prompts.jsonl"), "every": 2}
    return tiny.job(inputs, **{"batch": {"prompts": 12, "minibatches": 2}, "validation": validation} | changes)


def assert_same_run_and_validation(run, baseline):
    assert_same_run(run, baseline)
    validated, expected = (tiny.read_lines(own / "validation.jsonl") for own in (run, baseline))
    assert [line["response"] for line in validated] == [line["response"] for line in expected]


@pytest.fixture(scope="module")
def one_device(inputs, train):
    return train(job_of(inputs), ONE_DEVICE)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow_except("some beside it.*")
def test_plan_matches_one_device(inputs, train, one_device, name):
    run = train(job_of(inputs), PLANS[name], verifies=True)
    assert_same_run_and_validation(run, one_device)


@pytest.mark.slow
def test_the_trace_shows_inference_while_the_tail_decodes(inputs, train):
    job = job_of(inputs, lengths={"prompt": 8, "response": 120}, sampling={"stop": ["w1"]}, validation=None)
    run = train(job, PLANS["all inference beside the tail"], steps=1)
    events = [event for event in json.loads((run / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    (tail,) = (event for event in events if event["name"] == "actor_generate (tail)")
    early = [event for event in events if event["name"] == "reward_infer (finished)"]
    assert (tail["tid"], sorted(event["tid"] for event in early)) == (0, [1, 2, 3])
    assert any(event["ts"] < tail["ts"] + tail["dur"] and tail["ts"] < event["ts"] + event["dur"] for event in early)


@pytest.mark.slow
def test_a_reward_function_scores_both_parts_of_groups(inputs, train):
    models = {"actor": str(inputs / "actor"), "reward": f"{inputs}/rewards.py:even_share"}
    job = tiny.job(inputs, algorithm="grpo", models=models, batch={"prompts": 3, "samples_per_prompt": 4})
    run, baseline = train(job, PLANS["all inference beside the tail"]), train(job, ONE_DEVICE)
    assert_same_run(run, baseline)
    for name in ("reward_extra/words/mean", "response_length/mean"):
        assert len({tiny.read_lines(own / "metrics.jsonl")[0][name] for own in (run, baseline)}) == 1


@pytest.mark.slow
def test_two_generations_in_either_order(inputs, train):
    """With the greedy calls first, their reward must wait until the trainer's lengths are known."""
    job = tiny.job(inputs, algorithm={"name": "remax", "kl_coef": 0}, batch={"prompts": 8})
    order = ["actor_generate_greedy", "reward_infer_greedy", "actor_generate", "reward_infer", "actor_train"]
    baseline = train(job, ONE_DEVICE, order)
    calls = PLANS["all inference beside the tail"] | {"actor_generate_greedy": ON_THE_FIRST}
    for own in (order, None):
        assert_same_run(train(job, calls, own), baseline)
