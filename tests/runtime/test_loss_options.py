"""Each option of the loss, and each name for a set of them, matches a plain implementation under any plan."""

from functools import cache

import pytest

import realplan
from tests import tiny
from tests.runtime.plain_algorithms import PlainCriticless
from tests.runtime.plain_ppo import PlainPpo
from tests.runtime.test_algorithms import PLANS
from tests.runtime.test_asynchrony import PlainStalePpo
from tests.runtime.test_invariance import ONE_DEVICE, assert_matches_plain, assert_same_run
from tests.runtime.test_training import column

GRPO = {"name": "grpo", "kl_coef": 0, "clip_low": 0.2, "clip_high": 0.2}
PPO = {"name": "ppo", "gamma": 1, "value_clip": 0.5, "clip_low": 0.2, "clip_high": 0.2}
PAPERS = {
    "gspo": {"importance_ratio": "sequence", "loss_aggregation": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "dr_grpo": {"scale_advantages": False, "loss_aggregation": "sequence_sum"},
    "cispo": {"policy_loss": "cispo", "clip_low": 1, "clip_high": 4},
}
# For each case: the algorithm, the option under test, and keys of `training`.
CASES = {
    "dual_clip": (GRPO, {"dual_clip": 1.1}, {}),
    "dual_clip of ppo": (PPO, {"dual_clip": 1.1}, {}),
    "kl_clamp": (GRPO | {"kl_coef": 0.1}, {"kl_clamp": 1}, {}),
    "kl_clamp in the reward": (GRPO | {"name": "rloo", "kl_coef": 0.1, "kl_estimator": "k3"}, {"kl_clamp": 1}, {}),
    "entropy_coef": (GRPO | {"loss_aggregation": "sequence_mean"}, {"entropy_coef": 0.5}, {}),
    "entropy_coef of ppo": (PPO, {"entropy_coef": 0.5}, {}),
    "policy_loss": (GRPO, {"policy_loss": "cispo"}, {}),
    "importance_cap": (PPO, {"importance_cap": 1.02}, {"staleness": 1}),
    # In fp32 the weight is 1, so only a cap below that shows it.
    "importance_cap without staleness": (PPO, {"importance_cap": 0.5}, {"staleness": 0}),
    "mask_truncated": (GRPO, {"mask_truncated": True}, {}),
    "mask_truncated of ppo": (PPO, {"mask_truncated": True}, {}),
    "adam_betas": (GRPO, {}, {"adam_betas": [0.5, 0.6]}),
    "adam_epsilon": (GRPO, {}, {"adam_epsilon": 1e-3}),
}


class PlainCappedPpo(PlainStalePpo):
    def experience(self, step, index, prompt):
        sample = super().experience(step, index, prompt)
        return sample | {"weight": sample["weight"].clamp(max=self.algorithm.get("importance_cap", 1e9))}


def job_of(inputs, algorithm, **training):
    job = tiny.job(inputs, algorithm=algorithm, batch={"prompts": 3, "samples_per_prompt": 3, "minibatches": 2})
    return job | {"training": job["training"] | training}


def case_of(inputs, name):
    algorithm, option, training = CASES[name]
    return job_of(inputs, algorithm | option, **training)


def plain_of(job):
    if "staleness" in job["training"]:
        return PlainCappedPpo(job)
    return (PlainPpo if job["algorithm"]["name"] == "ppo" else PlainCriticless)(job)


@pytest.fixture(scope="module")
def one_device(inputs, train):
    return cache(lambda name: train(case_of(inputs, name), ONE_DEVICE))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_except("dual_clip", "policy_loss")
def test_option_matches_plain_torch_and_changes_the_gradient(inputs, one_device, name):
    run, (algorithm, _, training) = one_device(name), CASES[name]
    assert_matches_plain(run, plain_of(case_of(inputs, name)))
    without = plain_of(job_of(inputs, algorithm, **{key: training[key] for key in training.keys() & {"staleness"}}))
    rollouts = tiny.read_lines(run / "rollouts.jsonl")
    steps = [without.step(step, [line["prompt"] for line in rollouts if line["step"] == step]) for step in (1, 2)]
    assert column(run, "actor/grad_norm")[:2] != pytest.approx([line["actor/grad_norm"] for _, line in steps], rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("name", CASES)
def test_option_matches_one_device(inputs, train, one_device, name, plan):
    assert_same_run(train(case_of(inputs, name), PLANS[plan]), one_device(name))


@pytest.mark.slow
def test_the_options_together_resume_under_another_plan_and_match_one_device(inputs, train):
    options = {"dual_clip": 1.01, "kl_clamp": 1, "entropy_coef": 0.5, "importance_cap": 1.02, "mask_truncated": True}
    job = job_of(inputs, GRPO | options | {"kl_coef": 0.1}, staleness=1, adam_betas=[0.5, 0.6], adam_epsilon=1e-3)
    run = train(job, PLANS["tp and pp"], resume=train(job, ONE_DEVICE, steps=1))
    assert_same_run(run, train(job, ONE_DEVICE))
    for share in ("pg_clipfrac_lower", "importance_capfrac", "left_out_ratio"):
        assert 0 < max(column(run, f"actor/{share}")) < 1


@pytest.mark.parametrize("name", PAPERS)
@pytest.mark.slow
def test_a_name_trains_as_its_paper_says(inputs, train, name):
    run = train(job_of(inputs, name), PLANS["tp and pp"])
    assert_matches_plain(run, PlainCriticless(job_of(inputs, GRPO | PAPERS[name])))


@pytest.mark.parametrize("name", PAPERS)
def test_a_plan_keeps_the_name_and_what_the_job_overrides(inputs, tmp_path, name):
    overrides = {"clip_low": 0.2, "loss_aggregation": "token_mean", "kl_coef": 0.1}
    plan = realplan.load_plan({"job": job_of(inputs, {"name": name, **overrides}), "calls": ONE_DEVICE})
    plan.save(tmp_path / "plan.yaml")
    job = realplan.load_job(tmp_path / "plan.yaml")
    spelled_out = realplan.load_job(job_of(inputs, GRPO | PAPERS[name] | overrides))
    assert job.algorithm.model_dump() == spelled_out.algorithm.model_dump() | {"name": name}
    assert job.dataflow == spelled_out.dataflow
    with pytest.raises(realplan.InputError, match=f"{name} compares a prompt's samples"):
        realplan.load_job(tiny.job(inputs, algorithm=name))


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "cispo", "dual_clip": 3}, "cispo's loss has no dual clip"),
        ({"name": "ppo", "policy_loss": "cispo", "dual_clip": 3}, "cispo's loss has no dual clip"),
        ({"name": "gspo", "kl_clamp": 10}, "kl_clamp .* kl_coef is 0"),
        ({"name": "ppo", "kl_clamp": 10}, "kl_clamp bounds only k3, and kl_estimator is k1"),
        ({"name": "dr_grpo", "gamma": 1}, "dr_grpo has no option 'gamma'"),
        ({"name": "sft", "entropy_coef": 0.1}, "sft has no option 'entropy_coef'"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(inputs, algorithm, message):
    with pytest.raises(realplan.InputError, match=message):
        realplan.load_job(job_of(inputs, algorithm))
