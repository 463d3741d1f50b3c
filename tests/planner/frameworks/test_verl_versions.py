import pytest

from realplan import InputError, load_job
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.verl import Verl
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.reading.reader import GivenFacts, read
from realplan.planner.frameworks.search import search_for
from realplan.planner.search.mcmc.chains import SearchBudget

GRPO = (
    "algorithm.adv_estimator=grpo data.train_batch_size=64 A.model.path=Qwen/Qwen3-1.7B A.rollout.n=4 "
    "A.actor.ppo_mini_batch_size=32 A.actor.use_dynamic_bsz=True"
)
PPO = "algorithm.adv_estimator=gae critic.model.path=Qwen/Qwen3-1.7B"
MEGATRON = "--config-name=ppo_megatron_trainer"
FIXED = "A.actor.use_dynamic_bsz=False A.rollout.log_prob_micro_batch_size_per_gpu=4"
SUPPORTED = [release.name for release in Verl.releases if release.is_supported]


def checked(words="", version=None, base=f"{GRPO} A.rollout.name=vllm", program="verl.trainer.main_ppo", **options):
    words = f"{base} {words}".replace("A.", "actor_rollout_ref.").split()
    words.sort(key=lambda word: not word.startswith("--config-name"))
    return check(None, [program, *words], device="h100", framework_version=version, **{"advise": False} | options)


@pytest.mark.parametrize(
    ("words", "version"),
    [
        ("", "0.10"),
        ("A.actor.fsdp_config.grad_offload=False", "0.2"),
        ("A.rollout.multi_turn.max_turns=3", "0.4.0"),
        ("A.actor.optim.warmup_style=cosine A.rollout.engine_kwargs.vllm.swap_space=4", "0.5"),
        ("algorithm.rollout_is=False", "0.6.0"),
        ("reward_model.micro_batch_size_per_gpu=4", "0.7.0"),
        ("critic.model.fsdp_config.param_offload=True", "0.7.1"),
        ("+A.rollout.calculate_log_probs=True", "0.4.0"),
        ("reward_model.enable=True reward_model.model.path=Qwen/Qwen3-1.7B", "0.8"),
    ],
)
def test_the_newest_version_that_suits_the_keys_is_taken(words, version):
    assert checked(words).dialect.release.name == version


def test_a_missing_engine_name_shows_a_version_that_has_a_default():
    assert (checked(base=GRPO).dialect.release.name, checked(base=GRPO).valid) == ("0.5", True)
    assert "rollout.name must be set" in checked(version="0.6", base=GRPO).violations[0]


def test_a_fork_of_the_first_release_is_priced_with_its_defaults():
    base = "A.model.path=Qwen/Qwen3-1.7B critic.model.path=Qwen/Qwen3-1.7B A.actor.ppo_micro_batch_size=8"
    verdict = checked("algorithm.kl_ctrl.kl_coef=0.01", base=base)
    assert (verdict.dialect.release.name, verdict.valid) == ("0.1", None)
    assert "reference" in verdict.plan.job.shapes
    assert verdict.plan.job.framework.padded_micro_batches
    assert verdict.reading.entries["actor_train"].recompute == "none"


@pytest.mark.parametrize(
    ("words", "broken_in", "valid_in", "rule"),
    [
        ("A.rollout.enforce_eager=False", "0.4", "0.5", "needs actor_rollout_ref.rollout.free_cache_engine=False"),
        ("data.max_response_length=8000", "0.6", "0.7", "max_num_batched_tokens 8192 must hold the context of 8512"),
        ("A.rollout.mode=sync", "0.7.0", "0.6", "was removed"),
        ("data.train_batch_size=48", "0.8", "0.9", "does not divide data.train_batch_size"),
        ("data.train_batch_size=48 trainer.use_v1=False", "0.10", None, "does not divide data.train_batch_size"),
        ("data.train_batch_size=48", "0.8", "0.7", "does not divide data.train_batch_size"),
        ("A.actor.ppo_micro_batch_size_per_gpu=3", "0.7", "0.8", "does not divide a rank's 16"),
        (f"{FIXED} A.actor.ppo_micro_batch_size=16", "0.8", "0.7", "read only"),
        (f"{FIXED} A.actor.ppo_micro_batch_size=4", "0.5", None, "without a sequence"),
        (
            "A.rollout.log_prob_use_dynamic_bsz=False A.rollout.log_prob_micro_batch_size_per_gpu=4",
            "0.8",
            "0.7",
            "equal",
        ),
        ("A.actor.ulysses_sequence_parallel_size=2", "0.6", "0.7", "Ulysses needs"),
        (f"{PPO} critic.ulysses_sequence_parallel_size=2", "0.7", "0.8", "critic.model.use_remove_padding"),
        (f"{MEGATRON} A.actor.use_kl_loss=True", "0.7", "0.8", "even under a budget of tokens"),
        (f"{PPO} critic.use_dynamic_bsz=False", "0.10", None, "set one of critic.ppo_micro_batch_size_per_gpu"),
        ("A.model.path=Qwen/Qwen2.5-7B A.rollout.tensor_model_parallel_size=8", "0.10", None, "28 attention heads"),
        ("A.actor.loss_agg_mode=token-sum", "0.8", "0.9", "takes one of"),
        ("A.rollout.val_kwargs.do_sample=True A.rollout.temperature=0", "0.5", None, "temperature above 0"),
        ("A.rollout.multi_turn.enable=True", "0.4", "0.5", "tool_config_path"),
        ("algorithm.adv_estimator=GRPO", "0.10", None, "did you mean grpo?"),
        ("trainer.n_gpus_per_node=8 A.actor.fsdp_config.fsdp_size=3", "0.10", None, "fsdp_size 3 does not divide"),
        ("algorithm.adv_estimator=grop", "0.10", None, "did you mean grpo?"),
        ("A.actor.optim.lrr=1e-6", "0.10", None, "did you mean actor_rollout_ref.actor.optim.lr?"),
        ("A.actor.strategy=megatron", "0.6", None, "--config-name=ppo_megatron_trainer"),
        ("model_engine=megatron", "0.7", "0.8", "--config-name=ppo_megatron_trainer"),
        ("A.actor.megatron.tensor_model_parallel_size=2", "0.10", None, "add model_engine=megatron"),
        ("+A.rollout.n_agent=5", "0.6", "0.5", "n_agent"),
        ("A.rollout.engine_kwargs.vllm.swap_space=4", "0.6", "0.5", "write +"),
        ("model_engine=null", "0.10", None, "chooses a file, so name one"),
        (f"{MEGATRON} +model_engine=megatron", "0.7.1", "0.7.0", "has its own engine"),
        ("+A.rollout.n=2", "0.10", None, "has a value already"),
        ("algorithm.filter_groups.enable=False", "0.6", "0.9", "filter_groups"),
        ("trainer.logger=console,wandb", "0.10", None, "sweep"),
        ("trainer.nnodes 1", "0.10", None, "not of the form key=value"),
        ("--trainer.nnodes=1", "0.10", None, "write a setting as key=value"),
        (f"{MEGATRON} A.actor.megatron.virtual_pipeline_model_parallel_size=2", "0.10", None, "more than one"),
    ],
)
def test_a_rule_holds_in_the_versions_that_have_it(words, broken_in, valid_in, rule):
    assert rule in "\n".join(checked(words, broken_in).violations)
    if valid_in:
        assert checked(words, valid_in).violations == []


@pytest.mark.parametrize(("chunks", "is_valid"), [(2, True), (7, True), (4, False)])
def test_virtual_stages_divide_a_stages_14_layers(chunks, is_valid):
    degrees = f"pipeline_model_parallel_size=2 A.actor.megatron.virtual_pipeline_model_parallel_size={chunks}"
    assert checked(f"model_engine=megatron A.actor.megatron.{degrees}").valid is is_valid


TRANSFORMER = "+A.actor.megatron.override_transformer_config"
COUNTED = " ".join(f"{TRANSFORMER}.account_for_{end}_in_pipeline_split=True" for end in ("embedding", "loss"))


@pytest.mark.parametrize(
    ("pp", "words", "stages"),
    [
        (2, COUNTED, (14, 14)),
        (4, COUNTED, None),
        (8, f"{TRANSFORMER}.pipeline_model_parallel_layout=Ettt|tttt|tttt|tttt|tttt|ttt|ttt|tttL", (4,) * 4 + (3,) * 4),
    ],
    ids=["counted", "30-in-4", "by-hand"],
)
def test_28_layers_are_cut_into_stages_as_megatron_cuts_them(pp, words, stages):
    verdict = checked(f"model_engine=megatron A.actor.megatron.pipeline_model_parallel_size={pp} {words}")
    assert verdict.valid is bool(stages)
    assert (verdict.plan and verdict.plan.calls["actor_train"].layout.stage_layers) == stages


def test_a_short_last_minibatch_is_an_update():
    assert checked("data.train_batch_size=80").plan.job.batch.minibatches == 3


@pytest.mark.parametrize(
    ("words", "key", "by_version"),
    [
        ("", "cuda_graphs", {"0.5": False, "0.6": True}),
        ("", "padded_micro_batches", {"0.6": True, "0.7": False}),
        (MEGATRON, "padded_micro_batches", {"0.5": False, "0.7": False}),
        (f"{MEGATRON} A.model.use_remove_padding=False", "padded_micro_batches", {"0.7": False, "0.8": True}),
        ("", "running_sequences", {"0.8": None, "0.9": 256}),
        ("A.rollout.free_cache_engine=False", "rollout_sleeps", {"0.4": True, "0.5": False}),
    ],
)
def test_a_version_is_priced_with_its_own_habits(words, key, by_version):
    assert {name: getattr(checked(words, name).plan.job.framework, key) for name in by_version} == by_version


@pytest.mark.parametrize(
    ("version", "train", "infer"), [("0.6", 4096, 4096), ("0.8", 4096, 32768), ("0.9", 32768, 32768)]
)
def test_the_critics_budget(version, train, infer):
    entries = checked(f"{PPO} critic.ppo_max_token_len_per_gpu=4096", version).reading.entries
    assert (entries["critic_train"].micro_batch_tokens, entries["critic_infer"].micro_batch_tokens) == (train, infer)


@pytest.mark.parametrize(("is_on", "recompute"), [(True, "full"), (False, "none")])
def test_early_megatron_recomputes_by_the_models_keys(is_on, recompute):
    kwargs = "A.model.gradient_checkpointing_kwargs.activations_checkpoint_granularity=full"
    verdict = checked(f"{MEGATRON} A.model.enable_gradient_checkpointing={is_on} {kwargs}")
    assert verdict.reading.entries["actor_train"].recompute == recompute


def test_the_reward_model_is_a_worker_then_a_server_and_then_under_other_keys():
    words = "reward_model.enable=True reward_model.model.path=Qwen/Qwen3-1.7B"
    worker, server = (checked(words, version).reading.entries["reward_infer"] for version in ("0.6", "0.8"))
    assert (worker.engine, worker.tp, server.tp) == ("fsdp", None, 2)
    assert "reward" not in checked(words, "0.9").plan.job.shapes


@pytest.mark.parametrize(("version", "starts"), [("0.6", True), ("0.7.0", False), ("0.10", False)])
def test_the_cache_holds_the_models_positions_from_0_7(version, starts):
    """Qwen3-8B's weights take 15.3 GiB, and the cache of its 40,960 positions 5.6, of the 19.8 that are given."""
    words = "A.model.path=Qwen/Qwen3-8B A.rollout.tensor_model_parallel_size=1 A.rollout.gpu_memory_utilization=0.25"
    assert (checked(words, version).reading.notes.starved is None) == starts
    assert (checked(f"{words} A.rollout.max_model_len=1024", version).reading.notes.starved is None) == (
        version != "0.7.0"
    )


def test_a_cache_that_cannot_hold_the_positions_is_mended_by_a_shorter_context():
    """The cache of this model's 262,144 positions takes 36 GiB on one GPU, which no fraction of 40 GiB leaves."""
    words = "A.model.path=Qwen/Qwen3-4B-Thinking-2507 A.rollout.tensor_model_parallel_size=1"
    words += " A.actor.ppo_max_token_len_per_gpu=4096"
    verdict = checked(words, advise=True, overrides=["cluster.memory_gib=40"])
    changes = [suggestion["change"] for suggestion in verdict.to_dict()["suggestions"]]
    assert (verdict.exit_status, changes[0]) == (3, "actor_rollout_ref.rollout.max_model_len=1024")


@pytest.mark.parametrize(
    "word",
    [
        "A.actor.calculate_entropy=True",
        "A.rollout.agent.default_agent_loop=tool_agent",
        "A.rollout.response_length=4096",
        "+A.rollout.enable_sleep_mode=False",
        "+A.rollout.engine_kwargs.vllm.max_model_len=4096",
        "+A.model.override_config.num_hidden_layers=2",
        "data.gen_batch_size=128",
        "algorithm.adv_estimator=gigpo",
    ],
)
def test_a_setting_that_changes_the_work_is_named(word):
    [remark] = checked(word).reading.notes.unmodelled
    assert word.partition("=")[0].rpartition(".")[2] in remark


@pytest.mark.parametrize("version", SUPPORTED)
@pytest.mark.parametrize("engine", ["", MEGATRON])
def test_a_versions_own_defaults_draw_no_remark(version, engine):
    """They are given as a whole config, like the dump in a log."""
    verdict = checked(engine, version)
    dialect, config = verdict.dialect, verdict.config
    whole = {key: config.get(dialect.older_names.get(key, key)) for key in dialect.schema(config).defaults}
    whole = dialect.config("the dump", {key: value for key, value in whole.items() if value is not None})
    found = read(dialect, whole, GivenFacts("the dump", "h100", ()))
    assert (found.notes.violations, found.notes.unmodelled) == ([], {})
    assert found.entries == verdict.reading.entries


@pytest.mark.parametrize(
    ("program", "words", "prompts"),
    [
        ("one_step_off_policy.main_ppo", "", 64),
        ("fully_async_policy.fully_async_main", "data.train_batch_size=0 async_training.require_batches=2", 256),
    ],
)
def test_the_experimental_trainers_have_keys_of_their_own(program, words, prompts):
    words += " rollout.n_gpus_per_node=4 trainer.n_gpus_per_node=4"
    verdict = checked(f"{words} A.hybrid_engine=False", program=f"verl.experimental.{program}")
    assert (verdict.valid, verdict.plan.job.batch.prompts, verdict.plan.job.training.staleness) == (True, prompts, 1)
    assert {f"verl.experimental.{program}", "rollout.n_gpus_per_node=4"} <= {*export(Verl(), verdict.plan).words}
    assert "hybrid_engine=False" in checked(words, program=f"verl.experimental.{program}").violations[0]


@pytest.mark.parametrize(("version", "package"), [("0.6.1", "recipe"), ("0.7.1", "verl.experimental")])
def test_an_experimental_trainer_is_exported_under_the_name_that_its_version_has(version, package):
    program = f"{package}.fully_async_policy.fully_async_main"
    words = "data.train_batch_size=0 A.hybrid_engine=False A.rollout.mode=async A.rollout.calculate_log_probs=True"
    assert export(Verl(), checked(words, version, program=program).plan).words[0] == program


def test_a_config_that_its_version_cannot_export_is_still_a_plan():
    plan = checked("A.actor.fsdp_config.grad_offload=False").plan
    assert plan.job.framework.version == "0.2"
    with pytest.raises(InputError, match="is not supported"):
        export(Verl(), plan)


def planned(version, engine, **more):
    job = {
        "algorithm": {"name": "ppo", "kl_coef": 0.01},
        "models": {"actor": "Qwen/Qwen3-1.7B", "reward": "Qwen/Qwen2.5-1.5B"},
        "cluster": {"device": "h100", "nodes": 1, "devices_per_node": 8},
        "batch": {"prompts": 96, "samples_per_prompt": 4, "minibatches": 2},
        "lengths": {"prompt": 512, "response": 9000},
        "framework": {"name": "verl", "version": version},
        "pin": {"actor_train": {"engine": engine}},
    }
    return search_for(Verl(), load_job(job | more), SearchBudget(0, proposals=1))[0]


@pytest.mark.parametrize("engine", ["fsdp", "megatron"])
@pytest.mark.parametrize("version", ["0.4.1", "0.6.0", "0.7.0", "0.9"])
def test_an_export_is_valid_in_its_version_and_reads_as_the_same_plan(version, engine):
    plan = planned(version, engine)
    verdict = checked(" ".join(export(Verl(), plan).words), version, base="")
    assert (verdict.violations, verdict.unknown_keys) == ([], [])
    assert verdict.plan.calls == plan.calls


def test_staleness_is_refused_before_the_v1_trainer():
    with pytest.raises(InputError, match=r"verl 0\.8 has no V1 trainer"):
        planned("0.8", "fsdp", training={"staleness": 1})


@pytest.mark.parametrize(("name", "meant"), [("vLLM", "vllm"), ("vlm", "vllm"), ("sglnag", "sglang"), ("hf", None)])
def test_a_slip_in_the_rollout_engines_name_is_invalid(name, meant):
    violations = checked(f"A.rollout.name={name}").violations
    assert [each.rpartition(" ")[2] for each in violations] == ([f"{meant}?"] if meant else [])
