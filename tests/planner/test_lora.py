"""LoRA in the planner: its keys, its adapters' sizes, the programs that keep a base, and their prices."""

from dataclasses import replace

import pytest

import realplan
from realplan.planner.models.adapters import linear_layers
from realplan.planner.models.catalog import SHAPES
from realplan.planner.models.lora import Lora
from realplan.planner.plan import view_of
from realplan.planner.program.checker import check_program
from realplan.planner.program.instructions import AwaitReallocation, Free, Offload, Reload, StartReallocation
from realplan.planner.program.pipeline.deadlock import ProgramError
from realplan.planner.program.sharding.shard_map import box_size, stage_adapter_parameters, weight_sizes
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.report.analysis.traffic import traffic_of
from realplan.planner.report.explanation import why
from tests.planner.spec import samples

JOB = {
    "algorithm": "grpo",
    "models": {"actor": "qwen3-8b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 16, "samples_per_prompt": 4},
    "lengths": {"prompt": 128, "response": 896},
    "training": {"lora": {"rank": 32}},
}
BASE = 8_190_735_360
# Each of 36 layers has q and o of 4,096 by 4,096, k and v of 4,096 by 1,024, and three of 4,096 by 12,288.
ADAPTERS = 36 * 32 * (2 * 8192 + 2 * 5120 + 3 * 16_384)
APART = {"actor_generate": {"devices": "4-7"}, "default": {"devices": "0-3"}}


def plan_of(calls, *overrides):
    return realplan.load_plan({"job": JOB, "calls": calls}, overrides)


def only(instructions, kind):
    (found,) = (item for item in instructions if isinstance(item, kind))
    return found


def time_of(plan, kind):
    events = {event.instruction: event for event in plan.predict().timeline if isinstance(event.instruction, kind)}
    return sum(event.end_s - event.start_s for event in events.values())


def tensors_in(plan, name):
    return next(peak.tensors for run, peak in plan.predict().run_peaks.items() if run.call.name == name)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("training.lora.rank=0", "training.lora.rank: must be greater"),
        ("training.lora.targets=[]", "training.lora.targets"),
        ("training.lora.targets=[q_prog]", "'q_prog' is no linear layer .* 'q_proj'"),
        ("training.lora.targets=[proj]", "'proj' is no linear layer"),
        ("training.lora.targets=lm_head", "'lm_head' is no linear layer"),
        ("algorithm=generate", "generate does not train the actor"),
    ],
)
def test_bad_keys_are_refused(override, words):
    with pytest.raises(realplan.InputError, match=words):
        realplan.load_job(JOB, [override])


def test_a_saved_plan_keeps_its_adapters_in_the_job_and_not_in_the_shape(tmp_path):
    plan = plan_of(APART, "training.lora.targets=[self_attn.q_proj]", "training.lora.alpha=8")
    plan.save(tmp_path / "plan.yaml")
    loaded = realplan.load_plan(tmp_path / "plan.yaml")
    assert (loaded.program, loaded.job.shapes["actor"].lora.scale) == (plan.program, 0.25)
    assert realplan.load_job(tmp_path / "plan.yaml", ["training.lora=null"]).shapes["actor"] == SHAPES["qwen3-8b"]


@pytest.mark.parametrize(
    ("targets", "count"),
    [("all-linear", ADAPTERS), ("[q_proj, v_proj]", 36 * 32 * (8192 + 5120)), ("mlp.down_proj", 36 * 32 * 16_384)],
)
def test_only_the_actors_adapters_are_trained_and_a_critic_in_full(targets, count):
    plan = plan_of({"default": {"devices": "0-7"}}, "algorithm=ppo", f"training.lora.targets={targets}")
    actor, critic = (plan.predict().models[role] for role in ("actor", "critic"))
    assert (actor.parameters, actor.trained_parameters) == (BASE, count)
    assert critic.trained_parameters == critic.parameters


def test_every_matrix_of_a_block_has_an_adapter_but_those_of_routing_and_indexing():
    others = (".experts.", "gate.weight", "latent_proj", ".indexer.", "conv1d")
    for name, whole in {shape.family: shape for shape in SHAPES.values()}.items():
        shape = whole.model_copy(update={"layers": min(whole.layers, 6)})
        sizes, wanted = weight_sizes(shape.with_lora(Lora(rank=3))), {}
        for weight, size in weight_sizes(shape).items():
            if ".layers." in weight and len(size) == 2 and not any(word in weight for word in others):
                module = weight.removesuffix(".weight")
                wanted |= {f"{module}.lora_A.weight": (3, size[1]), f"{module}.lora_B.weight": (size[0], 3)}
        assert {weight: size for weight, size in sizes.items() if "lora_" in weight} == wanted, name
        assert len(wanted) == 2 * sum(len(linear_layers(shape, kind)) for kind in shape.layer_kinds), name


def test_tp_cuts_one_matrix_of_each_adapter():
    shape = realplan.load_job(JOB).shapes["actor"]
    whole, cut = 7 * 4096, 2 * 4096 + 2 * 1024 + 3 * 12_288
    assert stage_adapter_parameters(shape, range(9), 4) == 9 * 32 * (whole + cut // 4)


def test_the_reference_is_the_actor_unless_it_is_another_model():
    shared = plan_of({"default": {"devices": "0-7"}}, "models.reference=qwen3-8b")
    other = plan_of({"default": {"devices": "0-7"}}, "models.reference=qwen3-4b")
    assert [load.copy.model for load in shared.program.loads] == ["actor"]
    assert [load.copy.model for load in other.program.loads] == ["actor", "reference"]


def test_a_reference_in_its_own_layout_is_loaded_once_and_never_filled_or_written():
    plan = plan_of({"reference_infer": {"devices": "4-7", "offload": True}, "default": {"devices": "0-3"}})
    assert [load.trained for load in plan.program.loads] == [True, False]
    assert not plan.predict().reallocation_s
    assert not only(plan.program.body, Offload).write_back


def test_a_reference_on_devices_of_its_own_need_not_wait_for_training():
    plan = realplan.load_plan(
        {
            "job": JOB | {"algorithm": "dpo", "models": {"actor": "qwen3-8b"}, "batch": {"prompts": 64}},
            "calls": {"reference_infer": {"devices": "4-7"}, "actor_train": {"devices": "0-3"}},
        }
    )
    assert plan.predict().step_s == pytest.approx(plan.predict().calls["actor_train"].time_s, rel=0.01)


def test_the_reference_costs_what_a_model_without_adapters_does():
    calls = {"actor_generate": {"devices": "4-7"}, "default": {"devices": "0-3", "micro_batch_tokens": 2048}}
    lora, full = (plan_of(calls, *changes).predict().calls for changes in ((), ("training.lora=null",)))
    assert lora["reference_infer"].time_s == pytest.approx(full["reference_infer"].time_s)
    assert 1.02 < lora["actor_generate"].time_s / full["actor_generate"].time_s < 1.3


def test_a_copy_that_stays_gets_only_adapters_and_one_that_leaves_gets_all():
    kept = plan_of(APART)
    freed = kept.with_call("actor_generate", offload=True)
    assert [len(plan.program.loads) for plan in (kept, freed)] == [2, 1]
    assert [any(isinstance(item, Free) for item in plan.program.body) for plan in (kept, freed)] == [False, True]
    share = kept.predict().reallocation_s / freed.predict().reallocation_s
    assert share == pytest.approx(ADAPTERS / (BASE + ADAPTERS), rel=0.1)


def test_the_transfers_of_adapters_fill_each_of_them_once():
    plan = plan_of({"actor_generate": {"devices": "4-7", "tp": 4}, "default": {"devices": "0-3", "tp": 2, "pp": 2}})
    fill, shape = only(plan.program.body, StartReallocation), plan.job.shapes["actor"]
    arguments = shape, fill.source.layout, fill.target.layout, 8
    transfers = transfers_of(*arguments, 5, fill.adapters_only)
    assert all("lora_" in each.target.parameter for each in transfers)
    drawn = sum(size for (_, receiver), size in traffic_of(*arguments, fill.adapters_only).items() if receiver == 5)
    assert (
        sum(box_size(each.target.box) for each in transfers) == stage_adapter_parameters(shape, range(36), 4) == drawn
    )


def test_a_kept_base_takes_memory_while_the_trainer_works():
    kept = plan_of({"actor_generate": {"devices": "0-3"}, "default": {"devices": "0-3", "pp": 2}})
    freed = kept.with_call("actor_generate", offload=True)
    more = tensors_in(kept, "actor_train")["actor weights"] - tensors_in(freed, "actor_train")["actor weights"]
    assert more == 2 * (BASE + ADAPTERS)


def test_the_checker_refuses_adapters_for_a_base_that_is_missing_and_a_copy_that_gets_none():
    plan = plan_of(APART)
    program, dataflow = plan.program, plan.job.dataflow
    with pytest.raises(ProgramError, match="does not exist here"):
        check_program(replace(program, prologue=tuple(load for load in program.loads if load.trained)), dataflow)
    body = tuple(item for item in program.body if not isinstance(item, StartReallocation | AwaitReallocation))
    with pytest.raises(ProgramError, match="is at version 0, and the run needs 1"):
        check_program(replace(program, body=body), dataflow)
    with pytest.raises(ProgramError, match="no base that it could keep"):
        check_program(program, replace(dataflow, keeps_bases=False))


@pytest.mark.parametrize(("engine", "weight_bytes", "gradient_bytes"), [("megatron", 2, 4), ("fsdp", 2 / 4, 4 / 4)])
def test_only_adapters_have_gradients_and_optimizer_state(engine, weight_bytes, gradient_bytes):
    tensors = tensors_in(plan_of(APART).with_call("actor_train", engine=engine, devices="0-3"), "actor_train")
    shared = 0 if engine == "megatron" else 2  # The reference then has a copy of its own.
    assert tensors["actor weights"] == (weight_bytes + shared) * (BASE + ADAPTERS)
    assert tensors["actor gradients"] == gradient_bytes * ADAPTERS
    assert tensors["actor optimizer"] == (12 if engine == "megatron" else 10) * ADAPTERS / 4


@pytest.mark.parametrize(("engine", "experts", "sharers"), [("fsdp", 128, 8), ("megatron", 0, 1)])
def test_a_frameworks_routed_experts_have_adapters_unless_they_share_them(engine, experts, sharers):
    calls = {"actor_generate": {"devices": "0-7", "engine": "vllm"}, "default": {"devices": "0-7", "engine": engine}}
    plan = plan_of(calls, "models.actor=qwen3-30b-a3b", "framework={name: verl, expert_targets: [up_proj, down_proj]}")
    trained = 48 * 32 * (2 * (2048 + 4096) + 2 * (2048 + 512) + experts * 2 * (2048 + 768))
    assert plan.predict().models["actor"].trained_parameters == trained
    assert tensors_in(plan, "actor_train")["actor gradients"] == 4 * trained / sharers


def test_a_frozen_gemm_without_an_adapter_keeps_no_input():
    def activations(targets):
        plan = plan_of(APART, f"training.lora.targets={targets}")
        return tensors_in(plan.with_call("actor_train", recompute="none", micro_batch_tokens=8192), "actor_train")

    spared = activations("all-linear")["activations"] - activations("o_proj")["activations"]
    assert spared == pytest.approx(36 * 8192 * 2 * (4096 + 4096 + 12_288 + 6 * 32), rel=0.04)


def test_offloading_writes_only_adapters_and_reads_back_everything():
    plan = plan_of({"default": {"devices": "0-3"}, "actor_train": {"devices": "0-3", "offload": ["weights"]}})
    assert time_of(plan, Offload) / time_of(plan, Reload) == pytest.approx(ADAPTERS / (BASE + ADAPTERS), rel=0.1)


def test_training_spares_up_to_one_gemm_in_three():
    plans = (plan_of(APART, *changes) for changes in ((), ("training.lora=null",)))
    options = {"recompute": "none", "micro_batch_tokens": 4096}
    lora_s, full_s = (plan.with_call("actor_train", **options).predict().calls["actor_train"].time_s for plan in plans)
    assert 0.62 < lora_s / full_s < 0.9


@pytest.mark.slow
def test_over_a_slow_network_the_search_keeps_the_base_of_a_generator_apart():
    pins = {"actor_generate": {"devices": "0-1"}, "actor_train": {"devices": "2-3"}}
    cluster = {"device": "h100", "nodes": 2, "devices_per_node": 2, "inter_node_gbyte_s": 1}
    plan = realplan.search(JOB | {"cluster": cluster, "pin": pins}, proposals=5000)
    assert only(plan.program.body, StartReallocation).adapters_only
    assert plan.with_call("actor_generate", offload=True).predict().step_s > plan.predict().step_s + 10


def test_a_job_that_only_lora_would_fit_is_told_so():
    job = JOB | {"cluster": {"device": "h100", "devices_per_node": 1}}
    with pytest.raises(realplan.DoesNotFitError, match=r"fits with LoRA.*--set training.lora.rank=32"):
        realplan.search(job | {"training": {}}, proposals=2000)
    assert realplan.search(job, proposals=2000).predict().leaves_margin
    with pytest.raises(realplan.DoesNotFitError) as refusal:
        realplan.search(job | {"training": {}, "models": JOB["models"] | {"actor": "qwen2.5-72b"}}, proposals=2000)
    assert "LoRA" not in str(refusal.value)


@pytest.mark.slow
def test_a_sweep_over_the_rank_finds_higher_ones_slower():
    job = samples.job(algorithm="sft", cluster={"device": "h100", "devices_per_node": 1})
    small, large = realplan.sweep(job, {"training.lora.rank": [8, 512]}).points
    assert small.step_s < large.step_s


def test_reports_say_what_is_trained_shared_and_sent():
    plan = plan_of(APART)
    assert "LoRA adapters of rank 32 on all linear layers" in " ".join(repr(plan).split())
    explained = str(why(view_of(plan)))
    assert "reference_infer is the actor with its adapters off, on the weights of actor_train" in explained
    assert "The copy for actor_generate keeps its base" in explained
