"""The search against brute force through the simulator, and what it promises about its plan."""

import math
import os
from itertools import product

import pytest

import realplan
from realplan.planner.program.checker import check_program
from realplan.planner.search.baselines import tune_baselines
from realplan.planner.search.space.candidates import mesh_sizes, mesh_starts
from tests.planner.search.random_jobs import random_job, space_of

GRPO = {"name": "grpo", "kl_coef": 0}
TRAINER_OFFLOADS = ([], ["gradients"], ["gradients", "optimizer"], True)
PPO_8B = {
    "algorithm": "ppo",
    "models": {"actor": "llama-3-8b"},
    "cluster": {"device": "h100", "nodes": 3, "devices_per_node": 8},
    "batch": {"prompts": 256, "minibatches": 4},
    "lengths": {"prompt": 512, "response": 512},
}


def every_entry(job, call):
    """On two devices, written out without the search's own code."""
    layouts = [{"devices": 0}, {"devices": 1}, {"devices": "0-1"}, {"devices": "0-1", "pp": 2}]
    layouts += [{"devices": "0-1", "tp": 2}] if job.cluster.nodes == 1 else []
    layouts += [{"devices": "0-1", "ep": 2}] if job.shapes[call.model].experts else []
    offloads = TRAINER_OFFLOADS if call.verb == "train" else (False, True)
    return [layout | {"offload": offload} for layout, offload in product(layouts, offloads)]


def optimum_s(job):
    entries = product(*(every_entry(job, call) for call in job.dataflow.calls))
    plans = (realplan.load_plan({"job": job, "calls": dict(zip(job.dataflow.names, e, strict=True))}) for e in entries)
    return min((plan.predict().step_s for plan in plans if plan.predict().leaves_margin), default=math.inf)


@pytest.mark.parametrize(("seed", "algorithm"), [*product(range(5), ["dpo"]), *product(range(5, 10), [GRPO])])
@pytest.mark.slow_except("[05]-.*")
def test_it_finds_the_optimum_and_the_bound_is_below_it(seed, algorithm):
    job = random_job(seed, algorithm, nodes=1 + seed % 2, node=2 - seed % 2)
    if (best_s := optimum_s(job)) == math.inf:
        with pytest.raises(realplan.DoesNotFitError):
            realplan.search(job)
        return
    plan = realplan.search(job)
    assert plan.predict().step_s == pytest.approx(best_s, rel=1e-6)
    assert 0.9 * best_s < plan.search.lower_bound_s <= best_s * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow_except("0")
def test_a_searched_plan_passes_the_checker_survives_saving_and_beats_the_baselines(seed, tmp_path):
    job = random_job(seed, "ppo", nodes=2, node=(4, 6)[seed % 2])
    plan = realplan.search(job, proposals=100_000)
    check_program(plan.program, job.dataflow)
    plan.save(tmp_path / "plan.yaml")
    saved = realplan.load_plan(tmp_path / "plan.yaml").predict()
    assert saved.leaves_margin
    assert saved.step_s == pytest.approx(plan.predict().step_s, rel=1e-9)
    assert all(call.layout.runtime_obstacle() is None for call in plan.calls.values())
    executable = [plan.search.baselines[name] for name in ("symmetric", "realhf", "hybridflow")]
    assert saved.step_s <= min(filter(None, executable)) * (1 + 1e-8)


def test_the_seed_decides_the_plan_whatever_the_cores(monkeypatch):
    plans = []
    for cores in (1, 5):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, cores=cores: range(cores), raising=False)
        plans.append(realplan.search(PPO_8B, proposals=400_001, seed=3))
    assert plans[0].calls == plans[1].calls
    assert plans[0].search.lower_bound_s == plans[1].search.lower_bound_s
    assert plans[0].search.plans_evaluated == 400_001


def test_pins_hold_and_the_rest_is_filled_in():
    pins = {
        "actor_train": {"tp": 4, "recompute": "full"},
        "actor_generate": {"devices": "3-6", "engine": "vllm"},
        "critic_train": {"stage_layers": [20, 12], "offload": ["optimizer"], "cp": 2},
        "reward_infer": {"micro_batch_sequences": 2, "dp": 4},
    }
    plan = realplan.search(PPO_8B | {"pin": pins}, proposals=100_000)
    calls = plan.calls
    assert (calls["actor_train"].layout.tp, calls["actor_train"].options.recompute) == (4, "full")
    assert (calls["actor_generate"].layout.mesh, calls["actor_generate"].layout.engine) == (range(3, 7), "vllm")
    assert (calls["critic_train"].layout.stage_layers, calls["critic_train"].layout.cp) == ((20, 12), 2)
    assert calls["critic_train"].offload == ("optimizer",)
    assert (calls["reward_infer"].options.micro_batch_sequences, calls["reward_infer"].layout.dp) == (2, 4)
    assert plan.search.lower_bound_s <= plan.predict().step_s


def test_of_equally_fast_plans_the_simplest_is_taken():
    """With memory to spare, offloading frozen weights off the critical path costs nothing, and gains nothing."""
    roomy = PPO_8B | {"cluster": PPO_8B["cluster"] | {"memory_gib": 2000}}
    assert not any(call.offload for call in realplan.search(roomy, proposals=100_000).calls.values())


def test_meshes_of_an_odd_node():
    cluster = realplan.load_job(PPO_8B | {"cluster": {"device": "h100", "nodes": 2, "devices_per_node": 6}}).cluster
    assert mesh_sizes(cluster).tolist() == [1, 2, 3, 4, 6, 12]
    assert [mesh_starts(cluster, size) for size in (3, 4, 12)] == [[0, 3, 6, 9], [0, 6], [0]]


@pytest.fixture(scope="module")
def baselines():
    job = realplan.load_job(PPO_8B)
    tuned = tune_baselines(space_of(job), seed=0)
    plans = {name: realplan.Plan(job, *each.space.decode(each.plan)) for name, each in tuned.items()}
    assert all(plan.predict().leaves_margin for plan in plans.values())
    return {name: {call: placed.layout for call, placed in plan.calls.items()} for name, plan in plans.items()}


def pools(layouts):
    meshes = {layout.mesh for layout in layouts.values()}
    assert sum(map(len, meshes)) == len(set().union(*meshes)), "pools are disjoint"
    return {frozenset(name for name, layout in layouts.items() if layout.mesh == mesh) for mesh in meshes}


def test_symmetric_has_one_layout_on_all_devices(baselines):
    assert len({(layout.mesh, layout.tp, layout.pp) for layout in baselines["symmetric"].values()}) == 1
    assert baselines["symmetric"]["actor_train"].mesh == range(24)


def test_realhf_trains_each_stage_within_a_node(baselines):
    layouts = baselines["realhf"]
    assert all(len(layout.mesh) in (4, 8, 16, 24) for layout in layouts.values())
    assert all(layouts[name].dp * layouts[name].tp <= 8 for name in ("actor_train", "critic_train"))


def test_the_zero_baselines(baselines):
    for name in ("deepspeed_chat", "openrlhf"):
        assert {call for call, layout in baselines[name].items() if layout.engine != "fsdp"} == {"actor_generate"}
    assert {layout.mesh for layout in baselines["deepspeed_chat"].values()} == {range(24)}
    assert pools(baselines["openrlhf"]) == {
        frozenset({"actor_generate"}),
        frozenset({"actor_train", "reference_infer"}),
        frozenset({"critic_train", "critic_infer", "reward_infer"}),
    }


def test_hybridflow_keeps_each_model_in_its_pool(baselines):
    layouts = baselines["hybridflow"]
    assert any({"actor_generate", "actor_train"} <= pool for pool in pools(layouts))
    assert layouts["critic_infer"] == layouts["critic_train"]
