"""A stored plan whose job gains or loses partial rollouts, dynamic sampling or an acceptance."""

from pathlib import Path

import pytest

import realplan
from realplan.planner.program.checker import check_program
from tests.planner.report.test_levers import JOB
from tests.planner.spec import samples

CALLS = {"actor_generate": {"devices": "0-7", "tp": 2}, "actor_train": {"devices": "0-7", "tp": 4, "pp": 2}}
PARTIAL = "training.partial_rollout_tokens"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = realplan.load_plan({"job": realplan.load_job(samples.write(Path("job.yaml"), JOB)), "calls": CALLS})
    plan.save("plan.yaml")
    return plan


def updated(**sections):
    samples.write(Path("job.yaml"), JOB | sections)
    realplan.update("plan.yaml")
    return realplan.load_plan("plan.yaml")


def test_partial_rollouts_come_and_go_with_their_call(plan):
    partial = updated(training={"partial_rollout_tokens": 2048})
    assert partial.order == ("actor_generate", "actor_infer", "actor_train")
    assert partial.calls["actor_infer"].layout == plan.calls["actor_train"].layout
    assert partial.predict().step_s < plan.predict().step_s
    assert realplan.load_plan("plan.yaml", [f"{PARTIAL}=null"]).order == plan.order
    assert updated().calls == plan.calls
    assert realplan.load_plan("plan.yaml", [f"{PARTIAL}=2048"]).calls["actor_infer"] == partial.calls["actor_infer"]


def test_drafts_follow_the_acceptance(plan):
    assert updated(speculation={"acceptance": 0.6}).calls["actor_generate"].options.draft_tokens > 0
    assert updated().calls == plan.calls


def test_dynamic_sampling_gets_a_cache_for_its_larger_batch(plan):
    filtered = updated(algorithm=JOB["algorithm"] | {"dynamic_sampling": {"kept_share": 0.3}})
    before, after = (each.calls["actor_generate"].options.kv_cache_gib for each in (plan, filtered))
    assert after > 2 * before
    assert updated().calls == plan.calls


def test_the_new_call_does_not_part_two_fused_trainers(tmp_path):
    pipelined = {"devices": "0-7", "pp": 2}
    calls = {"actor_train": pipelined, "critic_train": pipelined | {"fuse_with": "actor_train"}}
    order = ["actor_generate", "reward_infer", "reference_infer", "critic_infer", "critic_train", "actor_train"]
    job = samples.job(batch={"prompts": 64, "minibatches": 2})
    realplan.load_plan(samples.plan(calls, job=job, order=order)).save(tmp_path / "plan.yaml")
    partial = realplan.load_plan(tmp_path / "plan.yaml", [f"{PARTIAL}=64"])
    assert partial.order[-3:] == ("actor_infer", "critic_train", "actor_train")
    check_program(partial.program, partial.job.dataflow)
