import random
import shlex

import pytest
from typer.testing import CliRunner

import realplan
from realplan import InputError
from realplan.cli import app
from realplan.planner.frameworks.changes import Change, applied
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS

A = "actor_rollout_ref"
AREAL_FILE = """
experiment_name: a
trial_name: b
cluster: {n_nodes: 1, n_gpus_per_node: 8}
gconfig: {n_samples: 4, max_new_tokens: 1024, max_tokens: 2048}
rollout: {backend: "sglang:d2t2"}
sglang: {mem_fraction_static: 0.7, cuda_graph_max_bs: 64}
actor:
  path: Qwen/Qwen3-1.7B
  backend: "fsdp:d4"
  kl_ctl: 0
  gradient_checkpointing: true
  mb_spec: {max_tokens_per_mb: 4096}
train_dataset: {batch_size: 64, max_length: 512}
"""
LAUNCHES = {
    "verl": f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {A}.model.path=Qwen/Qwen3-4B
        data.train_batch_size=256 {A}.actor.ppo_mini_batch_size=128 {A}.actor.use_kl_loss=True {A}.actor.optim.lr=2e-6
        {A}.actor.ppo_micro_batch_size_per_gpu=2 {A}.actor.fsdp_config.param_offload=True
        {A}.rollout.log_prob_micro_batch_size_per_gpu=4 {A}.ref.log_prob_micro_batch_size_per_gpu=4
        {A}.rollout.name=vllm {A}.rollout.n=4 {A}.rollout.tensor_model_parallel_size=4""",
    "openrlhf": """python3 -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path Qwen/Qwen3-4B --train.colocate_all
        --vllm.num_engines 2 --vllm.tensor_parallel_size 4 --vllm.enable_sleep --vllm.gpu_memory_utilization 0.5
        --ds.zero_stage 3 --ds.adam_offload --data.max_len 2048 --rollout.max_new_tokens 1024 --reward.remote_url r.py
        --algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 4 --rollout.batch_size 128""",
    "slime": """python3 train.py --hf-checkpoint /data/Qwen3-4B --actor-num-nodes 1 --actor-num-gpus-per-node 4
        --rollout-num-gpus 4 --rollout-batch-size 32 --n-samples-per-prompt 8 --num-steps-per-rollout 2 --num-rollout 9
        --rollout-max-response-len 2048 --tensor-model-parallel-size 4 --sequence-parallel --micro-batch-size 2
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
        --rollout-num-gpus-per-engine 4""",
    "areal": "python3 examples/math/gsm8k_rl.py --config job.yaml actor.mb_spec.max_tokens_per_mb=2048",
}


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(AREAL_FILE)

    def script(words, name="run.sh"):
        (tmp_path / name).write_text(shlex.join(words.split() if isinstance(words, str) else words))
        return tmp_path / name

    return script


def plan_of(path):
    return check(path, device="h100", advise=False).plan


@pytest.mark.parametrize("framework", LAUNCHES)
def test_a_scripts_own_plan_changes_nothing(script, framework):
    path = script(LAUNCHES[framework])
    found = realplan.export(plan_of(path), framework, against=path)
    assert (found.changes, found.warnings) == ([], [])
    assert repr(found).startswith("Nothing to change")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("framework", LAUNCHES)
@pytest.mark.slow_except("verl-0", "slime-0")
def test_the_edited_script_is_read_as_the_searched_plan_and_needs_no_more(script, framework, seed):
    draw, path = random.Random(f"{framework}{seed}"), script(LAUNCHES[framework])
    before = plan_of(path)
    plan = realplan.search(before.job, proposals=draw.randint(2, 8))
    found = realplan.export(plan, framework, against=path)
    edited = script(found.applied_to(LAUNCHES[framework].split()), "edited.sh")

    verdict = check(edited, device="h100", advise=False)
    assert found.changes
    assert (verdict.violations, verdict.plan.calls) == ([], plan.calls)
    assert verdict.prediction.step_s == plan.predict().step_s
    for section in ("algorithm", "batch", "lengths", "sampling", "training"):
        assert getattr(verdict.plan.job, section) == getattr(before.job, section)
    assert realplan.export(plan, framework, against=edited).changes == []


def test_one_edit_of_the_plan_is_one_change_and_what_follows_it_by_default_is_held(script):
    launch = f"{LAUNCHES['verl']} {A}.actor.use_dynamic_bsz=True {A}.actor.ppo_max_token_len_per_gpu=8192"
    plan = plan_of(path := script(launch))
    everywhere = plan
    for call in ("actor_train", "actor_infer", "reference_infer"):
        everywhere = everywhere.with_call(call, micro_batch_tokens=4096)
    key = f"{A}.actor.ppo_max_token_len_per_gpu"
    change = Change(key, (f"{key}=8192",), (f"{key}=4096",))
    assert realplan.export(everywhere, "verl", against=path).changes == [change]
    assert set(realplan.export(plan.with_call("actor_train", micro_batch_tokens=4096), "verl", against=path).words) == {
        f"{key}=4096",
        f"{A}.rollout.log_prob_max_token_len_per_gpu=8192",
        f"{A}.ref.log_prob_max_token_len_per_gpu=8192",
    }


def test_flags_that_are_off_in_the_plan_are_removed_together(script):
    plan = plan_of(path := script(LAUNCHES["slime"])).with_call("actor_train", recompute="none")
    removed = repr(realplan.export(plan, "slime", against=path)).partition("Remove\n")[2].partition("\n\n")[0]
    assert removed == "  --recompute-granularity full\n  --recompute-method uniform\n  --recompute-num-layers 1"


def test_a_setting_of_a_yaml_file_is_overridden(script, tmp_path):
    plan = plan_of(tmp_path / "job.yaml").with_call("actor_train", recompute="none")
    [change] = realplan.export(plan, "areal", against=tmp_path / "job.yaml").changes
    assert (change.old, change.new[0].lstrip("+")) == ((), "actor.gradient_checkpointing=False")


def test_another_backend_and_more_gpus_are_said_first(script):
    path = script(LAUNCHES["verl"])
    job = realplan.load_job(plan_of(path).job.to_document(path.parent), ["pin.actor_train.engine=megatron"])
    job = realplan.load_job(job.to_document(path.parent), ["cluster.nodes=2", "pin.actor_generate.engine=vllm"])
    found = realplan.export(realplan.search(job, proposals=1), "verl", against=path.name)
    assert repr(found).splitlines()[1:3] == [
        "This changes the training backend from fsdp to megatron.",
        "This runs on 16 GPUs, and the script ran on 8.",
    ]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        (f"{A}.rollout.n=8", "samples_per_prompt is 4 in the plan and 8 in the script"),
        ("data.max_response_length=900", "lengths.response is 512 in the plan and 900 in the script"),
        (f"{A}.model.path=/mnt/Qwen3-8B", "the actor is Qwen/Qwen3-4B in the plan and /mnt/Qwen3-8B in the script"),
        (f"{A}.actor.use_kl_loss=False", "models is actor and reference in the plan and actor in the script"),
    ],
)
def test_a_plan_for_another_experiment_is_refused(script, setting, reason):
    plan = plan_of(script(LAUNCHES["verl"]))
    with pytest.raises(InputError, match=f"another experiment.*{reason}"):
        realplan.export(plan, "verl", against=script(f"{LAUNCHES['verl']} {setting}"))


def test_another_kl_coefficient_stays_and_is_remarked(script):
    plan = plan_of(script(LAUNCHES["verl"]))
    found = realplan.export(plan, "verl", against=script(f"{LAUNCHES['verl']} {A}.actor.kl_loss_coef=0.04"))
    assert found.changes == []
    assert "is 0.001 in the plan. The script keeps its 0.04" in " ".join(found.remarks)


def test_the_command_takes_a_scripts_variables_and_arguments(script, tmp_path):
    plan_of(script(LAUNCHES["verl"])).save(tmp_path / "plan.yaml")
    text = " ".join(LAUNCHES["verl"].split()).replace("parallel_size=4", "parallel_size=$1").replace(".n=4", ".n=$N")
    (tmp_path / "run.sh").write_text(text)
    result = CliRunner().invoke(app, shlex.split("export plan.yaml --to verl --against run.sh --env N=4 --arg 2"))
    key = f"{A}.rollout.tensor_model_parallel_size"
    assert f"Change\n  {key}=2  ->  {key}=4\n" in result.stdout


def test_an_export_shows_itself_whole_and_as_text(script):
    found = realplan.export(plan_of(script(LAUNCHES["verl"].replace("Qwen/", "/<b>/"))), "verl")
    assert shlex.split(repr(found).splitlines()[0]) == found.words
    assert "/&lt;b&gt;/Qwen3-4B" in found._repr_html_()


@pytest.mark.parametrize(
    ("framework", "words", "changes", "expected"),
    [
        ("verl", "a=1 +b=2 a=3", [Change("a", ("a=3",), ("a=5",)), Change("c", (), ("++c=1",))], "a=5 +b=2 ++c=1"),
        ("verl", "--config-name x a=1", [Change("config-name", ("--config-name", "x"), ())], "a=1"),
        ("slime", "uv --n 1 train.py --n 1 -2 --on --m=3", [Change("n", ("--n",), ())], "uv --n 1 train.py --on --m=3"),
        ("slime", "train.py --on --m=3", [Change("m", ("--m=3",), ("--m", "4"))], "train.py --on --m 4"),
    ],
)
def test_changes_are_applied_to_words(framework, words, changes, expected):
    assert applied(DIALECTS[framework], words.split(), changes) == expected.split()


def test_a_plan_that_was_searched_from_a_job_keeps_the_scripts_path_and_names_no_stand_in(script):
    job = {
        "algorithm": "grpo",
        "models": {"actor": "qwen3-4b", "reward": "mine.py:score"},
        "cluster": {"device": "h100", "devices_per_node": 8},
        "batch": {"prompts": 128, "samples_per_prompt": 4, "minibatches": 4},
        "lengths": {"prompt": 1024, "response": 1024},
    }
    path = script(LAUNCHES["openrlhf"].replace("Qwen/Qwen3-4B", "/ckpt/sft"))
    found = realplan.export(realplan.search(job, framework="openrlhf", proposals=2), "openrlhf", against=path)
    assert found.changes
    assert not {change.key for change in found.changes} & {"actor.model_name_or_path", "reward.remote_url"}
    assert "The actor, /ckpt/sft, is taken to have the shape of qwen3-4b." in found.remarks


def test_a_setting_that_contradicts_the_plan_is_removed_by_name(script):
    plan = plan_of(script(LAUNCHES["verl"]))
    older = LAUNCHES["verl"].replace("ppo_micro_batch_size_per_gpu=2", "ppo_micro_batch_size=32")
    found = realplan.export(plan, "verl", against=script(older))
    assert sorted(found.applied_to(older.split())) == sorted(LAUNCHES["verl"].split())
    assert f"no place for {A}.actor.ppo_micro_batch_size." in found.warnings[0]


def test_a_key_that_stands_twice_is_removed_twice(script):
    twice = [f"{A}.actor.megatron.tensor_model_parallel_size={tp}" for tp in (4, 2)]
    plan = plan_of(script(LAUNCHES["verl"]))
    megatron = LAUNCHES["verl"].replace("fsdp_config", "megatron").split()
    found = realplan.export(plan, "verl", against=script([*megatron, "model_engine=megatron", *twice]))
    assert set(twice) <= set(repr(found).partition("Remove\n")[2].split())


def test_ranks_that_drop_the_rest_of_an_update_are_warned_of(script):
    launch = LAUNCHES["openrlhf"].replace("--train.colocate_all", "--train.dynamic_batch_enable")
    plan = plan_of(script(f"{launch} --actor.num_gpus_per_node 5", "five.sh"))
    dropped = "The actor's 5 ranks do not divide 128 sequences, so an update takes 125."
    assert dropped in realplan.export(plan, "openrlhf", against=script(launch)).warnings
    assert dropped in realplan.export(plan, "openrlhf").remarks


def test_changes_that_take_the_room_of_what_is_not_modelled_are_warned_of(script):
    plan = plan_of(script(f"{LAUNCHES['verl']} {A}.actor.ppo_micro_batch_size_per_gpu=32", "larger.sh"))
    assert realplan.export(plan, "verl", against=script(LAUNCHES["verl"])).warnings == []
    [warning] = realplan.export(
        plan, "verl", against=script(f"{LAUNCHES['verl']} {A}.actor.entropy_coeff=0.01")
    ).warnings
    assert "memory is undecided" in warning


def test_the_versions_that_suit_the_script_and_not_its_changes_are_named(script):
    launch = LAUNCHES["slime"].replace("--rollout-num-gpus 4", "--colocate")
    plan = plan_of(script(f"{launch} --no-offload-train", "awake.sh"))
    remarks = realplan.export(plan, "slime", against=script(launch)).remarks
    assert any("also suits slime 0.1," in remark and "no-offload-train" in remark for remark in remarks)
    named = realplan.export(plan, "slime", against=script(launch), framework_version="0.3.1").remarks
    assert not any("also suits" in remark for remark in named)
