"""An export gives a job's options of the loss and the optimizer, or names those that it lacks."""

from functools import cache

import pytest

import realplan
from realplan.planner.plan import Plan, entries_of
from tests.planner.frameworks import launches
from tests.planner.frameworks.configs import VERL_SMALL, A
from tests.planner.spec import samples

JOB = samples.job(
    algorithm="grpo",
    models={"actor": "qwen3-0.6b", "reward": "rewards.py:score"},
    batch={"prompts": 64, "samples_per_prompt": 4, "minibatches": 2},
)
OPTIONS = {
    "algorithm": {"dual_clip": 4, "kl_clamp": 10, "importance_cap": 2.5, "entropy_coef": 0.01, "mask_truncated": True},
    "training": {"adam_betas": [0.8, 0.9], "adam_epsilon": 0.001},
}


@cache
def searched(framework):
    return realplan.search(JOB, framework=framework, proposals=1)


def exported(framework, overrides):
    plan = searched(framework)
    job = realplan.load_job(JOB | {"framework": plan.job.framework}, overrides)
    export = realplan.export(Plan(job, entries_of(plan)), framework)
    return f"{' '.join(export.words)} ", " ".join(export.remarks)


@pytest.mark.parametrize(
    ("framework", "name", "words", "lacking"),
    [
        ("verl", "gspo", ["loss_mode=gspo", "clip_ratio_low=0.0003", "clip_ratio_high=0.0004"], []),
        ("verl", "cispo", ["loss_mode=cispo", "clip_ratio_low=1.0", "clip_ratio_high=4.0"], []),
        ("verl", "dr_grpo", ["std_in_grpo=False", "=seq-mean-token-sum-norm", "loss_scale_factor=256"], []),
        ("openrlhf", "gspo", ["--actor.policy_loss_type gspo", "--actor.eps_clip_low_high 0.0003 0.0004"], []),
        ("openrlhf", "dr_grpo", ["--algo.advantage.estimator dr_grpo"], ["loss_aggregation"]),
        ("openrlhf", "cispo", [], ["policy_loss", "clip_low", "clip_high"]),
        ("areal", "cispo", ["use_cispo_loss=True", "eps_clip=1.0", "eps_clip_higher=4.0"], []),
        ("slime", "gspo", ["--advantage-estimator gspo", "--eps-clip 0.0003"], []),
        ("slime", "cispo", ["--advantage-estimator cispo", "--calculate-per-token-loss"], []),
    ],
)
def test_a_named_loss_never_becomes_grpo_unremarked(framework, name, words, lacking):
    line, remarks = exported(framework, {"algorithm": {"name": name, "kl_coef": 0.001}})
    assert [word for word in words if f"{word} " not in line] == []
    assert remarks.count("algorithm.") == len(lacking)
    assert [key for key in lacking if f"algorithm.{key} " not in remarks] == []
    assert ("clip" in line) == ("clip_low" not in lacking and name != "dr_grpo")


@pytest.mark.parametrize(
    ("framework", "words", "lacking"),
    [
        ("verl", ["clip_ratio_c=4.0", "rollout_is=token", "entropy_coeff=0.01", "eps=0.001"], []),
        ("openrlhf", ["dual_clip 4.0", "is_correction_threshold 0 2.5", "adam.betas 0.8 0.9", "adam.eps 0.001"], []),
        ("areal", ["c_clip=4.0", "kl_estimator=k3", "upper=2.5", "beta1=0.8", "eps=0.001"], ["entropy_coef"]),
        ("slime", ["--eps-clip-c 4.0", "--kl-loss-type low_var_kl", "--tis-clip 2.5", "--adam-beta2 0.9"], []),
    ],
)
def test_an_option_is_given_or_named(framework, words, lacking):
    line, remarks = exported(framework, OPTIONS)
    assert [word for word in words if f"{word} " not in line] == []
    named = [key for section, keys in OPTIONS.items() for key in keys if f"{section}.{key} " in remarks]
    assert named == [*lacking, "mask_truncated"]


def test_a_bound_on_a_kl_term_that_is_off_is_not_missed(tmp_path):
    launches.checked("areal").save(tmp_path / "plan.yaml")
    plan = realplan.load_plan(tmp_path / "plan.yaml", ["algorithm.kl_clamp=5"])
    assert "kl_clamp" not in repr(realplan.export(plan, "areal"))


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("models.reward", ["r.py:a", "r.py:b"], "models.reward"),
        ("models.reward", "trl.rewards:think_format_reward", "models.reward"),
        ("models.reward.weight", 0.5, "models.reward"),
        ("models.reward.on_error", 0, "models.reward"),
        ("data", ["a.csv", "b.csv"], "data.path"),
        ("data.hub", "openai/gsm8k", "data.hub"),
        ("sampling.stop", "</answer>", "sampling.stop"),
        ("logging.wandb", "demo", "logging.wandb"),
        ("training.checkpoint_every_minutes", 5, "training.checkpoint_every_minutes"),
        ("validation", {"data": "a.csv", "samples_per_prompt": 8}, "validation.samples_per_prompt"),
    ],
)
def test_what_stays_the_users_is_named(key, value, name):
    line, remarks = exported("openrlhf", {key: value})
    assert f"yours to set for OpenRLHF: {name}." in remarks
    assert "None" not in line
    assert "yours to set" not in exported("openrlhf", {})[1]


def test_a_script_keeps_its_own_loss_and_is_told_how_the_plans_differs(tmp_path):
    script = samples.write(tmp_path / "run.sh", f"{VERL_SMALL.strip()} {A}.actor.clip_ratio_c=5")
    realplan.check(script, device="h100").save(tmp_path / "plan.yaml")
    assert "otherwise" not in repr(realplan.export(tmp_path / "plan.yaml", "verl", against=script))
    changed = realplan.load_plan(tmp_path / "plan.yaml", ["algorithm.dual_clip=2"])
    difference = realplan.export(changed, "verl", against=script)
    assert difference.changes == []
    assert "it is not given algorithm.dual_clip 2.0." in " ".join(difference.remarks)
