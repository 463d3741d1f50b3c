import shlex

import pytest

import realplan
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export

SLIME = """python3 train.py --hf-checkpoint /data/Qwen3-4B --actor-num-nodes 1 --actor-num-gpus-per-node 4
  --rollout-num-gpus 4 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 128
  --rollout-max-response-len 2048 --custom-generate-function-path agent.generate --tensor-model-parallel-size 2
  --use-dynamic-batch-size --max-tokens-per-gpu 4096 --rollout-num-gpus-per-engine 2"""
OPENRLHF = """python3 -m openrlhf.cli.train_ppo_ray --actor.model_name_or_path $MODELS/Qwen3-4B --train.colocate_all
  --vllm.num_engines 8 --vllm.enable_sleep --vllm.gpu_memory_utilization 0.5 --ds.zero_stage 3 --data.max_len 4096
  --train.agent_func_path agent.py --algo.advantage.estimator group_norm --rollout.n_samples_per_prompt 4"""
VERL = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.model.path=/ckpt/sft
  actor_rollout_ref.actor.use_dynamic_bsz=True actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4"""
AREAL = """
cluster: {n_nodes: 1, n_gpus_per_node: 8}
gconfig: {n_samples: 4, max_new_tokens: 1024}
rollout: {backend: "sglang:d4"}
actor: {path: Qwen/Qwen3-1.7B, backend: "fsdp:d4", kl_ctl: 0, mb_spec: {max_tokens_per_mb: 4096}}
train_dataset: {batch_size: 64}
"""


@pytest.fixture
def saved(tmp_path):
    def saved(text, *overrides):
        script = tmp_path / ("run.sh" if text.startswith("python") else "run.yaml")
        script.write_text(" ".join(text.split()) if script.suffix == ".sh" else text)
        realplan.check(script, device="h100", overrides=overrides).plan.save(tmp_path / "plan.yaml")
        return tmp_path / "plan.yaml"

    return saved


def exported(plan, to=None):
    found = export(DIALECTS[to or plan.job.framework.name], plan)
    return shlex.join(found.words), " ".join(found.remarks)


def test_a_search_keeps_prompts_uncapped_and_repeats_what_is_not_modelled(saved, tmp_path):
    realplan.search(saved(SLIME), proposals=2).save(tmp_path / "searched.yaml")
    plan = realplan.load_plan(tmp_path / "searched.yaml")
    line, remarks = exported(plan)
    assert "--rollout-max-prompt-len" not in line
    assert "--hf-checkpoint /data/Qwen3-4B " in line
    for text in (remarks, " ".join(repr(plan).split())):
        assert "--custom-generate-function-path" in text
        assert "a prompt has at most 1,024 tokens" in text


def test_a_length_that_is_given_later_is_no_assumption_and_still_no_cap(saved):
    line, remarks = exported(realplan.load_plan(saved(SLIME), ["lengths.prompt=900"]))
    assert "--rollout-max-prompt-len" not in line
    assert "a prompt has at most" not in remarks


def test_another_framework_is_not_given_the_assumed_cap_either(saved):
    line, remarks = exported(realplan.search(saved(SLIME), framework="verl", proposals=1))
    assert "max_prompt_length" not in line
    assert "max_model_len" not in line
    assert "data.max_response_length=2048" in line
    assert "only a stand-in: data.max_prompt_length" in remarks
    assert "--custom-generate-function-path" in remarks


def test_neither_the_stand_in_reward_nor_a_half_known_path_nor_a_guessed_split_is_written(saved):
    line, remarks = exported(realplan.load_plan(saved(OPENRLHF)))
    assert "--train.agent_func_path agent.py" in line
    assert "--data.max_len 4096" in line
    assert not [word for word in ("reward.py", "remote_url", "Qwen", "qwen", "max_new_tokens") if word in line]
    assert "only a stand-in: --actor.model_name_or_path" in remarks


def test_an_engine_gets_no_context_from_an_assumed_prompt(saved):
    line, _ = exported(realplan.load_plan(saved(AREAL)))
    assert "train_dataset.max_length" not in line
    assert "context_length=2049" not in line
    assert "gconfig.max_tokens=32768" in line


@pytest.mark.parametrize("context", ["", " actor_rollout_ref.rollout.max_model_len=3000"])
def test_the_configs_own_context_and_path_are_repeated(saved, context):
    line, _ = exported(realplan.load_plan(saved(VERL + context, "models.actor=qwen3-4b")))
    assert [word for word in line.split() if "max_model_len" in word] == context.split()
    assert "actor_rollout_ref.model.path=/ckpt/sft" in line


def test_a_config_whose_engine_starves_is_not_said_to_fit_once_it_is_saved(saved):
    path = saved(f"{SLIME} --sglang-mem-fraction-static 0.02")
    assert "run.sh does not fit" in repr(realplan.load_plan(path))
    with pytest.raises(realplan.InputError, match="gives the rollout engine"):
        realplan.export(path, "slime")
    found = realplan.search(path, proposals=2)
    assert found.search.start.fits is False
    assert "Predicted to fit" in repr(found)


def test_an_estimator_that_another_framework_is_not_given_is_named(saved):
    path = saved(OPENRLHF.replace("group_norm", "reinforce_baseline"))
    words, remarks = exported(realplan.search(path, framework="slime", proposals=2))
    assert "--advantage-estimator grpo" in words
    assert "algo.advantage.estimator reinforce_baseline, which slime is not given" in remarks
