"""Names the flags of OpenRLHF that are read, and answers the questions about them that several modules ask."""

from typing import Any

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.openrlhf.releases import OpenRlhfRelease
from realplan.planner.frameworks.effects import Effect

AGENT = "train.agent_func_path"
SECTIONS = {"actor": "actor", "critic": "critic", "reference": "ref", "reward": "reward"}
FILTER, STARTED = "algo.dynamic_filtering_enable", "rollout.vllm_generate_batch_size"
PARTIAL = "train.partial_rollout_enable"
# In every version, the first sync of a run with adapters fails.
LORA_FAULT = "its sync sends vLLM the weights under peft's names, which vLLM does not know"

# Each flag that is read, and its name before flags had dots.
_WITHOUT_DOTS = {
    **{f"{section}.num_nodes": f"{section}_num_nodes" for section in SECTIONS.values()},
    **{f"{section}.num_gpus_per_node": f"{section}_num_gpus_per_node" for section in SECTIONS.values()},
    "actor.model_name_or_path": "pretrain",
    "actor.gradient_checkpointing_enable": "gradient_checkpointing",
    "actor.entropy_coef": "entropy_loss_coef",
    "actor.policy_loss_type": "policy_loss_type",
    "actor.eps_clip_low_high": "eps_clip_low_high",
    "actor.dual_clip": "dual_clip",
    "critic.model_name_or_path": "critic_pretrain",
    "ref.offload": "ref_reward_offload",
    "reward.model_name_or_path": "reward_pretrain",
    "reward.remote_url": "remote_rm_url",
    "reward.overlong_buffer_len": "overlong_buffer_len",
    "reward.stop_properly_penalty_coef": "stop_properly_penalty_coef",
    "vllm.num_engines": "vllm_num_engines",
    "vllm.tensor_parallel_size": "vllm_tensor_parallel_size",
    "vllm.gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "vllm.enable_sleep": "vllm_enable_sleep",
    "vllm.enforce_eager": "enforce_eager",
    "vllm.enable_prefix_caching": "enable_prefix_caching",
    "vllm.sync_backend": "vllm_sync_backend",
    "ds.zero_stage": "zero_stage",
    "ds.zpg": "zpg",
    "ds.adam_offload": "adam_offload",
    "ds.enable_sleep": "deepspeed_enable_sleep",
    "ds.tensor_parallel_size": "ds_tensor_parallel_size",
    "ds.ring_attn_size": "ring_attn_size",
    "ds.ring_attn_head_stride": "ring_head_stride",
    "ds.packing_samples": "packing_samples",
    "ds.lora.rank": "lora_rank",
    "ds.load_in_4bit": "load_in_4bit",
    "ds.use_liger_kernel": "use_liger_kernel",
    "ds.grad_accum_dtype": "grad_accum_dtype",
    "ds.param_dtype": "param_dtype",
    "ds.attn_implementation": "attn_implementation",
    "ds.overlap_comm": "overlap_comm",
    "ds.deepcompile": "deepcompile",
    "train.agent_func_path": "agent_func_path",
    "train.colocate_actor_ref": "colocate_actor_ref",
    "train.colocate_critic_reward": "colocate_critic_reward",
    "train.colocate_all": "colocate_all_models",
    "train.batch_size": "train_batch_size",
    "train.micro_batch_size": "micro_train_batch_size",
    "train.max_epochs": "max_epochs",
    "train.dynamic_batch_enable": "use_dynamic_batch",
    "train.max_tokens_per_gpu": "train_max_tokens_per_gpu",
    "train.async_enable": "async_train",
    "train.async_queue_size": "async_queue_size",
    "train.partial_rollout_enable": "partial_rollout",
    "train.enable_ema": "enable_ema",
    "train.full_determinism_enable": "full_determinism",
    "rollout.batch_size": "rollout_batch_size",
    "rollout.vllm_generate_batch_size": "vllm_generate_batch_size",
    "rollout.n_samples_per_prompt": "n_samples_per_prompt",
    "rollout.micro_batch_size": "micro_rollout_batch_size",
    "rollout.max_tokens_per_gpu": "rollout_max_tokens_per_gpu",
    "rollout.max_new_tokens": "max_new_tokens",
    "data.max_len": "max_len",
    "data.max_images_per_prompt": "max_images_per_prompt",
    "eval.dataset": "eval_dataset",
    "algo.advantage.estimator": "advantage_estimator",
    "algo.kl.init_coef": "init_kl_coef",
    "algo.kl.use_loss": "use_kl_loss",
    "algo.kl.estimator": "kl_estimator",
    "algo.dynamic_filtering_enable": "dynamic_filtering",
    "algo.dynamic_filtering_range": "dynamic_filtering_reward_range",
}
OLDER_NAMES = {older: flag for flag, older in _WITHOUT_DOTS.items()} | {"generate_max_len": "rollout.max_new_tokens"}
# A version that lacks one of these flags behaves as with this value.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*_WITHOUT_DOTS, "reward.offload", "prompt_max_len", "bf16", "flash_attn")),
    **dict.fromkeys(("ds.tensor_parallel_size", "ds.ring_attn_size", "train.async_queue_size"), 1),
    "algo.advantage.estimator": "gae",
    "train.max_tokens_per_gpu": 16192,
    "vllm.gpu_memory_utilization": 0.9,
}
UNMODELLED: dict[str, tuple[str, Effect]] = {
    r"ds\.lora\.rank": ("LoRA", "less state"),
    r"ds\.load_in_4bit": ("4-bit weights", "less weights"),
    r"ds\.use_liger_kernel": ("Liger's kernels", "less MLP activations"),
    r"ds\.deepcompile|torch_compile": ("a compiled model", "less activations"),
    r"ds\.overlap_comm": ("buffers that overlap communication with the backward pass", "more state"),
    r"ds\.experts_implementation": ("other kernels for the experts", "more activations"),
    r"train\.enable_ema": ("a moving average of the actor", "more state"),
    r"data\.max_images_per_prompt": ("images and a vision tower", "more memory"),
    r"pretrain_data": ("a pretraining loss", "more activations"),
    r"train\.full_determinism_enable": ("deterministic kernels", "time"),
    r"vllm\.enable_prefix_caching": ("prefix caching", "time"),
}


def has_function(config: Config) -> bool:
    return config.is_on("reward.remote_url") or config.is_on(AGENT)


def has_critic(config: Config) -> bool:
    return config.text("algo.advantage.estimator") == "gae"


def is_bf16(config: Config, release: OpenRlhfRelease) -> bool:
    return config.flag("bf16") if release.needs_bf16_flag else config.get("ds.param_dtype") == "bf16"


def packs(config: Config) -> bool:
    """Say whether micro-batches are packed, which ring attention and dynamic batches turn on by themselves."""
    asked = config.flag("ds.packing_samples") or config.flag("train.dynamic_batch_enable")
    return asked or config.count("ds.ring_attn_size") > 1


def shares_with_rollout(config: Config) -> bool:
    return config.flag("train.colocate_all") and not config.flag("train.async_enable")


def pool_size(config: Config, model: str) -> tuple[int, int]:
    """Return a model's nodes, and its GPUs on each."""
    return config.count(f"{SECTIONS[model]}.num_nodes"), config.count(f"{SECTIONS[model]}.num_gpus_per_node")


def replica_devices(config: Config) -> int:
    return config.count("ds.ring_attn_size") * config.count("ds.tensor_parallel_size")
