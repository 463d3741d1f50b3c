import shlex

import pytest

from realplan import InputError, load_job, load_plan
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.search import search_for
from realplan.planner.report.terminal import as_text
from realplan.planner.search.mcmc.chains import SearchBudget

QWEN_7B_PARAMETERS = 7_615_616_512
AREAL = DIALECTS["areal"]
SUPPORTED = [release.name for release in AREAL.releases if release.is_supported]

COMMON = """
cluster: {n_nodes: 2, n_gpus_per_node: 8}
gconfig: {n_samples: 4, max_new_tokens: 1024}
train_dataset: {batch_size: 64, max_length: 512}
actor:
  path: Qwen/Qwen2.5-7B
  kl_ctl: 0
  gradient_checkpointing: true
  mb_spec: {max_tokens_per_mb: 4096}
"""
BACKENDS = COMMON + "  backend: fsdp:d8\nrollout: {backend: 'sglang:d8'}\n"
MODE = COMMON + "allocation_mode: sglang:d8+d8\n"
COLOCATED = "++rollout.scheduling_strategy={type:colocation,target:actor} ++enable_offload=true"
MEGATRON = "actor.backend=megatron:d4t2"
EXPERTS = "actor.path=Qwen/Qwen3-30B-A3B actor.backend=megatron:d8e8 rollout.backend=sglang:d1t8"


@pytest.fixture
def checked(tmp_path):
    def run(words="", text=BACKENDS, version=None, advise=False):
        (tmp_path / "run.yaml").write_text(text)
        return check(tmp_path / "run.yaml", shlex.split(words), device="h100", framework_version=version, advise=advise)

    return run


@pytest.mark.parametrize(
    ("text", "words", "version", "valid"),
    [
        (BACKENDS, "", "2.0.1.dev", True),
        (BACKENDS, "++actor.behave_imp_weight_cap=5", "1.0.3", True),
        (BACKENDS + "allocation_mode: sglang:d2+d2\n", "", "2.0.1.dev", True),
        (MODE, "", "1.0.2", True),
        (MODE, "++actor.behav_imp_weight_cap=5", "1.0.0", True),
        (MODE, "++actor.group_size=4", "0.5", None),
        (MODE, "allocation_mode=sglang.d8+d8 ++actor.backend=fsdp", "0.4.0", None),
    ],
)
def test_the_version_is_inferred_and_its_own_keys_give_the_degrees(checked, text, words, version, valid):
    verdict = checked(words, text)
    assert (verdict.dialect.release.name, verdict.valid) == (version, valid)
    assert [verdict.plan.calls[name].layout.dp for name in ("actor_generate", "actor_train")] == [8, 8]


@pytest.mark.parametrize("text", [MODE.replace("d8+d8", "d4m2p1+d4m2p1"), COMMON + "dataset: {train_bs_n_seqs: 8}"])
def test_a_config_from_before_areal_lite_is_refused(checked, text):
    with pytest.raises(InputError, match="before AReaL-lite"):
        checked("allocation_mode=sglang.d8+d8" if "dataset: {t" in text else "", text)


def test_a_config_without_a_rollout_is_refused(checked):
    with pytest.raises(InputError, match="only PPO and GRPO"):
        checked(text="actor: {backend: 'fsdp:d8', path: Qwen/Qwen2.5-7B}")


@pytest.mark.parametrize(
    ("version", "words", "state_bytes"),
    [("1.0.4", "", 8), ("2.0.0", "", 16), ("2.0.0", "++actor.optimizer_dtype=bf16", 8)],
)
def test_fsdps_state_has_the_versions_precision(checked, version, words, state_bytes):
    # A small rollout leaves the peak to the trainer.
    tensors = checked(f"{words} ++sglang.mem_fraction_static=0.22", version=version).prediction.peak.tensors
    state = sum(size for label, size in tensors.items() if label.startswith("actor "))
    assert state == pytest.approx(state_bytes * QWEN_7B_PARAMETERS / 8, rel=0.02)


@pytest.mark.parametrize("version", [None, "2.0.0"])
def test_an_entry_scripts_own_key_is_unknown_and_not_invalid(checked, version):
    verdict = checked(text=BACKENDS + "sandbox: {timeout: 5}\n", version=version)
    assert (verdict.unknown_keys, verdict.violations) == (["sandbox.timeout"], [])
    assert "entry script" in " ".join(as_text(verdict).split())


def test_an_unknown_key_in_one_of_areals_sections_needs_a_fork(checked):
    assert checked("++actor.entropy_bonus=1").valid is None
    assert checked("++actor.entropy_bonus=1", version="2.0.0").valid is False


@pytest.mark.parametrize(
    ("version", "words", "rule"),
    [
        (None, "++total_trian_epochs=1", "did you mean total_train_epochs"),
        (None, "++gconfig.n_sample=1", "did you mean gconfig.n_samples"),
        (None, "seed=2", "the YAML file has no such key"),
        (None, "+actor.kl_ctl=0", "has a value already"),
        (None, "++recover.mode=resume", "one of on, off, auto, disabled"),
        (None, "++ref.path=Qwen/Qwen2.5-7B", "ref.backend is missing"),
        ("2.0.0", "actor.backend=d8", "must name its engine"),
        ("2.0.0", "rollout.backend=sglang:d8e2", "only d, p and t"),
        ("2.0.0", "\"actor.backend='megatron:(attn:d4p2|ffn:d8p1)'\"", "same p for attn and ffn"),
        (None, "actor.backend=fsdp:d1t8", "4 KV heads"),
        (None, "actor.backend=fsdp:d7", "do not divide train_dataset.batch_size"),
        (None, "++actor.ppo_n_minibatches=33", "32 samples, too few"),
        (None, "actor.backend=megatron:d2p4 ++actor.ppo_n_minibatches=17", "of 8 micro-batches"),
        (None, "actor.mb_spec.max_tokens_per_mb=1024", "does not hold"),
        (None, "++actor.use_sapo_loss=true ++actor.use_decoupled_loss=true", "cannot go with"),
        (None, "++actor.use_cispo_loss=true", "eps_clip_higher"),
        (None, "++actor.rejection_sampling.upper=1", "above 1"),
        (None, "++actor.overlong_reward_penalty=true", "needs actor.overlong_tokens"),
        (None, "++actor.megatron.lm_head_loss_chunk_size=8", "needs actor.megatron.enable_chunked_logits"),
        (None, "++actor.enable_tree_training=true", "needs actor.pad_to_maximum"),
        (None, "++actor.enable_delta_weight_update=true", "needs Megatron and SGLang"),
        (None, "++actor.use_lora=true", "weight_update_mode=disk"),
        (None, "++rollout.agent.mode=online", "need total_train_steps"),
        (None, "++rollout.queue_size=32", "must hold 64 prompts"),
        (None, "++rollout.consumer_batch_size=8", "never complete"),
        (None, "++actor._version=v2", "must be the same"),
        (None, f"{MEGATRON} ++actor.megatron.virtual_pipeline_parallel_size=2", "needs a pipeline"),
        (None, "++actor.weight_update_mode=awex", "needs a Megatron actor"),
        (None, "++sglang.dp_size=2", "needs sglang.enable_dp_attention"),
        (None, f"{EXPERTS} ++sglang.ep_size=16", "does not divide the 8 GPUs of a server"),
        (None, COLOCATED, "disk or awex"),
        ("2.0.0", f"{COLOCATED} {MEGATRON} ++actor.weight_update_mode=awex", "weight_update_mode=disk"),
        ("2.0.0", f"{COLOCATED} ++actor.weight_update_mode=disk rollout.backend=sglang:d4t2", "one replica for each"),
        ("1.0.4", "rollout.backend=sglang:d4p2", "cannot be pipelined"),
        ("2.0.0", f"{MEGATRON} rollout.backend=vllm:d4p2", "Megatron's 1 stages"),
        ("1.0.3", "++actor.behave_imp_weight_cap=1", "above 1"),
    ],
)
def test_a_broken_rule_is_named(checked, version, words, rule):
    assert rule in "\n".join(checked(words, version=version).violations)


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (None, "actor.mb_spec.max_tokens_per_mb=1200"),
        (None, "++actor.ppo_n_minibatches=32"),
        (None, f"{COLOCATED} {MEGATRON} ++actor.weight_update_mode=awex rollout.backend=sglang:d4t2"),
        (None, f"{MEGATRON} rollout.backend=vllm:d4p2"),
        ("2.0.0", "rollout.backend=sglang:d4p2"),
        ("2.0.0", f"{COLOCATED} ++actor.weight_update_mode=disk"),
    ],
)
def test_what_the_version_allows_is_valid(checked, version, words):
    assert checked(words, version=version).violations == []


def test_a_rule_on_a_value_that_is_not_known_is_left_out_aloud(checked):
    verdict = checked(text=BACKENDS + "total_train_epochs: ${oc.env:EPOCHS}")
    assert verdict.valid
    assert any("EPOCHS" in assumption for assumption in verdict.reading.notes.assumptions)


def test_allocation_mode_does_not_stand_in_for_the_backends(checked):
    assert "actor.backend is missing" in checked(text=MODE, version="2").violations[0]


@pytest.mark.parametrize(
    ("launcher", "mode", "rule"),
    [("local", "", "which the launcher reads"), ("ray", "sglang:d8+fsdp:d8", "need all 32 GPUs")],
)
def test_a_launcher_has_rules_of_its_own(tmp_path, launcher, mode, rule):
    (tmp_path / "run.yaml").write_text(BACKENDS + f"allocation_mode: '{mode}'")
    command = f"python -m areal.infra.launcher.{launcher} rl.py --config {tmp_path}/run.yaml cluster.n_nodes=4"
    assert rule in "\n".join(check(None, command.split(), device="h100", advise=False).violations)


def test_awex_colocates_without_a_scheduling_strategy(checked):
    calls = checked(f"{MEGATRON} ++actor.weight_update_mode=awex").plan.calls
    assert calls["actor_generate"].layout.mesh == calls["actor_train"].layout.mesh
    assert "optimizer" in calls["actor_train"].offload


def test_before_offloading_a_colocated_rollout_keeps_its_memory(checked):
    verdict = checked("\"allocation_mode='sglang[rollout]:d8|fsdp[actor]:d8'\"", MODE)
    assert (verdict.valid, verdict.fits) == (True, False)
    assert verdict.prediction.calls["actor_train"].peak_memory_gib > 0.9 * 79


def test_sections_are_shared_and_removed_as_in_omegaconf(checked):
    text = BACKENDS.replace("kl_ctl: 0", "kl_ctl: 0.1") + (
        "ref: {backend: '${actor.backend}', mb_spec: '${actor.mb_spec}', "
        "scheduling_strategy: {type: colocation, target: actor}}"
    )
    assert checked(text=text).plan.calls["reference_infer"].options.micro_batch_tokens == 4096
    assert all("reference_infer" not in checked(word, text).plan.calls for word in ("ref=null", "~ref"))


@pytest.mark.parametrize(("method", "has_pass"), [("recompute", True), ("loglinear", False)])
def test_an_approximate_proximal_policy_takes_no_pass(checked, method, has_pass):
    verdict = checked(f"++actor.use_decoupled_loss=true ++actor.prox_logp_method={method}")
    assert ("actor_infer" in verdict.plan.calls) == has_pass
    assert export(AREAL, verdict.plan).plan.calls == verdict.plan.calls


@pytest.mark.parametrize(
    ("words", "effects"),
    [
        ("++actor.archon.fp8_config.mode=disabled ++rollout.agent.mode=inline ++sglang.kv_cache_dtype=auto", []),
        ("++actor.megatron.enable_mtp=true ++vllm.cpu_offload_gb=4", []),
        (f"{MEGATRON} ++actor.megatron.enable_mtp=true", ["more state"]),
        ("++actor.optimizer.type=sgd", ["less state"]),
        ("++actor.attn_impl=eager", ["more memory"]),
        ("++actor.pad_to_maximum=true", ["time"]),
        ("++sglang.kv_cache_dtype=fp8_e5m2", ["time"]),
        ("++sglang.kv_cache_dtype=fp8_e5m2 ++sglang.mem_fraction_static=0.1", ["less rollout memory"]),
    ],
)
def test_only_settings_that_change_the_work_are_named(checked, words, effects):
    assert list(checked(words).reading.notes.unmodelled.values()) == effects


def test_vllms_cache_must_hold_its_default_context(checked):
    words = "rollout.backend=vllm:d8 ++vllm.gpu_memory_utilization=0.22"
    assert "32,768 tokens" in checked(words).reading.notes.starved
    assert checked(f"{words} ++vllm.max_model_len=1536").fits


@pytest.mark.parametrize(("dp", "tp"), [(1, 8), (2, 4), (8, 1)])
def test_dp_attention_is_read_and_written(checked, dp, tp):
    plan = checked(f"{EXPERTS} ++sglang.ep_size=8 ++sglang.enable_dp_attention=true ++sglang.dp_size={dp}").plan
    layout = plan.calls["actor_generate"].layout
    assert (layout.dp, layout.tp, layout.ep) == (dp, tp, 8)
    exported = export(AREAL, plan)
    assert {"++rollout.backend=sglang:d1p1t8", f"++sglang.dp_size={dp}", "++sglang.ep_size=8"} <= {*exported.words}
    assert exported.plan.calls == plan.calls


@pytest.mark.parametrize("version", SUPPORTED)
def test_an_export_is_valid_for_its_version_and_gives_the_same_plan(checked, version):
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0.01},
        "models": {"actor": "Qwen/Qwen2.5-1.5B", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "devices_per_node": 4},
        "batch": {"prompts": 24, "samples_per_prompt": 4},
        "lengths": {"prompt": 256, "response": 512},
    }
    plan, _ = search_for(AREAL.at(version), load_job(job), SearchBudget(0, proposals=1))
    verdict = checked(shlex.join(export(AREAL, plan).words), "seed: 1", version)
    assert (verdict.valid, verdict.unknown_keys) == (True, [])
    assert verdict.plan.calls == plan.calls
    assert plan.job.framework.fp32_state == version.startswith("2")


def test_the_users_precision_survives_an_export(checked):
    words = export(AREAL, checked("++actor.optimizer_dtype=bfloat16").plan).words
    assert "++actor.optimizer_dtype=bfloat16" in words


def test_a_plan_that_was_stored_without_a_version_is_exported_at_todays_precision(checked, tmp_path):
    plan = checked(version="1.0.4").plan
    plan.save(tmp_path / "plan.yaml")
    lines = (tmp_path / "plan.yaml").read_text().splitlines()
    (tmp_path / "plan.yaml").write_text("\n".join(line for line in lines if "1.0.4" not in line))
    stored = load_plan(tmp_path / "plan.yaml")
    assert stored.job.framework.version is None
    assert stored.predict().to_dict() == plan.predict().to_dict()
    assert export(AREAL, stored).plan.job.framework.fp32_state


@pytest.mark.parametrize("text", [MODE, BACKENDS])
def test_a_repair_is_written_in_the_configs_own_style(checked, text):
    verdict = checked("cluster.n_nodes=1", text, advise=True)
    repaired = checked(f"cluster.n_nodes=1 {verdict.to_dict()['suggestions'][0]['change']}", text)
    assert (verdict.valid, repaired.valid, repaired.fits) == (False, True, True)
    assert repaired.dialect.release == verdict.dialect.release
