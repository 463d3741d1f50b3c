import shlex

import pytest

from realplan import InputError, load_job
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.search import search_for
from realplan.planner.models.catalog import SHAPES
from realplan.planner.search.mcmc.chains import SearchBudget

SLIME = DIALECTS["slime"]
LAUNCH = (
    "train.py --hf-checkpoint Qwen/Qwen3-4B --colocate --num-rollout 10 --rollout-batch-size 40 "
    "--n-samples-per-prompt 4 --global-batch-size 160 --rollout-max-response-len 2048 "
    "--use-dynamic-batch-size --max-tokens-per-gpu 4096 --sglang-mem-fraction-static 0.7"
)
EXPERTS = (
    "--hf-checkpoint Qwen/Qwen3-30B-A3B --expert-model-parallel-size 8 --rollout-num-gpus-per-engine 8 "
    "--optimizer-cpu-offload --use-precision-aware-optimizer"
)


def checked(flags="", version=None, launch=LAUNCH, **options):
    words = shlex.split(f"{launch} {flags}")
    return check(None, words, device="h100", framework_version=version, **{"advise": False} | options)


def has_remark(verdict, text):
    return any(text in assumption for assumption in verdict.reading.notes.assumptions)


@pytest.mark.parametrize(
    ("flags", "version"),
    [
        ("--moe-grouped-gemm --sglang-page-size 64 --router-policy random", "0.3.2.dev"),
        ("--qkv-format thd", "0.3.0"),
        ("--critic-lr 1e-5", "0.2.4"),
        ("--sglang-enable-ep-moe", "0.1"),
    ],
)
def test_the_flags_tell_the_version(flags, version):
    verdict = checked(flags)
    assert (verdict.dialect.release.name, verdict.valid, verdict.unknown_keys) == (version, True, [])


def test_a_slip_stops_older_versions_and_is_ignored_by_newer_ones():
    assert "did you mean --sequence-parallel?" in checked("--sequence-paralel", "0.2.2").violations[0]
    verdict = checked("--sequence-paralel")
    assert verdict.valid
    assert verdict.unknown_keys == ["sequence-paralel"]
    assert "did you mean --sequence-parallel?" in verdict.version.audit.remarks()[0]


def test_a_flag_that_its_version_ignores_is_not_priced():
    flags = "--global-batch-size 40 --use-dynamic-global-batch-size"
    assert [checked(flags, version).reading.job.batch.minibatches for version in ("0.2.4", "0.3.0")] == [1, 4]


def test_only_sglangs_flags_can_be_cut_short():
    verdict = checked("--sglang-max-running 7 --tensor-model 2")
    assert verdict.reading.job.framework.running_sequences == 7
    assert verdict.unknown_keys == ["tensor-model"]
    assert verdict.reading.entries["actor_train"].tp == 1
    assert checked("--sglang-max-running 7", "0.2.2").valid is False


def test_a_switch_is_on_whatever_follows_it():
    verdict = checked("--use-kl-loss false")
    assert verdict.valid
    assert "reference" in verdict.reading.job.shapes
    assert has_remark(verdict, "ignores the 'false'")
    assert "takes no value" in checked("--use-kl-loss false", "0.2.2").violations[0]


@pytest.mark.parametrize(
    ("flags", "violation"),
    [
        ("--kl-coef 0.1 --kl-loss-coef 1e-3", "only one of --kl-coef and --kl-loss-coef"),
        ("--use-rollout-logprobs --use-tis", "only one of"),
        ("--advantage-estimator reinforce_plus_plus", "needs --normalize-advantages"),
        ("--eval-interval 5", "needs --eval-prompt-data or --eval-config"),
        ("--eval-prompt-data aime a.jsonl math", "pairs"),
        ("--save-interval 5", "needs --save"),
        ("--use-opd --opd-type megatron", "needs --opd-teacher-load"),
        ("--over-sampling-batch-size 39", "at least --rollout-batch-size"),
        ("--global-batch-size 168", "more than a step's 160"),
        ("--global-batch-size 20", "8 ranks x micro-batch 1 do not divide"),
        ("--rollout-max-context-len 900 --rollout-max-prompt-len 900", "less than --rollout-max-context-len"),
        ("--rollout-temperature 0", "above 0"),
        ("--update-weight-transport disk", "needs --update-weight-disk-dir"),
        ("--prompt-data a.jsonl --use-kl-loss", "needs --ref-load"),
        ("--optimizer-cpu-offload", "needs --use-precision-aware-optimizer"),
        ("--recompute-granularity full", "needs --recompute-method"),
        ("--recompute-granularity selective --recompute-num-layers 1", "allows no"),
        ("--decoder-last-pipeline-num-layers 10", "needs a pipeline"),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 4", "do not divide 36 layers"),
        ("--expert-model-parallel-size 2", "needs a model with experts"),
        ("--num-layers 28", "--num-layers is 28, and the model of --hf-checkpoint has 36"),
        ("--untie-embeddings-and-output-weights", "ties them"),
        ("--rollout-num-gpus-per-engine 2 --sglang-dp-size 2", "needs --sglang-enable-dp-attention"),
        ("--rollout-num-gpus-per-engine 16", "more than the rollout's 8"),
        (f"{EXPERTS} --sglang-ep-size 16", "EP 16 does not divide 8 GPUs"),
        (f"{EXPERTS} --tensor-model-parallel-size 2", "--sequence-parallel"),
    ],
)
def test_what_slime_refuses_is_invalid(flags, violation):
    assert violation in checked(flags).violations[0]


def test_a_shape_that_the_user_sets_is_not_held_against_the_flags():
    assert checked("--num-layers 28", overrides=["models.actor=qwen3-8b"]).valid


def test_the_rest_of_a_batch_is_dropped_and_was_once_refused():
    verdict = checked("--global-batch-size 64")
    assert verdict.valid
    assert verdict.reading.job.batch.minibatches == 2
    assert has_remark(verdict, "drops the other 32")
    assert [each.partition(":")[0] for each in verdict.disagreements] == ["slime 0.1 to 0.2.1"]


def test_without_a_global_batch_each_replica_takes_one_micro_batch():
    verdict = checked("--tensor-model-parallel-size 2", launch=LAUNCH.replace("--global-batch-size 160", ""))
    assert verdict.reading.job.batch.minibatches == 160 // 4


@pytest.mark.parametrize(
    ("flags", "version", "caps"),
    [
        ("--rollout-max-context-len 6000", None, (5999, 2048)),
        ("--rollout-max-context-len 6000 --rollout-max-prompt-len 100", None, (100, 2048)),
        ("--rollout-max-context-len 6000 --custom-generate-function-path a.b", None, (1024, 4976)),
        ("--rollout-max-context-len 2000 --custom-generate-function-path a.b", None, (1000, 1000)),
        ("", "0.2.1", (2047, 2048)),
    ],
)
def test_the_context_length_caps_prompts_and_a_custom_rollout(flags, version, caps):
    lengths = checked(flags, version).reading.job.lengths
    assert (lengths.prompt.max, lengths.response.max) == caps


def test_one_update_reuses_its_log_probabilities_only_in_newer_versions():
    assert "actor_infer" in checked("", "0.2.4").reading.entries
    assert "actor_infer" not in checked("", "0.3.0").reading.entries


def test_a_critic_once_had_its_own_gpus_which_a_colocated_rollout_took_too():
    older, newer = (checked("--advantage-estimator ppo", version) for version in ("0.2.4", "0.3.0"))
    meshes = [
        [each.reading.entries[call].devices for call in ("critic_train", "actor_generate")] for each in (older, newer)
    ]
    assert meshes == [[range(8, 16), range(16)], [range(8), range(8)]]
    assert "--critic-num-nodes" in export(SLIME, older.plan).words
    assert "--critic-num-nodes" not in export(SLIME, newer.plan).words


def test_the_embedding_and_the_loss_may_count_as_layers():
    counted = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
    verdict = checked(f"--hf-checkpoint Qwen/Qwen3-235B-A22B --pipeline-model-parallel-size 4 {counted}")
    assert verdict.reading.entries["actor_train"].stage_layers == (23, 24, 24, 23)


@pytest.mark.parametrize(
    ("flags", "tp", "ep"),
    [
        ("", 8, 1),
        ("--sglang-ep-size 8", 8, 8),
        ("--sglang-enable-dp-attention", 8, 1),
        ("--sglang-enable-dp-attention --sglang-data-parallel-size 4 --sglang-expert-parallel-size 8", 2, 8),
        ("--sglang-enable-dp-attention --sglang-dp-size 8 --sglang-moe-a2a-backend deepep", 1, 8),
    ],
)
def test_a_rollout_with_expert_parallelism_is_priced_and_written_back(flags, tp, ep):
    verdict = checked(f"{EXPERTS} {flags}")
    layout = verdict.plan.calls["actor_generate"].layout
    assert (layout.tp, layout.ep, verdict.valid, verdict.reading.notes.unmodelled) == (tp, ep, True, {})
    again = checked(launch=shlex.join(["train.py", *export(SLIME, verdict.plan).words]))
    assert again.valid
    assert again.reading.entries == verdict.reading.entries
    assert again.prediction.step_s == verdict.prediction.step_s


def test_the_replicas_of_dp_attention_share_an_engines_requests():
    flags = f"{EXPERTS} --sglang-enable-dp-attention --sglang-dp-size 4 --sglang-ep-size 8"
    for more, each in (("--sglang-max-running-requests 100", 25), ("--rollout-batch-size 400", 512 // 4)):
        assert checked(f"{flags} {more}").reading.job.framework.running_sequences == each


def test_advice_includes_dp_attention_and_removes_only_flags_that_are_there():
    changes = [each["change"] for each in checked(EXPERTS, advise=True).to_dict()["suggestions"]]
    assert any("--sglang-enable-dp-attention" in change for change in changes)
    assert not any("remove --sglang" in change for change in changes)


@pytest.mark.parametrize(
    ("flags", "effects"),
    [
        ("--entropy-coef 0.00 --exp-avg-dtype fp32 --sglang-kv-cache-dtype auto --over-sampling-batch-size 40", []),
        ("--entropy-coef 0.01", ["more activations"]),
        ("--exp-avg-dtype bf16", ["less state"]),
        ("--sglang-kv-cache-dtype fp8_e4m3", ["less rollout memory"]),
    ],
)
def test_settings_that_change_the_work_are_named(flags, effects):
    assert list(checked(flags).reading.notes.unmodelled.values()) == effects


@pytest.mark.parametrize("flags", ["--train-backend fsdp", "--loss-type sft_loss"])
def test_what_cannot_be_priced_is_refused_by_its_flag(flags):
    with pytest.raises(InputError, match=flags.split()[0]):
        checked(flags)


@pytest.mark.parametrize(("version", "algorithm"), [("0.1", "grpo"), ("0.2.1", "ppo"), ("0.2.4", "grpo")])
@pytest.mark.slow_except(r"0\.2\.1.*")
def test_an_export_is_valid_in_its_version_and_gives_the_plan_back(version, algorithm):
    job = {
        "algorithm": algorithm,
        "models": {"actor": "Qwen/Qwen3-1.7B", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "nodes": 1, "devices_per_node": 8},
        "batch": {"prompts": 64, "samples_per_prompt": 4},
        "lengths": {"prompt": 700, "response": 300},
        "framework": {"name": "slime", "version": version},
    }
    plan, _ = search_for(SLIME, load_job(job), SearchBudget(0, proposals=2))
    verdict = checked(version=version, launch=shlex.join(["train.py", *export(SLIME, plan).words]))
    assert verdict.valid
    assert not verdict.unknown_keys
    assert verdict.prediction.step_s == pytest.approx(plan.predict().step_s)


def test_the_distilled_small_model_does_not_tie_its_embeddings():
    flags = "--num-layers 28 --untie-embeddings-and-output-weights --hf-checkpoint /models/"
    assert not checked(flags + "DeepSeek-R1-Distill-Qwen-1.5B").violations
    assert "ties them" in checked(flags + "Qwen2.5-1.5B-Instruct").violations[0]


@pytest.mark.parametrize(
    ("flags", "sizes", "name"),
    [
        ("--spec plugins.qwen3_5 get_spec --num-experts 256", (40, 2048, 16, 248_320), "qwen3.5-35b-a3b"),
        ("--spec plugins.qwen3_5 get_spec", (64, 5120, 24, 248_320), "qwen3.5-27b"),
        ("--multi-latent-attention --num-experts 384", (61, 7168, 64, 163_840), "kimi-k2"),
    ],
)
def test_a_renamed_checkpoint_with_custom_layers_is_known_by_its_sizes(flags, sizes, name):
    stated = "--num-layers {} --hidden-size {} --num-attention-heads {} --vocab-size {}".format(*sizes)
    verdict = checked(f"--hf-checkpoint /data/step-500 --untie-embeddings-and-output-weights {stated} {flags}")
    assert verdict.reading.job.shapes["actor"] == SHAPES[name]
    assert has_remark(verdict, f"the shape of {name}")
    assert not verdict.reading.notes.unmodelled
