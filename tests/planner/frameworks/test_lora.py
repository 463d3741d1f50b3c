"""How each framework's LoRA is read, priced, searched and exported."""

import json

import pytest

import realplan
from realplan.planner.frameworks.check import check
from tests.planner.frameworks.configs import A
from tests.planner.frameworks.launches import checked, script_of, words_of
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal

M = f"{A}.model"
LORA, KL = f"{M}.lora_rank=32", f"{A}.actor.use_kl_loss=True"
LAYERED = f"{A}.rollout.layered_summon=True {A}.rollout.load_format=safetensors"
BRIDGE = f"model_engine=megatron {M}.lora.rank=32 {A}.actor.megatron.tensor_model_parallel_size=2"
AREAL = "actor.use_lora=true rollout.use_lora=true actor.weight_update_mode=disk"
AREAL_VLLM = (
    "actor.use_lora=true rollout.use_lora=true rollout.backend=vllm:d4 vllm.enable_lora=true actor.lora_rank=16"
)
AREAL_BRIDGE = f"{AREAL_VLLM} actor.backend=megatron:d4 actor.megatron.bridge_type=megatron-bridge"
AREAL_KL = (
    "actor.kl_ctl=0.1 ref.mb_spec.max_tokens_per_mb=10240 "
    "ref.scheduling_strategy.type=colocation ref.scheduling_strategy.target=actor"
)
MOE = "Qwen/Qwen3-30B-A3B"

# Qwen2.5-7B has 28 layers. An adapter of rank 32 has 32 times its layer's inputs and outputs.
BASE = 7_615_616_512
ON_Q_AND_V = 28 * 32 * (2 * 3584 + 3584 + 512)
ADAPTERS = 2 * ON_Q_AND_V + 28 * 32 * 3 * (3584 + 18_944)


def held(verdict, call="actor_train"):
    return next(peak.tensors for run, peak in verdict.prediction.run_peaks.items() if run.call.name == call)


def again(exported, framework, **options):
    return check(None, exported.words, device="h100", framework=framework, advise=False, **options)


def job_with(lora, actor="qwen3-0.6b", **keys):
    return (
        samples.job(
            algorithm={"name": "grpo", "kl_coef": 0.01},
            models={"actor": actor, "reward": "reward.py:score"},
            cluster={"device": "h100", "nodes": 1, "devices_per_node": 2},
            batch={"prompts": 8, "samples_per_prompt": 4},
            training={"lora": lora},
        )
        | keys
    )


@pytest.mark.parametrize(
    ("name", "words", "adapters"),
    [
        ("verl", LORA, ADAPTERS),
        ("verl", f"{LORA} {M}.target_modules=[q_proj,v_proj]", ON_Q_AND_V),
        ("areal", AREAL, ADAPTERS),
    ],
)
def test_fsdp_holds_an_fp32_base_and_state_only_for_the_adapters(name, words, adapters):
    tensors = held(checked(name, words))
    assert tensors["actor weights"] == pytest.approx(4 * (BASE + adapters) / 4, rel=1e-3)
    assert (tensors["actor gradients"], tensors["actor optimizer"]) == (4 * adapters / 4, 8 * adapters / 4)


def test_a_16_bit_base_takes_half():
    verdict = checked("verl", f"{LORA} {A}.actor.fsdp_config.model_dtype=bf16")
    assert held(verdict)["actor weights"] == pytest.approx(2 * (BASE + ADAPTERS) / 4, rel=1e-3)
    assert not verdict.to_dict()["unmodelled"]


def test_areals_megatron_keeps_the_adapters_state_whole():
    assert held(checked("areal", AREAL_BRIDGE))["actor optimizer"] == 12 * ADAPTERS / 2


def test_only_verls_reference_is_the_actor():
    verl, areal = (
        checked("verl", f"{BRIDGE} {KL}"),
        checked("areal", f"{AREAL} {AREAL_KL}"),
    )
    assert "reference weights" not in held(verl, "reference_infer")
    assert "reference weights" in held(areal, "reference_infer")


@pytest.mark.parametrize(("version", "tokens"), [("0.6.1", 6000), ("0.7.1", 7000), ("0.10", 6000)])
def test_the_actor_as_reference_has_the_budget_that_its_workers_take(version, tokens):
    budgets = f"{A}.rollout.log_prob_max_token_len_per_gpu=6000 {A}.ref.log_prob_max_token_len_per_gpu=7000"
    verdict = checked("verl", f"{LORA} {KL} {budgets}", framework_version=version)
    assert verdict.plan.calls["reference_infer"].options.micro_batch_tokens == tokens


def test_an_8b_job_fits_on_two_gpus_and_frozen_weights_are_no_excuse():
    words = f"{LORA} trainer.n_gpus_per_node=2 {A}.rollout.tensor_model_parallel_size=2 {M}.path=Qwen/Qwen3-"
    assert (checked("verl", f"{words}8B").fits, checked("verl", f"{words}8B {M}.lora_rank=0").fits) == (True, False)
    assert checked("verl", f"{words}235B-A22B").exit_status == 3


def test_fsdp1_gathers_the_whole_model_to_send_adapters():
    words = f"{LORA} {M}.path=Qwen/Qwen3-32B {A}.rollout.tensor_model_parallel_size=4"
    words += f" {A}.actor.fsdp_config.param_offload=True"
    verdict = checked("verl", words, advise=True)
    assert verdict.fits is False
    assert verdict.prediction.peak.tensors["gathered actor weights"] == pytest.approx(4 * 32.76e9, rel=0.01)
    assert "layered_summon=True" in verdict.to_dict()["suggestions"][0]["change"]
    assert checked("verl", f"{words} {A}.actor.strategy=fsdp2").fits
    assert checked("verl", f"{words} {LAYERED} {M}.lora.merge=True").fits is False


def test_merged_weights_are_slower_to_send_and_faster_to_decode_with():
    apart, merged = (checked("verl", f"{BRIDGE} {M}.lora.merge={merge}").prediction for merge in (False, True))
    whole = checked("verl", f"{BRIDGE} {M}.lora.rank=0").prediction
    assert apart.reallocation_s < merged.reallocation_s == pytest.approx(whole.reallocation_s, rel=0.02)
    assert apart.calls["actor_generate"].time_s > merged.calls["actor_generate"].time_s


def test_a_sleeping_rollout_keeps_its_base():
    vllm, sglang = (checked("verl", f"{LORA} {LAYERED} {A}.rollout.name={name}") for name in ("vllm", "sglang"))
    assert held(sglang)["rollout weights"] == pytest.approx(2 * (BASE + ADAPTERS), rel=1e-3)
    assert "rollout weights" not in held(vllm)
    on_the_host = vllm.prediction.peak_host_memory_gib - checked("verl").prediction.peak_host_memory_gib
    assert on_the_host == pytest.approx(4 * 2 * (BASE + ADAPTERS) / 2**30, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "version", "words", "fault"),
    [
        ("verl", "0.10", f"{M}.lora_rank=24", None),
        ("verl", "0.6.0", f"{M}.lora_rank=24", "none of vLLM's ranks"),
        ("verl", "0.10", f"{M}.lora_rank=1024", "exceeds vLLM's 512"),
        ("verl", "0.10", f"{M}.lora_rank=1024 {M}.lora.merge=True", None),
        ("verl", "0.7.1", f"{LORA} {A}.rollout.layered_summon=True", "load_format=safetensors"),
        ("verl", "0.7.1", f"{LORA} {A}.rollout.name=sglang", "only from verl 0.8"),
        ("verl", "0.7.1", f"{LORA} +{M}.lora.merge=True", "use_legacy_worker_impl=disable"),
        ("verl", "0.10", f"{LORA} {A}.rollout.name=sglang {M}.target_modules=.*_proj", "to be a list"),
        ("verl", "0.8", BRIDGE, "vanilla_mbridge=False"),
        ("verl", "0.10", f"{BRIDGE} {M}.lora.target_modules=[q_proj]", "Megatron's names"),
        ("verl", "0.10", f"{M}.lora.rank=32 {KL}", f"set {M}.lora_rank"),
        ("verl", "0.10", f"model_engine=megatron {LORA} {KL}", f"set {M}.lora.rank"),
        ("verl", "0.7.1", f"{M}.lora_adapter_path=/adapters", f"needs {M}.lora_rank"),
        ("areal", None, AREAL, None),
        ("areal", None, AREAL_BRIDGE, None),
        ("areal", None, "rollout.use_lora=true", "needs actor.use_lora"),
        ("areal", None, f"{AREAL} actor.backend=archon:d4", "Archon has no LoRA"),
        ("areal", None, f"{AREAL_VLLM} actor.lora_rank=32", "max_lora_rank 16 is below"),
        ("areal", None, f"{AREAL_VLLM} vllm.enable_lora=false", "needs vllm.enable_lora"),
        ("areal", None, f"{AREAL_BRIDGE} actor.target_modules=[q_proj]", "and not q_proj"),
        ("openrlhf", None, "--ds.lora.rank 16", "fails at the first update"),
    ],
)
def test_the_rules_of_each_version(name, version, words, fault):
    violations = checked(name, words, framework_version=version).violations
    assert [fault in violation for violation in violations] == ([True] if fault else [])


@pytest.mark.parametrize(
    ("name", "words", "remark"),
    [
        ("verl", f"{M}.lora.rank=32", "all weights are trained"),
        ("verl", f"{LORA} {KL} +{A}.ref.model.path=Qwen/Qwen3-8B", "ref.model.path has no effect"),
        ("one_step_off", LORA, "sends no adapters"),
        ("areal", f"{AREAL} rollout.use_lora=false", "the frozen base generates"),
        ("verl", f"{LORA} {M}.target_modules=[q_proj,lm_head]", "adapters on lm_head"),
        ("verl", f"{LORA} {M}.target_modules=.*_proj", "priced as all-linear"),
        ("verl", f"{BRIDGE} {M}.lora.type=dora", "dora, which is priced as LoRA"),
        ("verl", "critic.model.lora_rank=8", "a critic's LoRA"),
    ],
)
def test_what_is_idle_or_not_priced_is_named(name, words, remark):
    notes = checked(name, words).reading.notes
    assert any(remark in each for each in (*notes.assumptions, *notes.unmodelled))


def test_adapters_come_from_the_config_alone():
    assert "own settings for LoRA" in refusal(checked, "verl", overrides=["training.lora.rank=8"])
    assert "own settings for LoRA" in refusal(checked, "verl", LORA, overrides=["training.lora.rank=8"])


@pytest.mark.parametrize(
    ("name", "words", "written"),
    [
        ("verl", f"{LORA} {KL} {M}.lora_alpha=48 {LAYERED}", f"{M}.lora_alpha=48"),
        ("verl", f"{LORA} {M}.target_modules=[q_proj,v_proj]", f"{M}.target_modules=[q_proj,v_proj]"),
        ("verl", f"{LORA} {M}.lora.merge=True {A}.actor.strategy=fsdp2", f"{A}.actor.strategy=fsdp2"),
        ("verl", f"{BRIDGE} {KL}", f"{M}.lora.target_modules=[linear_qkv,linear_proj,linear_fc1,linear_fc2]"),
        ("verl", f"{BRIDGE} {M}.lora.type=canonical_lora {M}.lora.target_modules=[linear_q]", "=[linear_q]"),
        ("verl", f"{BRIDGE} {M}.path={MOE} {A}.rollout.tensor_model_parallel_size=4", "linear_fc1,linear_fc2]"),
        ("areal", f"{AREAL} {AREAL_KL}", "actor.lora_alpha=16"),
        ("areal", f"{AREAL_BRIDGE} actor.target_modules=[linear_qkv]", "actor.target_modules=[linear_qkv]"),
    ],
)
@pytest.mark.slow_except(".*lora_alpha=48", "areal.*linear_qkv.*")
def test_a_saved_config_is_exported_with_its_adapters(tmp_path, name, words, written):
    verdict = checked(name, words)
    verdict.save(tmp_path / "plan.yaml")
    exported = realplan.export(realplan.load_plan(tmp_path / "plan.yaml"), name)
    back = again(exported, name)
    assert any(word.endswith(written) for word in exported.words)
    assert (back.valid, back.plan.job.training.lora) == (True, verdict.plan.job.training.lora)
    assert back.prediction.peak_memory_gib == verdict.prediction.peak_memory_gib


@pytest.mark.parametrize("framework", ["verl", "areal"])
@pytest.mark.slow_except("verl")
def test_a_search_keeps_the_jobs_adapters(framework):
    plan = realplan.search(job_with({"rank": 24, "targets": ["q_proj", "v_proj"]}), framework=framework, proposals=8)
    back = again(realplan.export(plan, framework), framework)
    lora = back.plan.job.training.lora
    assert (back.valid, lora.rank, lora.alpha, lora.targets) == (True, 24, 48, ("q_proj", "v_proj"))


@pytest.mark.parametrize("framework", ["verl", "areal"])
def test_a_plan_of_our_own_is_exported_with_its_adapters(framework):
    plan = realplan.load_plan({"job": job_with({"rank": 16}), "calls": {"default": {"devices": "0-1"}}})
    exported = realplan.export(plan, framework)
    back = again(exported, framework)
    assert (back.valid, back.plan.job.training.lora.scale) == (True, 2)
    assert "share an adapter's first matrix" in str(exported.remarks)


def test_an_export_gives_routed_experts_no_adapters_that_the_job_lacks():
    words = f"{LORA} {LAYERED} {M}.path={MOE} {A}.rollout.tensor_model_parallel_size=4"
    plan = checked("verl", words).plan
    assert f"{M}.target_modules=all-linear" in realplan.export(plan, "verl").words
    verdict = checked("verl", f"{words} {M}.target_modules=[q_proj,k_proj,v_proj,o_proj]")
    assert verdict.plan.job.training.lora.targets is None
    assert not again(realplan.export(verdict.plan, "verl"), "verl").to_dict()["unmodelled"]


def test_a_framework_that_cannot_train_them_is_refused():
    job, apart = job_with({"rank": 8}), {"actor": "qwen3-0.6b", "reference": "qwen3-1.7b", "reward": "r.py:f"}
    assert "training.lora: slime" in refusal(realplan.search, job, framework="slime")
    assert "under peft's names" in refusal(realplan.search, job, framework="openrlhf")
    assert "Remove models.reference" in refusal(realplan.search, job | {"models": apart}, framework="verl")
    assert "whole number" in refusal(realplan.search, job_with({"rank": 8, "alpha": 0.5}), framework="areal")
    assert "came with verl 0.7.0" in refusal(
        realplan.export, checked("verl", BRIDGE).plan, "verl", framework_version="0.6"
    )


@pytest.mark.slow
def test_only_verl_starts_from_a_peft_folder(tmp_path):
    config = {"peft_type": "LORA", "base_model_name_or_path": "qwen3-0.6b", "r": 8, "target_modules": ["q_proj"]}
    samples.write(tmp_path / "adapter_config.json", json.dumps(config))
    job = job_with(None, actor=str(tmp_path))
    words = realplan.export(realplan.search(job, framework="verl", proposals=2), "verl").words
    assert {f"{M}.lora_adapter_path={tmp_path}", f"{M}.lora_rank=8", f"{M}.path=qwen3-0.6b"} <= {*words}
    assert "cannot start from a peft folder" in refusal(realplan.search, job, framework="areal")
    assert "a folder of adapters" in refusal(checked, "verl", overrides=[f"models.actor={tmp_path}"])


@pytest.mark.parametrize(("planned", "scripted"), [(LORA, ""), ("", LORA), (LORA, f"{LORA} {M}.lora_alpha=8")])
@pytest.mark.slow_except(".*lora_alpha=8")
def test_a_script_with_other_adapters_is_another_experiment(tmp_path, planned, scripted):
    plan = checked("verl", planned).plan
    assert "training.lora is" in refusal(realplan.export, plan, "verl", against=script_of(tmp_path, "verl", scripted))


def test_changes_to_a_script_keep_its_adapters(tmp_path):
    words = f"{LORA} {KL} {M}.lora_alpha=32 {M}.target_modules=[o_proj,down_proj]"
    script = script_of(tmp_path, "verl", words)
    assert not realplan.export(checked("verl", words).plan, "verl", against=script).changes
    under_megatron = checked("verl", f"{BRIDGE} {KL} {M}.lora.target_modules=[linear_proj,linear_fc2]").plan
    changed = realplan.export(under_megatron, "verl", against=script).applied_to(words_of("verl", words))
    back = check(None, changed, device="h100", advise=False)
    assert (back.valid, back.plan.job.training.lora) == (True, under_megatron.job.training.lora)
    assert LORA not in changed
