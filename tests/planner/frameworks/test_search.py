"""The search for a framework covers what `check` can price, and respects the config that it starts at."""

import json
from contextlib import suppress
from itertools import product

import pytest
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.frameworks import search
from tests.planner.frameworks.single_changes import accepted_changes, odd_job, random_job

SMALL = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "Qwen/Qwen3-4B", "reward": "reward.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 4},
    "batch": {"prompts": 96, "samples_per_prompt": 4},
    "lengths": {"prompt": 512, "response": 1024},
}
VERL = """python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=Qwen/Qwen3-4B
data.train_batch_size=96 data.max_prompt_length=512 data.max_response_length=1024 actor_rollout_ref.rollout.n=4
actor_rollout_ref.actor.ppo_mini_batch_size=48 actor_rollout_ref.actor.use_dynamic_bsz=True
actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.enforce_eager=True trainer.n_gpus_per_node=2"""


def checked(*more):
    return realplan.check(settings=[*VERL.split(), *more], device="h100")


def engines(plan):
    return plan.calls["actor_train"].layout.engine, plan.calls["actor_generate"].layout.engine


# The last job gains from a shallower last stage.
@pytest.mark.parametrize(
    ("framework", "seed"), [*product(["verl", "openrlhf", "areal", "slime"], range(3)), ("verl", 21)]
)
@pytest.mark.slow_except("openrlhf-1")
def test_no_single_change_that_check_accepts_gains_a_percent(framework, seed):
    plan = realplan.search(random_job(framework, seed), framework=framework)
    steps_s = dict(accepted_changes(plan, framework))
    assert len(steps_s) > 20
    assert [change for change, step_s in steps_s.items() if step_s * 1.01 < plan.predict().step_s] == []


@pytest.mark.parametrize("first", range(0, 150, 15))
@pytest.mark.slow
def test_an_odd_job_gets_a_plan_that_exports_or_a_refusal(first):
    plans = []
    for framework, job in map(odd_job, range(first, first + 15)):
        with suppress(realplan.InputError):
            plans.append((realplan.search(job, framework=framework, proposals=2), framework))
    assert plans
    assert all(realplan.export(plan, framework).plan.calls == plan.calls for plan, framework in plans)


@pytest.mark.parametrize(
    ("framework", "keys", "reason"),
    [
        ("areal", {"models": {"actor": "qwen3-4b"}}, "give the reward as a function"),
        ("slime", {"pin": {"actor_generate": {"engine": "vllm"}}}, "engine is vllm, and it has only sglang"),
        ("verl", {"batch": {"prompts": 7, "samples_per_prompt": 4, "minibatches": 3}}, "3 minibatches do not divide"),
    ],
)
def test_a_job_that_the_framework_cannot_run_is_refused_with_the_cause(framework, keys, reason):
    with pytest.raises(realplan.InputError, match=reason) as refusal:
        realplan.search(SMALL | keys, framework=framework)
    assert refusal.value.exit_status == 2


@pytest.mark.parametrize("framework", ["verl", "areal", "slime"])
@pytest.mark.slow
def test_experts_are_spread_over_replicas_of_attention_where_the_cache_needs_the_room(framework):
    job = SMALL | {
        "models": {"actor": "Qwen/Qwen3-30B-A3B", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "nodes": 4, "devices_per_node": 8},
        "batch": {"prompts": 256, "samples_per_prompt": 16},
        "lengths": {"prompt": 300, "response": {"mean": 9000, "max": 32768}},
    }
    free, plain = (
        realplan.search(job | {"pin": {"actor_generate": pin}}, framework=framework, proposals=4)
        for pin in ({}, {"ep": 1})
    )
    assert free.calls["actor_generate"].layout.ep > free.calls["actor_generate"].layout.tp
    assert free.predict().step_s < 0.9 * plain.predict().step_s


def test_the_search_starts_at_a_checked_config_and_shows_its_time(tmp_path):
    verdict = checked()
    verdict.save(tmp_path / "checked.yaml")
    command = ["search", str(tmp_path / "checked.yaml"), "--out", str(tmp_path / "plan.yaml"), "--proposals", "1"]
    report = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert report["start"]["step_s"] == verdict.prediction.step_s
    assert report["step_s"] <= verdict.prediction.step_s
    assert "The config that was given is predicted at" in CliRunner().invoke(app, command).stdout


@pytest.mark.slow
def test_a_configs_engines_stay_unless_others_gain_a_tenth(monkeypatch):
    start = checked().plan
    kept = realplan.search(start)
    assert engines(kept) == ("fsdp", "vllm")
    assert kept.job.framework.cuda_graphs
    assert "It keeps fsdp and vllm" in str(kept)

    monkeypatch.setattr(search, "LEAST_ENGINE_GAIN", 0.01)
    changed = realplan.search(start)
    assert 0.9 < changed.predict().step_s / kept.predict().step_s < 0.99
    assert engines(changed)[0] == "megatron"
    assert changed.search.start.step_with_its_engines_s == kept.predict().step_s
    assert "The training backend changes from fsdp to megatron" in str(changed)


@pytest.mark.slow
def test_an_engine_that_is_only_priced_as_vllm_is_kept_or_its_change_is_named(tmp_path):
    name = "actor_rollout_ref.rollout.name"
    checked(f"{name}=trtllm").save(tmp_path / "checked.yaml")
    kept = realplan.search(realplan.load_plan(tmp_path / "checked.yaml"), proposals=1)
    text = " ".join(str(kept).split())
    assert "It keeps fsdp and trtllm" in text
    assert "holds only if trtllm behaves as vLLM does" in text
    assert "reward.py" not in text
    exported = realplan.export(kept, "verl")
    assert f"{name}=trtllm" in exported.words
    assert "changes the rollout engine" not in " ".join(exported.remarks)

    moved, change = kept.with_call("actor_generate", engine="sglang"), "This changes the rollout engine from trtllm to"
    assert realplan.export(moved, "verl").remarks[0] == f"{change} sglang."
    assert realplan.export(checked(f"{name}=trtllm").plan, "openrlhf").remarks[0] == f"{change} vllm."
    (tmp_path / "run.sh").write_text(" ".join(VERL.replace("name=vllm", "name=trtllm").split()))
    assert f"{change} sglang." in realplan.export(moved, "verl", against=tmp_path / "run.sh").warnings


def test_a_setting_that_the_job_states_is_kept():
    plan = realplan.search(SMALL | {"framework": {"name": "openrlhf", "cuda_graphs": False}})
    assert "--vllm.enforce_eager" in realplan.export(plan, "openrlhf").words


def test_a_checked_config_with_unequal_updates_is_advised_searched_and_exported():
    verdict = checked("data.train_batch_size=100", "actor_rollout_ref.actor.ppo_mini_batch_size=40")
    assert verdict.plan.job.batch.samples % verdict.plan.job.batch.minibatches
    assert verdict.suggestions
    words = realplan.export(realplan.search(verdict.plan, proposals=3), "verl").words
    assert "actor_rollout_ref.actor.ppo_mini_batch_size=40" in words


def test_no_pool_is_chosen_whose_ranks_would_drop_samples_from_an_update():
    job = SMALL | {"cluster": {"device": "h100", "devices_per_node": 8}, "training": {"staleness": 1}}
    job |= {"batch": {"prompts": 64, "samples_per_prompt": 4}, "lengths": {"prompt": 2048, "response": 512}}
    assert 256 % realplan.search(job, framework="openrlhf").calls["actor_train"].layout.dp == 0


@pytest.mark.parametrize(
    ("actor", "where"),
    [("Qwen/Qwen3-4B", "on realplan's runtime"), ("google/gemma-2-2b", "with no framework's overheads")],
)
@pytest.mark.slow
def test_the_unrestricted_plan_is_on_our_runtime_only_if_that_runs_it(tmp_path, actor, where):
    (job := tmp_path / "job.yaml").write_text(json.dumps(SMALL | {"models": SMALL["models"] | {"actor": actor}}))
    result = CliRunner().invoke(app, ["search", str(job), "--for", "verl", "--out", str(tmp_path / "plan.yaml")])
    assert f"The unrestricted plan, {where}, is" in " ".join(result.stdout.split())
