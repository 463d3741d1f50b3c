"""Names verl's keys that affect cost, with their older names, and what a version that lacks one does."""

from typing import Any, NamedTuple

ACTOR, REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
MODEL, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
QUANTIZATION = f"{ROLLOUT}.quantization"
REWARD = "reward.reward_model"
MODE, ASYNC = "trainer.v1.trainer_mode", "trainer.v1.separate_async"
FULLY_ASYNC, FILTER = "async_training", "algorithm.filter_groups"
TRAINERS = {"actor": ACTOR, "critic": "critic"}
SECTIONS = {**TRAINERS, "reference": REF, "reward": "reward_model"}
# The sections that describe a model's weights.
WEIGHTS = {"actor": MODEL, "reference": MODEL, "critic": "critic.model", "reward": "reward_model.model"}
FSDP = {
    "actor": f"{ACTOR}.fsdp_config",
    "reference": f"{REF}.fsdp_config",
    "critic": "critic.fsdp",
    "reward": "reward_model.model.fsdp_config",
}
MEGATRON = {model: f"{section}.megatron" for model, section in SECTIONS.items()}
ULYSSES = "ulysses_sequence_parallel_size"
TRANSFORMER = "override_transformer_config"
OPTIMIZER = "optim.override_optimizer_config"
DEGREES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}
# The batches for which each rollout engine records CUDA graphs.
GRAPH_SIZES = {
    "vllm": f"{ROLLOUT}.cudagraph_capture_sizes",
    "sglang": f"{ROLLOUT}.engine_kwargs.sglang.cuda_graph_max_bs",
}


class LoraKeys(NamedTuple):
    """Names one engine's keys for the actor's adapters. `path` is a folder of trained ones to start from."""

    rank: str
    alpha: str
    targets: str
    excluded: str
    path: str


PEFT_LORA = LoraKeys(
    *(f"{MODEL}.{key}" for key in ("lora_rank", "lora_alpha", "target_modules", "exclude_modules", "lora_adapter_path"))
)
BRIDGE_LORA = LoraKeys(
    *(f"{MODEL}.lora.{key}" for key in ("rank", "alpha", "target_modules", "exclude_modules", "adapter_path"))
)


class Budget(NamedTuple):
    """Names a call's keys for whether it packs by tokens, for its tokens, and for its sequences."""

    is_dynamic: str
    tokens: str
    sequences: str

    @property
    def sequences_of_all(self) -> str:
        return self.sequences.removesuffix("_per_gpu")


def _budget(section: str, dynamic: str, tokens: str, sequences: str) -> Budget:
    return Budget(
        f"{section}.{dynamic}use_dynamic_bsz",
        f"{section}.{tokens}max_token_len_per_gpu",
        f"{section}.{sequences}micro_batch_size_per_gpu",
    )


# The rollout's keys are for the actor's pass.
BUDGETS = {
    "actor_train": _budget(ACTOR, "", "ppo_", "ppo_"),
    "critic_train": _budget("critic", "", "ppo_", "ppo_"),
    "actor_infer": _budget(ROLLOUT, "log_prob_", "log_prob_", "log_prob_"),
    "reference_infer": _budget(REF, "log_prob_", "log_prob_", "log_prob_"),
    "critic_infer": _budget("critic", "", "forward_", "forward_"),
    "reward_infer": _budget("reward_model", "", "forward_", ""),
}
CRITIC_INFER_TOKENS = "critic.ppo_infer_max_token_len_per_gpu"


def _under(section: str, **keys: Any) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in keys.items()}


def _actors(key: str) -> str:
    return f"${{{ACTOR}.{key}}}"


_OFFLOADS = {"param_offload": False, "optimizer_offload": False}
_FSDP = {**_OFFLOADS, "offload_policy": False, "fsdp_size": -1, "ulysses_sequence_parallel_size": 1}
_STATE = ("model_dtype", "reshard_after_forward")
_PASS = {
    "log_prob_use_dynamic_bsz": _actors("use_dynamic_bsz"),
    "log_prob_max_token_len_per_gpu": _actors("ppo_max_token_len_per_gpu"),
    "log_prob_micro_batch_size_per_gpu": None,
}

# A key has these values in a version or an engine that does not list it.
DEFAULTS: dict[str, Any] = {
    **_under("data", train_batch_size=1024, max_prompt_length=512, max_response_length=512),
    **_under("algorithm", adv_estimator="gae", use_kl_in_reward=False),
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "algorithm.rollout_correction.bypass_mode": False,
    **_under("trainer", nnodes=1, n_gpus_per_node=8, use_v1=False),
    MODE: "sync",
    "trainer.v1.colocate_async.num_warmup_batches": 1,
    **_under(ASYNC, num_warmup_batches=1, parameter_sync_step=4),
    **_under(MODEL, path=None, enable_gradient_checkpointing=True, use_remove_padding=False, use_fused_kernels=False),
    **_under(MODEL, lora_rank=0, lora_alpha=16, target_modules="all-linear"),
    **_under(ACTOR, strategy="fsdp", ppo_mini_batch_size=256, ppo_epochs=1, use_kl_loss=False, kl_loss_coef=0.001),
    **_under(ACTOR, use_dynamic_bsz=False, ppo_max_token_len_per_gpu=16384, ppo_micro_batch_size_per_gpu=None),
    **_under(ACTOR, ulysses_sequence_parallel_size=1),
    **_under(REF, **_PASS, ulysses_sequence_parallel_size=_actors("ulysses_sequence_parallel_size")),
    **_under("critic", **{key: _actors(key) for key in ("ppo_mini_batch_size", "ppo_epochs", "use_dynamic_bsz")}),
    **_under("critic", ppo_max_token_len_per_gpu=32768, ppo_infer_max_token_len_per_gpu=32768),
    **_under("critic", ulysses_sequence_parallel_size=1, ppo_micro_batch_size_per_gpu=None),
    **_under("reward_model", ulysses_sequence_parallel_size=1),
    **_under("critic.model", path=None, enable_gradient_checkpointing=True),
    **{key: value for section in FSDP.values() for key, value in _under(section, **_FSDP).items()},
    **_under(MEGATRON["actor"], **_OFFLOADS, **dict.fromkeys(DEGREES.values(), 1), sequence_parallel=True),
    **_under(MEGATRON["critic"], **_OFFLOADS, sequence_parallel=True),
    **_under(MEGATRON["reward"], sequence_parallel=True),
    **_under(MEGATRON["reference"], param_offload=_actors("megatron.param_offload"), sequence_parallel=True),
    **_under(ROLLOUT, **_PASS, n=1, gpu_memory_utilization=0.5, free_cache_engine=True, enforce_eager=False),
    **_under(ROLLOUT, tensor_model_parallel_size=2, data_parallel_size=1, pipeline_model_parallel_size=1),
    **_under(ROLLOUT, max_num_batched_tokens=8192, max_num_seqs=256, n_gpus_per_node="${trainer.n_gpus_per_node}"),
    f"{ROLLOUT}.checkpoint_engine.backend": "naive",
    **_under(REWARD, enable=False, enable_resource_pool=False, n_gpus_per_node=8),
    **_under(f"{REWARD}.rollout", tensor_model_parallel_size=2, max_num_batched_tokens=8192),
}

_POOL = ("nnodes", "n_gpus_per_node")
_SERVER = ("rollout.name", "rollout.tensor_model_parallel_size", "rollout.max_num_batched_tokens")
OLDER_NAMES = {
    **{f"critic.model.fsdp_config.{key}": f"critic.fsdp.{key}" for key in (*_FSDP, *_STATE)},
    **{f"rollout.{key}": f"{ROLLOUT}.{key}" for key in _POOL},
    **{f"reward_model.{key}": f"{REWARD}.{key}" for key in ("enable", "enable_resource_pool", *_POOL, *_SERVER)},
    "reward_model.model.path": f"{REWARD}.model_path",
}
