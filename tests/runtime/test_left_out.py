"""A sample whose reward is None is in no baseline, loss or denominator."""

import math
from collections import Counter
from functools import cache

import pytest
import torch

import realplan
from realplan.planner.spec.builtin_dataflows import REWARD
from realplan.runtime.algorithms.custom import custom_loss
from realplan.runtime.algorithms.loss import ReplicaSamples
from realplan.runtime.samples.sample import Sample
from tests import tiny
from tests.runtime import test_fused_training
from tests.runtime.plain_algorithms import PlainReinforce
from tests.runtime.test_algorithms import PLANS
from tests.runtime.test_custom import GENERATE, SCORE, manual_blocks, training
from tests.runtime.test_invariance import ONE_DEVICE, assert_matches_plain, assert_same_run
from tests.runtime.test_loss_options import GRPO, PPO, job_of, plain_of
from tests.runtime.test_training import column

REWARDS = """
def picky(data_source, solution_str, ground_truth, extra_info=None):
    total = sum(int(word[1:]) for word in solution_str.split())
    return None if total % 7 in (0, 1, 4) else total % 11 / 10


def never(data_source, solution_str, ground_truth, extra_info=None):
    return None
"""
CASES = {
    "grpo": (GRPO | {"kl_coef": 0.1, "entropy_coef": 0.1}, {}),
    "by sequence": (GRPO | {"loss_aggregation": "sequence_mean"}, {}),
    "and truncated": (GRPO | {"loss_aggregation": "sequence_sum", "mask_truncated": True}, {}),
    "rloo": (GRPO | {"name": "rloo", "kl_coef": 0.05}, {}),
    "remax": (GRPO | {"name": "remax"}, {}),
    "ppo": (PPO, {}),
    "stale ppo": (PPO, {"staleness": 1}),
}


@pytest.fixture(scope="module")
def scored_by(inputs, tmp_path_factory):
    file = tmp_path_factory.mktemp("rewards") / "rewards.py"
    file.write_text(REWARDS)

    def make(function, algorithm, **training):
        job = job_of(inputs, algorithm, **training)
        return job | {"models": job["models"] | {"reward": f"{file}:{function}"}}

    return make


@pytest.fixture(scope="module")
def case(scored_by):
    return lambda name: scored_by("picky", CASES[name][0], **CASES[name][1])


@pytest.fixture(scope="module")
def one_device(case, train):
    return cache(lambda name: train(case(name), ONE_DEVICE))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_except("grpo")
def test_one_device_matches_plain_torch(case, one_device, name):
    assert_matches_plain(one_device(name), plain_of(case(name)))
    assert 0 < min(column(one_device(name), "actor/left_out_ratio")) < 1


def test_the_job_has_groups_of_every_size_and_an_empty_minibatch(one_device):
    lines = tiny.read_lines(one_device("grpo") / "rollouts.jsonl")
    scored = [(line["step"], line["sample"]) for line in lines if line["reward"] is not None]
    sizes = Counter((step, sample // 3) for step, sample in scored)
    assert len(sizes) < 9
    assert set(sizes.values()) == {1, 2, 3}
    assert len({(step, sample < 4) for step, sample in scored}) < 6


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_except("grpo-reallocation.*")
def test_plan_matches_one_device(case, train, one_device, name, plan):
    run = train(case(name), PLANS[plan])
    assert_same_run(run, one_device(name))
    for metric in ("actor/entropy", "actor/ppo_kl", "actor/left_out_ratio"):
        assert column(run, metric) == pytest.approx(column(one_device(name), metric), abs=1e-4)


@pytest.mark.parametrize("plan", test_fused_training.PLANS)
@pytest.mark.slow
def test_fused_trainers_match_one_device(case, train, one_device, plan):
    assert_same_run(train(case("ppo"), test_fused_training.PLANS[plan]), one_device("ppo"))


@pytest.mark.slow
def test_a_resumed_run_counts_the_updates_of_empty_minibatches(case, train, one_device):
    stopped = train(case("grpo"), ONE_DEVICE, steps=2)
    assert_same_run(train(case("grpo"), PLANS["tp and pp"], resume=stopped), one_device("grpo"))


@pytest.mark.parametrize("algorithm", [GRPO, PPO], ids=["grpo", "ppo"])
@pytest.mark.slow_except("ppo")
def test_a_step_with_no_reward_at_all_has_no_gradient(scored_by, train, algorithm):
    run = train(scored_by("never", algorithm), PLANS["reallocation and offload"], steps=1)
    (metrics,) = tiny.read_lines(run / "metrics.jsonl")
    assert [metrics[f"actor/{name}"] for name in ("loss", "grad_norm", "left_out_ratio")] == [0, 0, 1]
    assert all(map(math.isfinite, metrics.values()))


def test_the_manuals_prepare_keeps_them_out_of_its_baseline(scored_by, train, tmp_path):
    _, source, aware = manual_blocks()[:3]
    (tmp_path / "own.py").write_text(f"{source}\n{aware}")
    calls = training("reward", prepare=f"{tmp_path}/own.py:centre", loss=f"{tmp_path}/own.py:reinforce")
    job = scored_by("picky", {"name": "custom", "calls": GENERATE | SCORE | calls})

    as_one_group = PlainReinforce(job | {"batch": job["batch"] | {"samples_per_prompt": 9}})
    assert_matches_plain(train(job, {"default": {"devices": "0-2"}}), as_one_group)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [("samples", r"let it take \(samples, left_out\)"), ("samples, left_out", "returned NaN as 'total'")],
)
def test_a_prepare_that_would_spread_nan_is_named(tmp_path, parameters, message):
    (tmp_path / "own.py").write_text(
        f"def prepare({parameters}):\n    return [{{'total': sum(s['reward'] for s in samples)}}] * len(samples)\n"
        "def loss(logprobs, sample): ...\n"
    )
    samples, inputs = [Sample(n, 0, 1, 1) for n in (0, 1)], [{"reward": torch.tensor([r])} for r in (1, math.nan)]
    loss = custom_loss(f"{tmp_path}/own.py:loss", f"{tmp_path}/own.py:prepare")
    with pytest.raises(realplan.RunError, match=message):
        loss.prepare(None, ReplicaSamples(samples, inputs, [REWARD], samples, lambda values: values))
