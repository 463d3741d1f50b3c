"""Reads the job and the pools that verl's config describes."""

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.pools import ROLES, Pool
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    ENGINE_KEYS,
    FSDP,
    MEGATRON,
    MODE,
    MODEL,
    OPTIMIZER,
    REF,
    REWARD,
    ROLLOUT,
    TRAINERS,
    engine_of,
    graph_sizes_key,
)
from realplan.planner.io.documents import Document

_ALGORITHMS = {"rloo": "rloo", "rloo_vectorized": "rloo", "remax": "remax"}


def read_job(config: Config, notes: Notes) -> Document:
    estimator = config.text("algorithm.adv_estimator")
    name = "ppo" if _has_critic(config) else _ALGORITHMS.get(estimator, "grpo")
    kl_coef = config.number("algorithm.kl_ctrl.kl_coef") if config.flag("algorithm.use_kl_in_reward") else None
    if config.flag(f"{ACTOR}.use_kl_loss"):
        kl_coef = config.number(f"{ACTOR}.kl_loss_coef")
    prompts, minibatch = config.count("data.train_batch_size"), config.count(f"{ACTOR}.ppo_mini_batch_size")
    notes.require(
        prompts % minibatch == 0,
        f"{ACTOR}.ppo_mini_batch_size {minibatch} does not divide data.train_batch_size {prompts}",
    )
    models = {"actor": config.get(f"{MODEL}.path"), "reward": helpers.SOME_REWARD_FUNCTION}
    if name == "ppo":
        models["critic"] = config.get("critic.model.path")
        _note_other_critic(config, notes)
    if kl_coef is not None and config.get(f"{REF}.model.path"):
        models["reference"] = config.get(f"{REF}.model.path")
    if config.flag(f"{REWARD}.enable"):
        models["reward"] = config.get(f"{REWARD}.model_path")
    is_megatron = engine_of(config) == "megatron"
    _note_other_logits(config, notes, is_megatron)
    _note_other_state(config, notes, is_megatron, [model for model in TRAINERS if model in models])
    return {
        "algorithm": helpers.algorithm_of(name, kl_coef, config.count(f"{ACTOR}.ppo_epochs")),
        "models": models,
        "batch": {
            "prompts": prompts,
            "samples_per_prompt": config.count(f"{ROLLOUT}.n"),
            "minibatches": max(1, prompts // minibatch),
        },
        "lengths": {part: config.count(f"data.max_{part}_length") for part in ("prompt", "response")},
        "training": {"staleness": _staleness(config)},
        "framework": {
            "recompute_logprobs": not config.flag("algorithm.rollout_correction.bypass_mode"),
            "chunked_logits": config.flag(f"{MODEL}.use_fused_kernels"),
            "host_optimizer": config.flag(
                f"{ACTOR}.{OPTIMIZER}.optimizer_cpu_offload" if is_megatron else f"{FSDP['actor']}.offload_policy"
            ),
            "shard_devices": None if is_megatron else config.optional(f"{FSDP['actor']}.fsdp_size"),
            "expert_tp": config.optional(f"{MEGATRON['actor']}.expert_tensor_parallel_size"),
            "padded_micro_batches": not config.flag(f"{MODEL}.use_remove_padding"),
            **helpers.cuda_graphs(config, notes, f"{ROLLOUT}.enforce_eager", graph_sizes_key(config)),
            "rollout_sleeps": config.flag(f"{ROLLOUT}.free_cache_engine"),
            "running_sequences": helpers.running_sequences(config.optional(f"{ROLLOUT}.max_num_seqs")),
        },
    }


def read_pools(config: Config) -> list[Pool]:
    def pool(section: str, *roles: str) -> Pool:
        nodes = config.count(f"{section}.nnodes")
        return Pool(roles, nodes * config.count(f"{section}.n_gpus_per_node"), nodes)

    pools_here = []
    if config.text(MODE) == "separate_async" or config.optional(f"{ROLLOUT}.nnodes"):
        pools_here.append(pool(ROLLOUT, "rollout"))
    if config.flag(f"{REWARD}.enable") and config.flag(f"{REWARD}.enable_resource_pool"):
        pools_here.append(pool(REWARD, "reward"))
    return [
        pool("trainer", *(role for role in ROLES if all(role not in other.roles for other in pools_here))),
        *pools_here,
    ]


def _has_critic(config: Config) -> bool:
    if config.get("critic.enable") is None:
        return config.text("algorithm.adv_estimator") == "gae"
    return config.flag("critic.enable")


def _staleness(config: Config) -> int:
    mode = config.choice(MODE, "sync", "colocate_async", "separate_async")
    if mode == "sync":
        # The experimental trainers have no mode, and give the rollout a pool.
        return int(bool(config.optional(f"{ROLLOUT}.nnodes")))
    return config.count(f"trainer.v1.{mode}.num_warmup_batches")


def _note_other_critic(config: Config, notes: Notes) -> None:
    for key in ("ppo_mini_batch_size", "ppo_epochs"):
        if config.count(f"critic.{key}") != config.count(f"{ACTOR}.{key}"):
            notes.unmodelled[f"a critic with other updates than the actor (critic.{key})"] = "time"
    if len({config.flag(f"{section}.{OPTIMIZER}.optimizer_cpu_offload") for section in TRAINERS.values()}) > 1:
        notes.unmodelled["only one of the actor's and the critic's optimizers on the host"] = "memory"


def _note_other_logits(config: Config, notes: Notes, is_megatron: bool) -> None:
    if config.flag(f"{MODEL}.use_fused_kernels"):
        return
    if config.number(f"{ACTOR}.entropy_coeff"):
        notes.unmodelled[f"the logits that an entropy loss keeps ({ACTOR}.entropy_coeff)"] = "more memory"
    if not is_megatron:
        keys = rf"{ACTOR}\.(fsdp_config\.)?entropy_(from_logits_with_chunking|checkpointing)"
        config.note_unmodelled(notes, {keys: ("entropy that is taken in chunks, or recomputed", "less memory")})


def _note_other_state(config: Config, notes: Notes, is_megatron: bool, trained: list[str]) -> None:
    for name in {config.text(key) for key in ENGINE_KEYS if not is_megatron} - {"dp", "fsdp", "fsdp2"}:
        notes.unmodelled[f"the training engine {name}, which is priced as FSDP"] = "memory"
    for key in (f"{FSDP[model]}.model_dtype" for model in TRAINERS):
        if config.text(key) in ("bf16", "bfloat16", "fp16"):
            notes.unmodelled[f"16-bit weights and optimizer state ({key})"] = "less memory"
    if config.text(f"{ROLLOUT}.dtype") in ("float32", "float"):
        notes.unmodelled[f"a rollout in fp32 ({ROLLOUT}.dtype)"] = "more memory"
    for model in trained:
        optimizer = f"{TRAINERS[model]}.{OPTIMIZER}"
        if is_megatron and config.flag(f"{optimizer}.optimizer_cpu_offload"):
            # Megatron's OptimizerConfig has a default of 0, unlike its flag.
            helpers.note_partial_offload(config, notes, f"{optimizer}.optimizer_offload_fraction")
        key = f"{MEGATRON[model]}.use_distributed_optimizer" if is_megatron else f"{FSDP[model]}.reshard_after_forward"
        if config.get(key) is not None and not config.flag(key):
            notes.unmodelled[f"state that each replica holds whole ({key} is off)"] = "more memory"
        if (name := config.text(key := f"{TRAINERS[model]}.optim.optimizer")).lower() not in ("", "adam", "adamw"):
            notes.unmodelled[f"the optimizer {name}, which is priced as Adam ({key})"] = "less memory"
