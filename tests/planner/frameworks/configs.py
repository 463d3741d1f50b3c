"""Configs in the shapes that people write them. The first three follow public reports."""

A = "actor_rollout_ref"

AREAL_TOO_FEW = """
allocation_mode: sglang:d4p1t1+d4p1t1
cluster: {n_nodes: 1, n_gpus_per_node: 4}
gconfig: {n_samples: 4, max_new_tokens: 1024}
actor:
  path: Qwen/Qwen2.5-1.5B-Instruct
  gradient_checkpointing: true
  kl_ctl: 0.0
  ppo_n_minibatches: 1
  mb_spec: {max_tokens_per_mb: 10240}
ref:
  path: ${actor.path}
train_dataset: {batch_size: 256}
"""

OPENRLHF_LONG = """#!/bin/bash
set -x
ray job submit --address="http://127.0.0.1:8265" --runtime-env-json='{"working_dir": "/work"}' \\
  -- python3 -m openrlhf.cli.train_ppo_ray \\
  --ref_num_nodes 3 --ref_num_gpus_per_node 6 \\
  --actor_num_nodes 3 --actor_num_gpus_per_node 1 \\
  --vllm_num_engines 3 --vllm_tensor_parallel_size 1 \\
  --pretrain /models/Qwen2.5-7B --remote_rm_url /work/reward.py \\
  --advantage_estimator group_norm --n_samples_per_prompt 8 --init_kl_coef 1e-3 \\
  --rollout_batch_size 72 --train_batch_size 144 \\
  --micro_train_batch_size 1 --micro_rollout_batch_size 1 \\
  --prompt_max_len 1024 --generate_max_len 36864 \\
  --zero_stage 3 --bf16 --gradient_checkpointing --packing_samples
"""

VERL_TWO_GPUS = f"""#!/usr/bin/env bash
set -euo pipefail
OFFLOAD=${{OFFLOAD:-True}}
micro=16
ACTOR=(
    {A}.actor.ppo_mini_batch_size=$((micro * 16))
    {A}.actor.ppo_micro_batch_size_per_gpu=$micro  # as large as fits
    {A}.actor.use_kl_loss=True
    {A}.actor.fsdp_config.param_offload=${{OFFLOAD}}
    {A}.actor.fsdp_config.optimizer_offload="$OFFLOAD"
)
python3 -m verl.trainer.main_ppo \\
    algorithm.adv_estimator=grpo \\
    data.train_files=$HOME/data/train.parquet \\
    data.train_batch_size=1024 data.max_prompt_length=512 data.max_response_length=1024 \\
    {A}.model.path=Qwen/Qwen2-7B-Instruct \\
    {A}.model.enable_gradient_checkpointing=True \\
    "${{ACTOR[@]}}" \\
    {A}.rollout.name=vllm {A}.rollout.n=5 \\
    {A}.rollout.tensor_model_parallel_size=2 \\
    {A}.rollout.gpu_memory_utilization=0.6 \\
    {A}.rollout.log_prob_micro_batch_size_per_gpu=$micro \\
    {A}.ref.log_prob_micro_batch_size_per_gpu=$micro \\
    trainer.experiment_name="run_$(date +%s)" \\
    trainer.n_gpus_per_node=2 trainer.nnodes=1 "$@"
"""
REAL_LENGTHS = ("lengths.prompt.mean=100", "lengths.response.mean=160")

VERL_SMALL = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo trainer.n_gpus_per_node=2 \\
    data.train_batch_size=64 data.max_response_length=1024 {A}.model.path=Qwen/Qwen3-1.7B \\
    {A}.actor.ppo_mini_batch_size=32 {A}.actor.use_dynamic_bsz=True \\
    {A}.rollout.name=vllm {A}.rollout.n=4
"""

SLIME_HOST_OPTIMIZER = """#!/bin/bash
PERF=(--tensor-model-parallel-size 4 --sequence-parallel --expert-model-parallel-size 8 --expert-tensor-parallel-size 1
      --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
      --use-dynamic-batch-size --max-tokens-per-gpu 20480)
ray job submit -- python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate \\
  --hf-checkpoint /data/Qwen3-30B-A3B --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256 \\
  --rollout-max-response-len 8192 --use-kl-loss --kl-loss-coef 0.00 ${PERF[@]} \\
  --optimizer-cpu-offload --use-precision-aware-optimizer \\
  --rollout-num-gpus-per-engine 8 --sglang-mem-fraction-static 0.7
"""

FILES = {
    "areal.yaml": AREAL_TOO_FEW,
    "openrlhf.sh": OPENRLHF_LONG,
    "verl.sh": VERL_TWO_GPUS,
    "slime.sh": SLIME_HOST_OPTIMIZER,
}

# One job under each trainer: 64 prompts of 4 samples, with responses of up to 4,096 tokens.
_VERL = f"""algorithm.adv_estimator=grpo data.train_batch_size=64 data.max_response_length=4096
    trainer.n_gpus_per_node=4 {A}.model.path=Qwen/Qwen2.5-7B {A}.actor.ppo_mini_batch_size=16
    {A}.actor.use_dynamic_bsz=True {A}.rollout.name=vllm {A}.rollout.n=4 {A}.rollout.tensor_model_parallel_size=1"""
_APART = f"{A}.hybrid_engine=False rollout.n_gpus_per_node=4"
LAUNCHES = {
    "verl": ("verl", f"verl.trainer.main_ppo {_VERL}"),
    "dapo": ("verl", f"recipe.dapo.main_dapo {_VERL}"),
    "one_step_off": ("verl", f"verl.experimental.one_step_off_policy.main_ppo {_VERL} {_APART}"),
    "fully_async": (
        "verl",
        f"verl.experimental.fully_async_policy.fully_async_main {_VERL} {_APART} data.train_batch_size=0",
    ),
    "areal": (
        "areal",
        """rollout.backend=sglang:d4 actor.backend=fsdp:d4 cluster.n_nodes=1 cluster.n_gpus_per_node=8
        actor.path=Qwen/Qwen2.5-7B train_dataset.batch_size=64 gconfig.n_samples=4 gconfig.max_new_tokens=4096
        actor.mb_spec.max_tokens_per_mb=10240 actor.gradient_checkpointing=true actor.kl_ctl=0
        actor.ppo_n_minibatches=1""",
    ),
    "slime": (
        "slime",
        """train.py --actor-num-nodes 1 --actor-num-gpus-per-node 4 --colocate --hf-checkpoint Qwen/Qwen2.5-7B
        --rollout-batch-size 64 --n-samples-per-prompt 4 --global-batch-size 256 --rollout-max-response-len 4096
        --tensor-model-parallel-size 2 --use-dynamic-batch-size --max-tokens-per-gpu 6144
        --rollout-num-gpus-per-engine 1 --sglang-mem-fraction-static 0.7""",
    ),
    "openrlhf": (
        "openrlhf",
        """openrlhf.cli.train_ppo_ray --actor.model_name_or_path Qwen/Qwen2.5-7B --reward.remote_url reward.py
        --actor.num_nodes 1 --actor.num_gpus_per_node 4 --vllm.num_engines 4 --vllm.tensor_parallel_size 1
        --algo.advantage.estimator group_norm --algo.kl.init_coef 0 --rollout.batch_size 64
        --rollout.n_samples_per_prompt 4 --train.batch_size 256 --data.max_len 5120 --rollout.max_new_tokens 4096
        --ds.zero_stage 3 --ds.packing_samples --actor.gradient_checkpointing_enable""",
    ),
}
FILTER = "algorithm.filter_groups.enable=True algorithm.filter_groups.metric=acc"
MTP = f"{A}.model.mtp.enable=True {A}.model.mtp.enable_rollout=True"
NGRAM = " ".join(
    f"+{A}.rollout.engine_kwargs.vllm.speculative_config.{each}"
    for each in ("method=ngram", "num_speculative_tokens=3")
)
