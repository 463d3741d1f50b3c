import math
import random
import shlex

import pytest

from realplan import DoesNotFitError, InputError, load_job, load_plan
from realplan.planner.frameworks import search as searching
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.search import search_for
from realplan.planner.frameworks.unrestricted import unrestricted_plan
from realplan.planner.report.progress import no_status
from realplan.planner.search.mcmc.chains import SearchBudget

EVERYWHERE = {"devices": "0-7", "tp": 2, "offload": True}


def job_of(algorithm="grpo", actor="Qwen/Qwen3-4B", reward="reward.py:score", nodes=1, **more):
    return {
        "algorithm": algorithm,
        "models": {"actor": actor, "reward": reward},
        "cluster": {"device": "h100", "nodes": nodes, "devices_per_node": 8},
        "batch": {"prompts": 96, "samples_per_prompt": 4, "minibatches": 2},
        "lengths": {"prompt": 512, "response": 1535},
    } | more


def random_job(framework, draw):
    actor, nodes = draw.choice(
        [("Qwen/Qwen3-1.7B", 1), ("Qwen/Qwen2.5-7B", 1), ("Qwen/Qwen3-8B", 2), ("Qwen/Qwen3-30B-A3B", 4)]
    )
    takes_a_model = framework in ("verl", "openrlhf") and draw.random() < 0.5
    algorithm = {"name": draw.choice(["ppo", "grpo"]), "kl_coef": draw.choice([0, 0.02])}
    if framework in ("verl", "openrlhf"):
        algorithm["update_epochs"] = draw.choice([1, 2])
    return job_of(
        algorithm,
        actor,
        "Qwen/Qwen2.5-1.5B" if takes_a_model else "reward.py:score",
        nodes,
        batch={
            "prompts": draw.choice([96, 384]),
            "samples_per_prompt": draw.choice([2, 8]),
            "minibatches": draw.choice([1, 3]),
        },
        lengths={"prompt": draw.randint(100, 900), "response": {"mean": 500, "max": draw.randint(1000, 9000)}},
        training={"staleness": draw.choice([0, 0, 1, 2])},
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("framework", DIALECTS)
@pytest.mark.slow_except(".*-2")
def test_export_then_check_gives_the_same_plan_and_prediction(framework, seed, tmp_path):
    draw = random.Random(f"{framework}{seed}")
    job = load_job(random_job(framework, draw))
    found, _ = search_for(DIALECTS[framework], job, SearchBudget(0, proposals=draw.randint(1, 8)))
    found.save(tmp_path / "plan.yaml")
    plan = load_plan(tmp_path / "plan.yaml")
    (tmp_path / "run.sh").write_text(f"launch {shlex.join(export(DIALECTS[framework], plan).words)}\n")

    verdict = check(tmp_path / "run.sh", device="h100", overrides=["lengths.response.mean=500"], advise=False)
    back = verdict.reading.plan
    assert (verdict.dialect.name, verdict.valid, verdict.fits) == (framework, True, True)
    assert (back.calls, back.order) == (plan.calls, plan.order)
    assert back.predict().to_dict() == plan.predict().to_dict()
    assert (back.job.batch, back.job.algorithm, back.job.training) == (job.batch, job.algorithm, job.training)


@pytest.mark.parametrize(
    ("framework", "words"),
    [
        ("verl", "data.train_batch_size=96 actor_rollout_ref.actor.ppo_mini_batch_size=48"),
        ("openrlhf", "--rollout.batch_size 96 --rollout.n_samples_per_prompt 4 --train.batch_size 192"),
        ("slime", "--rollout-batch-size 96 --n-samples-per-prompt 4 --global-batch-size 192"),
        ("areal", "++train_dataset.batch_size=96 ++gconfig.n_samples=4 ++actor.ppo_n_minibatches=2"),
    ],
)
def test_the_batch_is_written_in_each_frameworks_units(framework, words):
    plan, _ = search_for(DIALECTS[framework], load_job(job_of()), SearchBudget(0, proposals=1))
    line = shlex.join(export(DIALECTS[framework], plan).words)
    assert all(f"{setting} " in line for setting in words.replace(" --", "\n--").split("\n" if "--" in words else " "))


@pytest.mark.parametrize("framework", ["verl", "openrlhf"])
@pytest.mark.slow
def test_the_bound_cuts_off_no_better_plan(framework, monkeypatch):
    job = load_job(job_of(actor="Qwen/Qwen2.5-3B", cluster={"device": "a100-40gb", "devices_per_node": 4}))
    plan, summary = search_for(DIALECTS[framework], job, SearchBudget(0, None))
    monkeypatch.setattr(searching, "NEAR_ENOUGH", -math.inf)
    best, everything = search_for(DIALECTS[framework], job, SearchBudget(0, None))
    assert summary.plans_evaluated < everything.plans_evaluated
    assert summary.lower_bound_s <= best.predict().step_s <= plan.predict().step_s <= 1.01 * best.predict().step_s


def test_pins_are_kept():
    pin = {"actor_train": {"engine": "megatron", "tp": 4, "recompute": "full"}, "actor_generate": {"engine": "sglang"}}
    plan, _ = search_for(DIALECTS["verl"], load_job(job_of(pin=pin)), SearchBudget(0, proposals=3))
    trainer = plan.calls["actor_train"]
    assert (trainer.layout.tp, trainer.options.recompute) == (4, "full")
    assert plan.calls["actor_generate"].layout.engine == "sglang"


def test_a_job_that_is_too_large_says_so():
    with pytest.raises(DoesNotFitError, match=r"no plan that slime can express fits"):
        search_for(DIALECTS["slime"], load_job(job_of(actor="llama-3.1-405b")), SearchBudget(0, None))


def test_a_passed_deadline_ends_the_search_whether_or_not_a_plan_fits(monkeypatch):
    job, late = load_job(job_of()), SearchBudget(0, None, deadline=0)
    first, _ = search_for(DIALECTS["verl"], job, SearchBudget(0, proposals=1))
    assert search_for(DIALECTS["verl"], job, late)[0].calls == first.calls
    assert unrestricted_plan(job, late, no_status) is None
    monkeypatch.setattr(searching.Budgets, "realised", lambda search, candidate: None)
    with pytest.raises(DoesNotFitError, match="before --minutes ran out"):
        search_for(DIALECTS["verl"], job, late)


def test_a_plan_for_our_runtime_is_carried_over_where_its_layouts_can_be():
    plan = load_plan({"job": job_of(), "calls": {"default": EVERYWHERE}})
    exported = export(DIALECTS["verl"], plan)
    assert "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2" in exported.words
    assert "was not made for verl" in exported.remarks[0]


def test_fusion_is_dropped_aloud_and_cannot_be_pinned():
    staged, tail = {"devices": "0-7", "tp": 2, "pp": 2, "offload": True}, {"samples": 8, "devices": "0-1"}
    plain = {"default": staged, "actor_generate": EVERYWHERE}
    fused = plain | {
        "actor_generate": EVERYWHERE | {"tail": tail},
        "actor_train": staged | {"fuse_with": "critic_train"},
    }
    with_fusion, without = (
        export(DIALECTS["verl"], load_plan({"job": job_of("ppo"), "calls": calls})) for calls in (fused, plain)
    )
    assert with_fusion.words == without.words
    assert "of actor_generate and actor_train" in with_fusion.remarks[1]
    assert not any("dropped" in remark for remark in without.remarks)
    with pytest.raises(InputError, match="verl does not fuse calls"):
        search_for(
            DIALECTS["verl"], load_job(job_of(pin={"actor_generate": {"tail": tail}})), SearchBudget(0, proposals=1)
        )


@pytest.mark.parametrize(
    ("framework", "job", "calls", "reason"),
    [
        ("verl", {}, {"reference_infer": {"devices": "0-3"}}, "share 4 devices, and would share 8"),
        ("verl", {}, {"reference_infer": EVERYWHERE | {"tp": 4}}, "reference_infer has tp 4, and would have 2"),
        ("verl", {}, {"actor_generate": EVERYWHERE | {"pp": 2}}, "actor_generate has pp 2"),
        ("verl", {"batch": {"prompts": 6, "samples_per_prompt": 8, "minibatches": 4}}, {}, "minibatches would be 6"),
        ("openrlhf", {}, {}, "engine megatron, and would have fsdp"),
        ("slime", {"reward": "qwen3-4b"}, {}, "give the reward as a function"),
        ("slime", {"algorithm": {"name": "grpo", "update_epochs": 2}}, {}, "update_epochs would be 1"),
    ],
)
def test_what_a_framework_cannot_express_is_refused(framework, job, calls, reason):
    plan = load_plan({"job": job_of(**job), "calls": {"default": EVERYWHERE} | calls})
    with pytest.raises(InputError, match=f"{reason}.*realplan search plan --for {framework}"):
        export(DIALECTS[framework], plan)


def test_an_edit_that_the_framework_would_lose_is_refused():
    plan, _ = search_for(DIALECTS["openrlhf"], load_job(job_of()), SearchBudget(0, proposals=1))
    with pytest.raises(InputError, match="actor_train has offload"):
        export(DIALECTS["openrlhf"], plan.with_call("actor_train", offload=["weights"]))


def plan_with_cp(actor="qwen3-1.7b", **of_the_reference):
    job = job_of({"name": "grpo", "kl_coef": 0.01}, actor, lengths={"prompt": 384, "response": 16_000})
    split = {"devices": "0-7", "cp": 4, "offload": True}
    calls = {"actor_generate": EVERYWHERE, "actor_train": split, "reference_infer": split | of_the_reference}
    return load_plan({"job": job, "calls": calls})


@pytest.mark.parametrize(
    ("framework", "setting"),
    [
        ("verl", "actor.megatron.context_parallel_size=4"),
        ("openrlhf", "--ds.ring_attn_size 4"),
        ("areal", "actor.backend=megatron:d2p1t1c4"),
        ("slime", "--context-parallel-size 4"),
    ],
)
def test_our_cp_becomes_the_frameworks_ring(framework, setting):
    exported = export(DIALECTS[framework], plan_with_cp())
    assert setting in " ".join(exported.words)
    assert any("round a ring" in remark for remark in exported.remarks)


def test_a_cp_that_the_framework_cannot_have_is_refused():
    with pytest.raises(InputError, match="reference_infer has cp 1, and would have 4"):
        export(DIALECTS["verl"], plan_with_cp(cp=1))
    with pytest.raises(InputError, match="no c for a model with recurrent layers"):
        export(DIALECTS["areal"], plan_with_cp("qwen3.5-2b"))
