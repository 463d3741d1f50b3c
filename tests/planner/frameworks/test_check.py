import json
import re
import shlex

import pytest
from typer.testing import CliRunner

import realplan
from realplan import InputError, load_plan
from realplan.cli import app
from realplan.planner.correction import profile_of_the_preset
from realplan.planner.cost.profile.file import Logged, Observed
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.model_paths import shape_name
from realplan.planner.frameworks.export import export
from realplan.planner.report.terminal import as_text
from realplan.planner.spec.lengths import Lengths
from tests.planner.frameworks.configs import FILES, REAL_LENGTHS, A

GIB = 2**30
QWEN_7B_PARAMETERS = 7_615_616_512


@pytest.fixture
def checked(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def run(name, words="", device="h100", advise=False, **options):
        return check(tmp_path / name, shlex.split(words), device=device, advise=advise, **options)

    return run


def test_areal_that_asks_for_eight_of_four_gpus_is_invalid(checked):
    verdict = checked("areal.yaml", advise=True)
    assert (verdict.valid, verdict.fits, verdict.exit_status) == (False, None, 4)
    assert "needs 8 GPUs" in verdict.reading.notes.violations[0]
    assert checked("areal.yaml", verdict.to_dict()["suggestions"][0]["change"]).exit_status == 0
    assert checked("areal.yaml", "cluster.n_gpus_per_node=8").valid


def test_openrlhf_with_long_responses_needs_the_references_gpus(checked):
    verdict = checked("openrlhf.sh", advise=True)
    assert (verdict.valid, verdict.fits, verdict.exit_status) == (True, False, 3)
    assert verdict.reading.job.cluster.nodes == 3
    changes = [suggestion["settings"] for suggestion in verdict.to_dict()["suggestions"]]
    assert any(c.get("ref_num_gpus_per_node", 6) < 6 and c.get("actor_num_gpus_per_node", 1) > 1 for c in changes)
    for suggestion in verdict.to_dict()["suggestions"]:
        again = checked("openrlhf.sh", suggestion["change"])
        assert (again.exit_status, again.prediction.step_s) == (0, suggestion["step_s"])


def test_a_pool_spread_over_nodes_pays_for_their_links(checked):
    def train_s(pool):
        return checked("openrlhf.sh", f"--generate_max_len 256 {pool}").prediction.calls["actor_train"].time_s

    assert train_s("") > 2 * train_s("--actor_num_nodes 1 --actor_num_gpus_per_node 3")


def test_verl_fits_on_two_large_gpus_and_not_on_two_small_ones(checked):
    verdict = checked("verl.sh", device="h800", overrides=REAL_LENGTHS)
    assert (verdict.valid, verdict.fits) == (True, True)
    held = verdict.prediction.peak.tensors
    assert sum(held[f"actor {part}"] for part in ("weights", "gradients", "optimizer")) == 16 * QWEN_7B_PARAMETERS / 2
    for offload in ("True", "False"):
        assert (
            checked("verl.sh", device="a100-40gb", overrides=REAL_LENGTHS, variables={"OFFLOAD": offload}).fits is False
        )


def test_slime_names_host_memory(checked):
    verdict = checked("slime.sh", overrides=["cluster.host_memory_gib=256"])
    assert verdict.fits is False
    assert ["host memory" in limit for limit in verdict.limits] == [True]
    assert verdict.prediction.peak_host_memory_gib > 16 * 30.5e9 / GIB
    assert checked("slime.sh").fits


def test_following_the_advice_ends_at_a_config_that_is_called_good(checked):
    words = f"{A}.model.path=Qwen/Qwen2.5-0.5B"
    first = checked("verl.sh", words, advise=True)
    fastest = min(first.to_dict()["suggestions"], key=lambda suggestion: suggestion["step_s"])
    assert fastest["step_s"] < first.prediction.step_s
    last = checked("verl.sh", f"{words} {fastest['change']}", advise=True)
    assert (last.suggestions, last.reading.job.batch) == ([], first.reading.job.batch)


@pytest.mark.parametrize(
    ("name", "words", "prompts", "samples", "minibatches"),
    [
        ("verl.sh", "", 1024, 5, 4),
        ("openrlhf.sh", "", 72, 8, 4),
        ("slime.sh", "--global-batch-size 64", 32, 8, 4),
        ("areal.yaml", "actor.ppo_n_minibatches=4", 256, 4, 4),
    ],
)
def test_each_frameworks_batch_units(checked, name, words, prompts, samples, minibatches):
    assert [value for _, value in checked(name, words).reading.job.batch] == [prompts, samples, minibatches]


@pytest.mark.parametrize(
    ("name", "words", "rule"),
    [
        ("verl.sh", f"{A}.actor.ppo_mini_batch_size=2048", "exceeds data.train_batch_size"),
        ("verl.sh", f"{A}.actor.ppo_micro_batch_size_per_gpu=7", "does not divide a rank's 640"),
        ("verl.sh", f"{A}.actor.ppo_micro_batch_size=32", "set one of"),
        ("verl.sh", f"{A}.actor.use_dynamic_bsz=True {A}.actor.ppo_max_token_len_per_gpu=1024", "longest sequence"),
        ("verl.sh", f"{A}.rollout.tensor_model_parallel_size=4", "do not divide the 2 GPUs"),
        ("verl.sh", f"{A}.rollout.pipeline_model_parallel_size=2", "cannot be pipelined"),
        ("verl.sh", f"trainer.n_gpus_per_node=8 {A}.actor.ulysses_sequence_parallel_size=8", "28 heads"),
        ("verl.sh", f"model_engine=megatron {A}.actor.megatron.pipeline_model_parallel_size=3", "28 layers"),
        ("openrlhf.sh", "--colocate_actor_ref", "same nodes and GPUs"),
        ("openrlhf.sh", "--train_batch_size 128", "no multiple of the actor's 3 ranks"),
        ("openrlhf.sh", "--n_samples_per_prompt 1 --train_batch_size 72", "several samples"),
        ("slime.sh", "--expert-tensor-parallel-size 4", "expert TP 4 x EP 8"),
        ("slime.sh", "--num-steps-per-rollout 2", "--global-batch-size 256"),
        ("areal.yaml", "actor.backend=fsdp:d1p2 rollout.backend=vllm:d2", "d, t and c only"),
        ("areal.yaml", "actor.backend=fsdp:d2 rollout.backend=vllm:d2 actor.offload=true", "enable_offload"),
    ],
)
def test_a_broken_rule_is_named(checked, name, words, rule):
    verdict = checked(name, words)
    assert verdict.exit_status == 4
    assert rule in "\n".join(verdict.reading.notes.violations)


@pytest.mark.parametrize(
    ("name", "words", "staleness"),
    [
        ("verl.sh", f"{A}.rollout.mode=async", 0),
        ("verl.sh", f"trainer.v1.trainer_mode=separate_async {A}.rollout.nnodes=1", 1),
        ("openrlhf.sh", "--async_train", 1),
        ("areal.yaml", "rollout.max_head_offpolicyness=2", 2),
    ],
)
def test_staleness_is_read_in_steps(checked, name, words, staleness):
    assert checked(name, words).reading.job.training.staleness == staleness


def test_a_fraction_too_small_for_the_weights_does_not_fit(checked):
    verdict = checked("verl.sh", f"{A}.rollout.gpu_memory_utilization=0.05", overrides=REAL_LENGTHS)
    assert verdict.fits is False
    assert "gpu_memory_utilization 0.05" in verdict.limits[0]


def test_vllm_needs_a_cache_for_one_sequence_of_its_own_cap(checked):
    """A token takes 28 KiB on each of two GPUs, so 0.6 of an H100 holds a million beside the weights, and not two."""
    million, two = (
        checked("verl.sh", f"{A}.rollout.max_model_len={tokens}", overrides=REAL_LENGTHS) for tokens in (2**20, 2**21)
    )
    assert (million.fits, two.fits) == (True, False)
    assert "max_model_len" in two.limits[0]


@pytest.mark.parametrize(
    "words",
    [
        "verl.sh -- --set x=1",
        "verl.sh -- --env=N=2",
        "-- python train.py --set x=1",
        "verl.sh -- --profile p.json",
        "-- python train.py --profile=p.json",
    ],
)
def test_an_option_of_ours_among_the_frameworks_settings_is_refused(words):
    assert "move it before the --" in str(CliRunner().invoke(app, ["check", "--device=h100", *words.split()]).exception)


def test_the_profile_options_of_megatron_and_srun_are_not_taken_for_ours(checked, tmp_path):
    launch = (
        f"python -m verl.trainer.main_ppo {A}.rollout.name=vllm {A}.model.path=Qwen3-0.6B algorithm.adv_estimator=rloo"
    )
    for words in (f"{tmp_path}/slime.sh -- --profile --profile-step-start 2", f"-- srun --profile=all {launch}"):
        result = CliRunner().invoke(app, ["check", "--device=h100", "--json", *words.split()])
        assert "valid" in json.loads(result.stdout)


def test_a_logs_correction_prices_a_check_and_replaces_the_assumed_lengths(checked, tmp_path):
    plain = checked("verl.sh")
    job = plain.reading.job
    seen = Lengths.parse({part: {"mean": 100, "max": length.max} for part, length in job.lengths.parts.items()}, "seen")
    logged = Logged(framework="verl", calls={"actor_generate": 2})
    observed = Observed(assumed_lengths=job.lengths, lengths=seen, slowdowns=(), logged=logged)
    profile_of_the_preset(job).model_copy(update={"observed": observed}).save(tmp_path / "log.json")

    line = ["check", str(tmp_path / "verl.sh"), "--device=h100", "--json", "--profile", str(tmp_path / "log.json")]
    corrected = json.loads(CliRunner().invoke(app, line).stdout)
    stated = checked("verl.sh", overrides=["lengths.prompt.mean=100", "lengths.response.mean=100"]).to_dict()
    generation_s = [each["calls"]["actor_generate"]["time_s"] for each in (corrected, stated)]
    assert generation_s[0] == pytest.approx(2 * generation_s[1])
    for verdict, is_at_cap in ((plain.to_dict(), True), (corrected, False)):
        assert verdict["step_is_upper_bound"] == is_at_cap
        assert any("the worst case" in assumption for assumption in verdict["assumptions"]) == is_at_cap

    with pytest.raises(InputError, match="times realplan's own layers"):
        checked("verl.sh", profile=profile_of_the_preset(job))
    with pytest.raises(InputError, match="use it with 'check' or '--for verl' on h100"):
        checked("verl.sh", device="a100", profile=tmp_path / "log.json")


def test_a_config_close_to_the_memory_limit_is_warned_of_once(checked):
    peak_gib = checked("verl.sh", f"{A}.rollout.gpu_memory_utilization=0.1").prediction.peak_memory_gib
    for spare, warnings in ((1.02, 1), (1.2, 0)):
        overrides = [f"cluster.memory_gib={spare * peak_gib}"]
        verdict = checked("verl.sh", f"{A}.rollout.gpu_memory_utilization=0.2", overrides=overrides)
        assert (verdict.exit_status, as_text(verdict).count("Close to the memory limit")) == (0, warnings)


def test_an_engine_that_never_sleeps_keeps_its_fraction_during_training(checked):
    asleep, awake = (checked("verl.sh", f"{A}.rollout.free_cache_engine={on}").prediction for on in (True, False))
    assert awake.peak_memory_gib - asleep.peak_memory_gib == pytest.approx(0.6 * 79.1, abs=0.2)


def test_zero_2_keeps_whole_weights(checked):
    held = checked("openrlhf.sh", "--zero_stage 2").prediction.peak.tensors
    assert (held["actor weights"], held["actor optimizer"]) == (2 * QWEN_7B_PARAMETERS, 12 * QWEN_7B_PARAMETERS / 3)


def test_what_is_not_modelled_is_named_and_withholds_only_the_answer_that_it_could_turn(checked):
    in_bf16 = f"{A}.actor.fsdp_config.model_dtype=bf16"
    large, small = (
        checked("verl.sh", in_bf16, device=device, overrides=REAL_LENGTHS) for device in ("h200", "a100-40gb")
    )
    assert (large.fits, small.fits, small.exit_status) == (True, None, 0)
    assert small.to_dict()["unmodelled"] == [f"16-bit weights and optimizer state ({A}.actor.fsdp_config.model_dtype)"]
    assert checked("verl.sh", f"{A}.model.path=Qwen/Qwen2.5-VL-3B-Instruct").fits is None


HOST_OPTIMIZER = f"model_engine=megatron +{A}.actor.optim.override_optimizer_config.optimizer_cpu_offload=True"


@pytest.mark.parametrize(
    ("name", "words", "key"),
    [
        ("slime.sh", "--optimizer-offload-fraction 0.1", "--optimizer-offload-fraction"),
        ("verl.sh", HOST_OPTIMIZER, "optimizer_offload_fraction"),
        ("verl.sh", f"model_engine=megatron {A}.actor.megatron.use_distributed_optimizer=False", "use_distributed"),
        ("verl.sh", f"{A}.actor.fsdp_config.reshard_after_forward=False", "reshard_after_forward"),
        ("verl.sh", f"{A}.rollout.dtype=float32", "rollout.dtype"),
        ("verl.sh", f"{A}.actor.optim.optimizer=AdamW8bit", "optim.optimizer"),
        ("verl.sh", f"{A}.actor.entropy_from_logits_with_chunking=True", "with_chunking"),
        ("verl.sh", f"{A}.rollout.max_model_len=1024", "max_model_len"),
        ("areal.yaml", "actor.dtype=float32", "actor.dtype"),
    ],
)
def test_state_of_another_size_than_is_priced_is_named(checked, name, words, key):
    assert [key in setting for setting in checked(name, words).reading.notes.unmodelled] == [True]


def test_added_settings_go_to_the_launch_and_not_to_a_command_after_it(checked, tmp_path):
    (tmp_path / "logged.sh").write_text(FILES["verl.sh"].rstrip() + " 2>&1 | tee run.log\n")
    logged, plain = (checked(name, f"{A}.rollout.n=2").to_dict() for name in ("logged.sh", "verl.sh"))
    assert logged | {"files": plain["files"]} == plain


def test_a_quote_in_a_value_is_escaped_for_hydra(checked):
    verdict = checked("verl.sh", shlex.quote(r"algorithm.adv_estimator='it\'s'"))
    assert r"algorithm.adv_estimator='it\'s'" in export(verdict.dialect, verdict.reading.plan).words


def test_a_yaml_config_says_what_the_overrides_say(checked, tmp_path):
    (tmp_path / "base.yaml").write_text("defaults: [ppo_trainer, _self_]\ntrainer: {n_gpus_per_node: 2}\nmicro: 16\n")
    (tmp_path / "mine.yaml").write_text(
        """
defaults: [base, _self_]
algorithm: {adv_estimator: grpo}
data: {max_response_length: "${oc.env:RESPONSE,1024}"}
actor_rollout_ref:
  model: {path: Qwen/Qwen2-7B-Instruct}
  actor:
    use_kl_loss: true
    ppo_micro_batch_size_per_gpu: ${micro}
    fsdp_config: {param_offload: true, optimizer_offload: "${.param_offload}"}
  rollout: {name: vllm, n: 5, gpu_memory_utilization: 0.6, log_prob_micro_batch_size_per_gpu: 16}
  ref: {log_prob_micro_batch_size_per_gpu: "${oc.select:missing,16}"}
"""
    )
    assert checked("mine.yaml").prediction.to_dict() == checked("verl.sh").prediction.to_dict()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILES["verl.sh"].replace("nnodes=1", "nnodes=$SLURM_NNODES"), r"trainer.nnodes.*--env SLURM_NNODES="),
        (FILES["verl.sh"].replace("nnodes=1", "nnodes=$(wc -l < hosts)"), r"trainer.nnodes.*wc -l.*only running"),
        (FILES["verl.sh"].replace("nnodes=1", "nnodes=two"), r"trainer.nnodes: expected a number"),
        (FILES["verl.sh"].replace("Qwen/Qwen2-7B-Instruct", "/ckpt/best"), r"/ckpt/best.*--set models.actor="),
        ('[ -z "$DIR" ] && echo "set DIR" && exit 1\n' + FILES["verl.sh"], r"exits at line 1, after 'set DIR'"),
        ("python -m openrlhf.cli.train_sft --pretrain Qwen/Qwen3-8B", "no PPO or GRPO launch"),
    ],
)
def test_what_cannot_be_read_names_its_cause(checked, tmp_path, text, message):
    (tmp_path / "bad.sh").write_text(text)
    with pytest.raises(InputError, match=message):
        checked("bad.sh")


@pytest.mark.parametrize("override", ["models.reward=qwen3-4b", "framework.name=slime", "cluster=3"])
def test_an_override_that_contradicts_the_config_is_refused(checked, override):
    with pytest.raises(InputError, match=r"reward model|OpenRLHF's config|cluster: expected"):
        checked("openrlhf.sh", overrides=[override])


def test_a_misspelt_key_is_pointed_out(checked):
    assert "did you mean trainer.n_gpus_per_node?" in str(checked("verl.sh", "trainer.n_gpu_per_node=8").to_dict())


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/m/Qwen2.5-Math-7B-Instruct/", "qwen2.5-7b"),
        ("Qwen/Qwen3-4B-Thinking-2507", "qwen3-4b"),
        ("/hub/models--Qwen--Qwen3-30B-A3B/snapshots/ab12", "qwen3-30b-a3b"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "qwen2.5-7b"),
        ("deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "qwen3-8b"),
        ("Qwen/Qwen3-Next-80B-A3B", "qwen3-next-80b-a3b"),
        ("Qwen/Qwen3.5-4B", "qwen3.5-4b"),
        ("zai-org/GLM-4.5-Air-FP8", "glm-4.5-air"),
        ("Qwen/Qwen3-Next-7B", None),
        ("/m/DeepSeek-V3-5layer", None),
        ("/m/GLM-4.6-Air", None),
        ("/m/Llama-3.2-3B", None),
    ],
)
def test_a_shape_is_guessed_only_from_a_telling_name(path, name):
    assert shape_name(path) == name


def test_the_commands_from_a_launch_to_a_plan_and_back(tmp_path):
    def realplan(*words):
        return CliRunner().invoke(app, [str(word) for word in words])

    launch = f"""python -m verl.trainer.main_ppo algorithm.adv_estimator=reinforce_plus_plus {A}.rollout.name=vllm
        {A}.model.path='/my models/Qwen3-1.7B' {A}.actor.use_dynamic_bsz=True"""
    plan = tmp_path / "plan.yaml"
    first = realplan("check", "--device", "h100", "--json", "--out", plan, "--", *shlex.split(launch))
    assert first.exit_code == 0
    assert json.loads(first.stdout)["step_s"] == load_plan(plan).predict().step_s
    words = shlex.split(realplan("export", plan, "--to", "verl").stdout)
    assert {"algorithm.adv_estimator=reinforce_plus_plus", f"{A}.rollout.gpu_memory_utilization=0.5"} <= set(words)
    page = realplan("check", "--device", "h100", "--", *words).stdout
    (step_s,) = re.findall(r"Predicted step: ([\d.]+) s \(.* to .* s\), an upper bound", page)
    assert float(step_s) == pytest.approx(load_plan(plan).predict().step_s, rel=0.05)

    (script := tmp_path / "run.sh").write_text(FILES["verl.sh"])
    assert "would be lost" in str(realplan("check", script, "--device", "h100", "--out", script).exception)
    assert script.read_text() == FILES["verl.sh"]


def test_more_devices_are_advised_after_the_repairs_on_fewer_have_failed(checked):
    words = f"{A}.model.path=Qwen/Qwen2.5-72B trainer.n_gpus_per_node=8 {A}.rollout.tensor_model_parallel_size=4"
    verdict = checked("verl.sh", words, advise=True)
    assert verdict.fits is False
    assert [(trial.devices, trial.reading.fits) for trial in verdict.suggestions[:1]] == [(32, True)]


def test_overrides_may_be_a_mapping(tmp_path):
    (script := tmp_path / "openrlhf.sh").write_text(FILES["openrlhf.sh"])
    verdict = realplan.check(script, device="h100", overrides={"lengths.response.mean": 900})
    assert verdict.reading.job.lengths.response.mean == 900
