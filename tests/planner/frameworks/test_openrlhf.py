import shlex

import pytest

from realplan import InputError, load_job
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.search import search_for
from realplan.planner.search.mcmc.chains import SearchBudget

OPENRLHF = DIALECTS["openrlhf"]
PLAIN = (
    "--pretrain Qwen/Qwen3-1.7B --remote_rm_url reward.py --advantage_estimator group_norm --n_samples_per_prompt 4 "
    "--rollout_batch_size 64 --actor_num_gpus_per_node 4 --ref_num_gpus_per_node 2 --vllm_num_engines 2 "
    "--zero_stage 3 --gradient_checkpointing --packing_samples"
)
DOTTED = (
    "--actor.model_name_or_path Qwen/Qwen3-1.7B --reward.remote_url reward.py --algo.advantage.estimator group_norm "
    "--rollout.n_samples_per_prompt 4 --rollout.batch_size 64 --vllm.num_engines 8 --train.colocate_all "
    "--vllm.enable_sleep --vllm.gpu_memory_utilization 0.5 --ds.zero_stage 3 --ds.packing_samples"
)
DYNAMIC = f"{DOTTED.replace('--train.colocate_all', '')} --train.dynamic_batch_enable"


def checked(flags, version=None, advise=False):
    words = ["openrlhf.cli.train_ppo_ray", *shlex.split(flags)]
    return check(None, words, device="h100", framework_version=version, advise=advise)


@pytest.mark.parametrize(
    ("flags", "version"),
    [
        (DOTTED, "0.11"),
        (PLAIN, "0.10.0"),
        (f"{PLAIN} --generate_max_len 512", "0.9.7"),
        (f"{PLAIN} --bf16", "0.9.1"),
        (f"{PLAIN} --bf16 --flash_attn", "0.8.9"),
    ],
)
def test_the_flags_tell_the_version(flags, version):
    verdict = checked(flags)
    assert (verdict.dialect.release.name, verdict.valid, verdict.unknown_keys) == (version, True, [])


def test_a_version_before_the_supported_ones_is_never_called_valid():
    verdict = checked(f"{PLAIN} --bf16 --use_kl_estimator_k3")
    assert (verdict.dialect.release.name, verdict.valid) == ("0.6", None)
    with pytest.raises(InputError, match=r"0\.8\.0 to 0\.11"):
        checked(PLAIN, "0.7.3")


@pytest.mark.parametrize(("version", "training", "inference"), [("0.8.4", 4, 8), ("0.9.10", 4, 8), ("0.10.1", 1, 1)])
def test_micro_batches_have_their_versions_defaults(version, training, inference):
    entries = checked(PLAIN, version).reading.entries
    assert entries["actor_train"].micro_batch_sequences == training
    assert entries["reference_infer"].micro_batch_sequences == inference


@pytest.mark.parametrize(
    ("flags", "version", "caps"),
    [
        ("--max_len 8192", "0.9.7", (1024, 1024)),
        ("--prompt_max_len 300 --generate_max_len 700", "0.9.7", (300, 700)),
        ("--max_len 8192 --max_new_tokens 6000", "0.9.8", (2192, 6000)),
    ],
)
def test_caps_on_lengths_follow_the_version(flags, version, caps):
    lengths = checked(f"{PLAIN} {flags}", version).reading.job.lengths
    assert (lengths.prompt.max, lengths.response.max) == caps


def test_a_flag_may_be_cut_short_unless_that_is_ambiguous():
    verdict = checked(f"{DOTTED} --train.max_ep 3")
    assert verdict.valid
    assert verdict.reading.job.algorithm.update_epochs == 3
    assert "--train.max is short for several flags" in checked(f"{DOTTED} --train.max 3").violations[0]


@pytest.mark.parametrize(
    ("flags", "violation"),
    [
        ("--train.bacth_size 64", "did you mean --train.batch_size?"),
        ("--algo.kl.estimator k4", "takes one of k1, k2, k3"),
        ("--ds.adam_offload true", "takes no value"),
        ("--ckpt.path", "needs a value"),
        ("--train.async_enable", "does not allow --vllm.enable_sleep"),
        ("--train.partial_rollout_enable", "needs --train.async_enable"),
        ("--rollout.vllm_generate_batch_size 65", "needs --train.async_enable"),
        ("--train.agent_func_path agent.sh", "a .py file"),
        ("--algo.dynamic_filtering_enable --algo.dynamic_filtering_range 0.8 0.2", "a lower end"),
        ("--rollout.max_new_tokens 500 --reward.overlong_buffer_len 501", "must not exceed"),
        ("--reward.stop_properly_penalty_coef 1.5", "at most 1"),
        ("--ds.tensor_parallel_size 2 --ds.param_dtype fp16", "needs bf16"),
        ("--data.max_images_per_prompt 1", "does not allow --ds.packing_samples"),
        ("--rollout.micro_batch_size 33", "too few samples"),
        ("--vllm.num_engines 4", "engines have 4 GPUs"),
        ("--algo.advantage.estimator gae --critic.num_nodes 2", "asks for 16"),
        (
            "--reward.remote_url '' --reward.model_name_or_path Qwen/Qwen3-1.7B --eval.dataset a",
            "needs --reward.remote",
        ),
    ],
)
def test_what_openrlhf_refuses_is_invalid(flags, violation):
    assert violation in checked(f"{DOTTED} {flags}").violations[0]


@pytest.mark.parametrize(
    ("flags", "allows", "refuses"),
    [
        (f"{PLAIN} --bf16 --zero_stage 2 --deepspeed_enable_sleep", "0.8.11", "0.8.10"),
        (f"{PLAIN} --vllm_generate_batch_size 128", "0.9.10", "0.10.0"),
        (f"{DOTTED} --algo.advantage.estimator dr_grpo --rollout.n_samples_per_prompt 1", "0.10.4", "0.11"),
        (f"{PLAIN} --use_dynamic_batch", "0.8.6", "0.8.5"),
        (f"{DYNAMIC} --actor.num_gpus_per_node 5", "0.11", "0.10.4"),
    ],
)
def test_a_rule_holds_only_in_its_versions(flags, allows, refuses):
    assert checked(flags, allows).valid
    assert checked(flags, refuses).valid is False


def test_a_launch_without_vllm_is_refused_by_its_flag():
    with pytest.raises(InputError, match="--vllm_num_engines: is missing"):
        checked(PLAIN.replace("--vllm_num_engines 2", ""))


def test_an_update_may_span_several_steps():
    verdict = checked(f"{DOTTED} --train.batch_size 512")
    assert verdict.valid
    assert any("spans several steps" in each for each in verdict.reading.notes.assumptions)


def test_a_colocated_critic_may_be_smaller_or_have_a_pool_with_the_reward_model():
    ppo = f"{DOTTED} --algo.advantage.estimator gae"
    smaller = checked(f"{ppo} --critic.num_gpus_per_node 2")
    assert smaller.valid
    assert smaller.reading.entries["critic_train"].devices == range(2)
    assert "--critic.num_gpus_per_node 2" in " ".join(export(smaller.dialect, smaller.plan).words)
    apart = checked(f"{ppo} --train.colocate_critic_reward")
    assert apart.reading.entries["critic_train"].devices == range(8, 16)
    assert "--train.colocate_critic_reward" in export(apart.dialect, apart.plan).words


def test_colocated_engines_follow_the_actors_gpus_when_the_critic_is_given_some():
    critic = "--algo.advantage.estimator gae --train.colocate_critic_reward --critic.num_gpus_per_node 4"
    verdict = checked(f"{DOTTED} {critic} --reward.num_gpus_per_node 4")
    sizes = {f"{section}.num_gpus_per_node": 6 for section in ("actor", "ref", "critic")}
    assert sizes | {"vllm.num_engines": 6} in verdict.dialect.moves(verdict.config, verdict.reading.job)


@pytest.mark.parametrize(
    ("flags", "version", "effects"),
    [
        ("--bf16 --entropy_loss_coef 0", "0.8.2", []),
        ("--bf16 --entropy_loss_coef 0", "0.8.3", ["more activations"]),
        ("", "0.9.1", ["more memory"]),
        ("--grad_accum_dtype bf16", "0.9.2", []),
        ("--grad_accum_dtype fp32", "0.9.2", ["more state"]),
    ],
)
def test_settings_that_change_the_work_are_named(flags, version, effects):
    assert list(checked(f"{PLAIN} {flags}", version).reading.notes.unmodelled.values()) == effects


@pytest.mark.parametrize(("version", "has_it"), [("0.8.5", False), ("0.8.6", True)])
def test_no_move_has_a_flag_of_a_later_version(version, has_it):
    verdict = checked(f"{PLAIN} --bf16", version)
    assert (
        {"train.dynamic_batch_enable": True} in verdict.dialect.moves(verdict.config, verdict.reading.job)
    ) == has_it


@pytest.mark.parametrize("version", ["0.8.0", "0.8.10", "0.9.8", "0.10.2"])
@pytest.mark.slow_except(r"0\.8\.0")
def test_an_export_is_valid_in_its_version_and_gives_the_plan_back(version):
    job = {
        "algorithm": "grpo",
        "models": {"actor": "Qwen/Qwen3-1.7B", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "nodes": 1, "devices_per_node": 8},
        "batch": {"prompts": 64, "samples_per_prompt": 4},
        "lengths": {"prompt": 300, "response": 700},
        "framework": {"name": "openrlhf", "version": version},
    }
    plan, _ = search_for(OPENRLHF, load_job(job), SearchBudget(0, proposals=2))
    verdict = checked(shlex.join(export(OPENRLHF, plan).words), version)
    assert verdict.valid
    assert not verdict.reading.notes.unmodelled
    assert verdict.prediction.step_s == pytest.approx(plan.predict().step_s)


def test_a_dynamic_batch_has_a_share_for_each_of_the_actors_ranks_and_no_more():
    ppo = f"{DYNAMIC} --algo.advantage.estimator gae --actor.num_gpus_per_node 4"
    assert checked(f"{ppo} --critic.num_gpus_per_node 4").valid
    assert "must not exceed the actor's 4" in checked(f"{ppo} --critic.num_gpus_per_node 8").violations[0]
