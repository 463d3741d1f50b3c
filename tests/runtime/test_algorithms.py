"""Each algorithm matches a plain implementation on one device, and that run under every kind of plan."""

from functools import cache

import numpy as np
import pytest

import realplan
from tests import tiny
from tests.runtime.plain_algorithms import PlainCriticless, PlainOffline
from tests.runtime.plain_ppo import PlainActor, PlainPpo
from tests.runtime.test_invariance import (
    ONE_DEVICE,
    assert_close,
    assert_matches_plain,
    assert_same_run,
    assert_same_update,
    responses,
)

ONLINE = {
    "grpo": {"name": "grpo", "kl_coef": 0.02, "loss_aggregation": "sequence_mean"},
    "dr. grpo": {"name": "grpo", "kl_coef": 0, "scale_advantages": False, "loss_aggregation": "sequence_sum"},
    "dapo": {"name": "grpo", "kl_coef": 0, "clip_low": 0.05, "clip_high": 0.28},
    "gspo": {
        "name": "grpo",
        "kl_coef": 0,
        "importance_ratio": "sequence",
        "loss_aggregation": "sequence_mean",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
    },
    "rloo": {"name": "rloo", "kl_coef": 0.05},
    "remax": {"name": "remax", "kl_coef": 0.01},
}
OFFLINE = {
    "sft": {"name": "sft"},
    "sft by sequence": {"name": "sft", "loss_aggregation": "sequence_mean"},
    "dpo": {"name": "dpo", "beta": 0.2},
}
PLANS = {
    "dp with idle replicas": {"default": {"devices": "0-3", "micro_batch_sequences": 2}},
    "tp and pp": {"default": {"devices": "0-3", "tp": 2, "pp": 2, "micro_batch_tokens": 36}},
    "reallocation and offload": {
        "default": {"devices": "1-3", "offload": True},
        "actor_train": {"devices": "0-3", "pp": 2, "micro_batch_tokens": 36, "offload": True},
    },
}


def job_of(inputs, name):
    """The minibatches' border cuts through a group, and the clipping is tight enough to be reached."""
    if name in ONLINE:
        algorithm = {"clip_low": 0.03, "clip_high": 0.03} | ONLINE[name]
        return tiny.job(inputs, algorithm=algorithm, batch={"prompts": 3, "samples_per_prompt": 3, "minibatches": 2})
    return tiny.job(
        inputs, algorithm=OFFLINE[name], data=str(inputs / ("pairs.jsonl" if name == "dpo" else "answers.jsonl"))
    )


@pytest.fixture(scope="module")
def one_device(inputs, train):
    return cache(lambda name: train(job_of(inputs, name), ONE_DEVICE))


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.slow_except("grpo")
def test_online_algorithm_matches_plain_torch(inputs, one_device, name):
    assert_matches_plain(one_device(name), PlainCriticless(job_of(inputs, name)))
    assert max(line["actor/pg_clipfrac"] for line in tiny.read_lines(one_device(name) / "metrics.jsonl")) > 0


@pytest.mark.parametrize("name", OFFLINE)
def test_offline_algorithm_matches_plain_torch(inputs, one_device, name):
    job, run = job_of(inputs, name), one_device(name)
    plain, rows = PlainOffline(job), tiny.read_lines(inputs / job["data"])
    order = [rows[index] for epoch in (0, 1) for index in np.random.default_rng([3, epoch]).permutation(len(rows))]
    assert_close(tiny.read_lines(run / "metrics.jsonl"), [plain.step(order[first : first + 7]) for first in (0, 7, 14)])
    assert_same_update(run, plain.actor.state_dict())


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", ["grpo", "dr. grpo", "gspo", "rloo", "remax", "sft", "dpo"])
@pytest.mark.slow_except("grpo-reallocation.*", "sft-dp.*")
def test_plan_matches_one_device(inputs, train, one_device, name, plan):
    assert_same_run(train(job_of(inputs, name), PLANS[plan]), one_device(name))


@pytest.mark.slow
def test_bf16_trains_close_to_fp32_on_the_same_responses(inputs, train, one_device):
    job = job_of(inputs, "sft")
    run = train(job | {"training": job["training"] | {"dtype": "bf16"}}, PLANS["tp and pp"])
    for rough, exact in zip(*(tiny.read_lines(own / "metrics.jsonl") for own in (run, one_device("sft"))), strict=True):
        assert 0 < abs(rough["actor/loss"] / exact["actor/loss"] - 1) < 0.01
        assert rough["actor/grad_norm"] == pytest.approx(exact["actor/grad_norm"], rel=0.05)


@pytest.mark.parametrize("keys", [{"micro_batch_tokens": 35}, {"micro_batch_sequences": 3}])
def test_a_micro_batch_must_hold_whole_pairs(inputs, keys):
    with pytest.raises(realplan.InputError, match=r"actor_train: micro_batch_.* pair"):
        realplan.load_plan({"job": job_of(inputs, "dpo"), "calls": {"default": {"devices": 0, **keys}}})


@pytest.mark.slow
def test_remax_with_a_reward_function(inputs, train):
    job = job_of(inputs, "remax") | {
        "models": {"actor": str(inputs / "actor"), "reward": f"{inputs}/rewards.py:even_share"}
    }
    baseline = train(job, ONE_DEVICE)
    assert_same_run(
        train(job, PLANS["dp with idle replicas"] | {"actor_generate_greedy": {"devices": "1-2"}}), baseline
    )
    first = tiny.read_lines(baseline / "metrics.jsonl")[0]
    words = [len(text.split()) for text, _ in responses(baseline)[:9]]
    assert first["reward_extra/words/mean"] == pytest.approx(np.mean(words))
    assert "greedy_reward/mean" in first


@pytest.mark.slow
def test_critic_from_a_sequence_classifier_keeps_its_head(inputs, train):
    job = tiny.job(inputs)
    job["models"]["critic"] = str(inputs / "reward")
    assert_matches_plain(train(job, {"default": {"devices": "0-3", "tp": 2, "pp": 2}}), PlainPpo(job))


@pytest.mark.slow
def test_generation_alone_scores_and_saves_no_model(inputs, train):
    job = tiny.job(inputs, algorithm="generate", batch={"prompts": 3, "samples_per_prompt": 2})
    run, plain = train(job, ONE_DEVICE), PlainActor(job)
    prompts = tiny.read_lines(inputs / "prompts.jsonl")
    lines = tiny.read_lines(run / "rollouts.jsonl")
    assert len(lines) == 18
    for line in lines:
        tokens, start = plain.draw(line["step"], line["sample"], prompts[line["row"]]["prompt"])
        assert [(line["response"], line["response_tokens"])] == plain.texts([{"tokens": tokens, "start": start}])
        assert line["versions"] == [0, 0]
        assert line["reward"] == pytest.approx(plain.reward(tokens[None]).logits.item(), abs=1e-4)
    assert not (run / "actor").exists()
    for plan in ("dp with idle replicas", "tp and pp"):
        assert responses(train(job, PLANS[plan])) == responses(run)
