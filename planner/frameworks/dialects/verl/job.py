"""Reads the job and the pools that verl's config describes."""

import math

from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.drafting import with_drafts
from realplan.planner.frameworks.dialects.pools import ROLES, Pool
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.drafts import read_drafts
from realplan.planner.frameworks.dialects.verl.flow import THRESHOLD, filters, most_rounds, read_flow
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    FSDP,
    MEGATRON,
    MODEL,
    OPTIMIZER,
    QUANTIZATION,
    REF,
    REWARD,
    ROLLOUT,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.frameworks.dialects.verl.lora import with_lora
from realplan.planner.io.documents import Document

_ALGORITHMS = {"rloo": "rloo", "rloo_vectorized": "rloo", "remax": "remax"}


def read_job(launch: Launch, notes: Notes) -> Document:
    config = launch.config
    name = "ppo" if launch.has_critic else _ALGORITHMS.get(config.text("algorithm.adv_estimator"), "grpo")
    kl_coef = config.number("algorithm.kl_ctrl.kl_coef") if config.flag("algorithm.use_kl_in_reward") else None
    if config.flag(f"{ACTOR}.use_kl_loss"):
        kl_coef = config.number(f"{ACTOR}.kl_loss_coef")
    models = {"actor": config.get(f"{MODEL}.path"), "reward": helpers.SOME_REWARD_FUNCTION}
    if name == "ppo":
        models["critic"] = config.get("critic.model.path")
    if kl_coef is not None and config.get(f"{REF}.model.path"):
        models["reference"] = config.get(f"{REF}.model.path")
    if launch.has_reward_model:
        models["reward"] = config.get(f"{REWARD}.model_path")
    elif launch.ignores_reward_model:
        notes.assume(f"reward_model.enable has no effect, so there is no reward model: write {REWARD}.enable.")
    algorithm, batch = helpers.algorithm_of(name, kl_coef, config.count(f"{ACTOR}.ppo_epochs")), _batch(launch)
    is_fp8 = launch.has(releases.FP8_ROLLOUTS) and config.get(QUANTIZATION) == "fp8"
    document = {
        "algorithm": helpers.with_filter(algorithm, batch, filters(launch), most_rounds(launch)),
        "models": models,
        "batch": batch,
        "lengths": {part: config.count(f"data.max_{part}_length") for part in ("prompt", "response")},
        "training": {"staleness": _staleness(launch), "rollout_dtype": "fp8" if is_fp8 else None},
    }
    document["framework"] = _framework(launch, notes) | read_flow(launch, notes, helpers.is_filtered(document))
    return with_drafts(with_lora(document, launch, notes), read_drafts(launch, notes))


def read_pools(launch: Launch) -> list[Pool]:
    def pool(section: str, *roles: str) -> Pool:
        nodes = launch.config.count(f"{section}.nnodes")
        return Pool(roles, nodes * launch.config.count(f"{section}.n_gpus_per_node"), nodes)

    apart = []
    if launch.has_rollout_pool:
        apart.append(pool(ROLLOUT, "rollout"))
    if launch.has_reward_model and launch.config.flag(f"{REWARD}.enable_resource_pool"):
        apart.append(pool(REWARD, "reward"))
    return [pool("trainer", *(role for role in ROLES if all(role not in other.roles for other in apart))), *apart]


def _batch(launch: Launch) -> Document:
    config = launch.config
    minibatch = config.count(f"{ACTOR}.ppo_mini_batch_size")
    if launch.recipe == "fully_async" and config.get("async_training.require_batches"):
        # It has no batch, so a step is the updates between two syncs of the weights.
        updates = (config.count(f"async_training.{key}") for key in ("require_batches", "trigger_parameter_sync_step"))
        prompts = minibatch * math.prod(updates)
    else:
        prompts = config.count("data.train_batch_size")
    samples = config.count(f"{ROLLOUT}.n")
    return {"prompts": prompts, "samples_per_prompt": samples, "minibatches": math.ceil(prompts / minibatch)}


def _staleness(launch: Launch) -> int:
    if launch.recipe == "fully_async":
        return max(1, math.ceil(launch.config.number(THRESHOLD)))
    if launch.mode == "sync":
        # The experimental trainers have no mode, and give the rollout a pool.
        return int(launch.has_rollout_pool)
    return launch.config.count(f"trainer.v1.{launch.mode}.num_warmup_batches")


def _framework(launch: Launch, notes: Notes) -> Document:
    config, is_megatron = launch.config, launch.is_megatron
    takes_the_rollouts = ("algorithm.rollout_correction.bypass_mode", "async_training.use_rollout_log_probs")
    return {
        "recompute_logprobs": not any(map(config.flag, takes_the_rollouts)),
        "chunked_logits": config.flag(f"{MODEL}.use_fused_kernels"),
        "host_optimizer": config.flag(
            f"{ACTOR}.{OPTIMIZER}.optimizer_cpu_offload" if is_megatron else f"{FSDP['actor']}.offload_policy"
        ),
        "shard_devices": None if is_megatron else config.optional(f"{FSDP['actor']}.fsdp_size"),
        "expert_tp": config.optional(f"{MEGATRON['actor']}.expert_tensor_parallel_size"),
        "padded_micro_batches": not launch.packs("actor"),
        **helpers.cuda_graphs(config, notes, f"{ROLLOUT}.enforce_eager", launch.graph_sizes_key),
        "rollout_sleeps": config.flag(f"{ROLLOUT}.free_cache_engine") or launch.has(releases.ROLLOUT_ALWAYS_SLEEPS),
        "running_sequences": helpers.running_sequences(config.optional(f"{ROLLOUT}.max_num_seqs")),
    }
