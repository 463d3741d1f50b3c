"""Lists verl's keys that affect cost: where they are, their defaults, their older names, and which of two holds."""

from typing import Any

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.effects import Effect

ACTOR, REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
MODEL, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
REWARD = "reward.reward_model"
MODE, ASYNC = "trainer.v1.trainer_mode", "trainer.v1.separate_async"
TRAINERS = {"actor": ACTOR, "critic": "critic"}
FSDP = {"actor": f"{ACTOR}.fsdp_config", "reference": f"{REF}.fsdp_config", "critic": "critic.fsdp"}
MEGATRON = {"actor": f"{ACTOR}.megatron", "reference": f"{REF}.megatron", "critic": "critic.megatron"}
ENGINE_KEYS = ("model_engine", f"{ACTOR}.strategy")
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
# verl reads these, but its YAML files do not list them, so Hydra wants a plus.
NOT_IN_SCHEMA = (
    f"{ACTOR}.{OPTIMIZER}",
    f"critic.{OPTIMIZER}",
    "critic.ppo_infer_max_token_len_per_gpu",
    GRAPH_SIZES["sglang"],
)

_TRAINING = ("use_dynamic_bsz", "ppo_max_token_len_per_gpu", "ppo_micro_batch_size_per_gpu")
_INFERENCE = ("log_prob_use_dynamic_bsz", "log_prob_max_token_len_per_gpu", "log_prob_micro_batch_size_per_gpu")
# For each call: whether it packs by tokens, its tokens, and its sequences. The rollout's keys are the actor's pass.
BUDGETS = {
    call: (f"{section}.{keys[0]}", f"{section}.{keys[1]}", f"{section}.{keys[2]}")
    for call, section, keys in (
        ("actor_train", ACTOR, _TRAINING),
        ("critic_train", "critic", _TRAINING),
        ("actor_infer", ROLLOUT, _INFERENCE),
        ("reference_infer", REF, _INFERENCE),
    )
}


def _under(section: str, **keys: Any) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in keys.items()}


def _actors(key: str) -> str:
    return f"${{{ACTOR}.{key}}}"


_OFFLOADS = {"param_offload": False, "optimizer_offload": False}
_FSDP = {**_OFFLOADS, "offload_policy": False, "fsdp_size": -1, "ulysses_sequence_parallel_size": 1}
_PASS = {
    "log_prob_use_dynamic_bsz": _actors("use_dynamic_bsz"),
    "log_prob_max_token_len_per_gpu": _actors("ppo_max_token_len_per_gpu"),
    "log_prob_micro_batch_size_per_gpu": None,
}

DEFAULTS: dict[str, Any] = {
    "model_engine": "dp",
    **_under("data", train_batch_size=1024, max_prompt_length=512, max_response_length=512),
    **_under("algorithm", adv_estimator="gae", use_kl_in_reward=False),
    "algorithm.kl_ctrl.kl_coef": 0.001,
    "algorithm.rollout_correction.bypass_mode": False,
    **_under("trainer", nnodes=1, n_gpus_per_node=8, use_v1=True),
    MODE: "sync",
    "trainer.v1.colocate_async.num_warmup_batches": 1,
    **_under(ASYNC, num_warmup_batches=1, parameter_sync_step=4),
    **_under(MODEL, path=None, enable_gradient_checkpointing=True, use_remove_padding=True, use_fused_kernels=False),
    **_under(ACTOR, strategy="fsdp", ppo_mini_batch_size=256, ppo_epochs=1, use_kl_loss=False, kl_loss_coef=0.001),
    **_under(ACTOR, use_dynamic_bsz=False, ppo_max_token_len_per_gpu=16384, ppo_micro_batch_size_per_gpu=None),
    **_under(ACTOR, ulysses_sequence_parallel_size=1),
    **_under(REF, **_PASS, ulysses_sequence_parallel_size=_actors("ulysses_sequence_parallel_size")),
    **_under("critic", **{key: _actors(key) for key in ("ppo_mini_batch_size", "ppo_epochs", "use_dynamic_bsz")}),
    **_under("critic", ppo_max_token_len_per_gpu=32768, ppo_infer_max_token_len_per_gpu=32768),
    **_under("critic", ulysses_sequence_parallel_size=1, ppo_micro_batch_size_per_gpu=None),
    **_under("critic.model", path=None, enable_gradient_checkpointing=True),
    **{key: value for section in FSDP.values() for key, value in _under(section, **_FSDP).items()},
    **_under(MEGATRON["actor"], **_OFFLOADS, **dict.fromkeys(DEGREES.values(), 1), sequence_parallel=True),
    **_under(MEGATRON["critic"], **_OFFLOADS, sequence_parallel=True),
    **_under(MEGATRON["reference"], param_offload=_actors("megatron.param_offload"), sequence_parallel=True),
    **_under(ROLLOUT, **_PASS, n=1, gpu_memory_utilization=0.5, free_cache_engine=True, enforce_eager=False),
    **_under(ROLLOUT, tensor_model_parallel_size=2, data_parallel_size=1, pipeline_model_parallel_size=1),
    **_under(ROLLOUT, max_num_batched_tokens=8192, max_num_seqs=256, n_gpus_per_node="${trainer.n_gpus_per_node}"),
    f"{ROLLOUT}.checkpoint_engine.backend": "naive",
    **_under(REWARD, enable=False, enable_resource_pool=False, n_gpus_per_node=8),
    **_under(f"{REWARD}.rollout", tensor_model_parallel_size=2, max_num_batched_tokens=8192),
}

OLDER_NAMES = {
    **{f"critic.model.fsdp_config.{key}": f"critic.fsdp.{key}" for key in _FSDP},
    **{f"rollout.{key}": f"{ROLLOUT}.{key}" for key in ("nnodes", "n_gpus_per_node")},
    **{
        f"reward_model.{key}": f"{REWARD}.{key}"
        for key in ("enable", "enable_resource_pool", "nnodes", "n_gpus_per_node", "rollout.tensor_model_parallel_size")
    },
    "reward_model.model.path": f"{REWARD}.model_path",
}

UNMODELLED: dict[str, tuple[str, Effect]] = {
    r".*\.(lora_rank|lora\.rank|lora_adapter_path)": ("LoRA", "less state"),
    r".*\.(quantization|fp8|fp8_param|kv_cache_dtype|qat\.enable)": ("FP8 or quantized weights", "memory"),
    r".*\.(multi_turn\.enable|tool_config_path|agent_loop_config_path)": ("multi-turn rollouts and tools", "time"),
    r".*\.enable_activation_offload": ("offloaded activations", "less memory"),
    r".*\.(tiled_mlp\.enabled|use_liger)": ("fused or tiled MLPs", "less memory"),
    r".*\.offload_policy": ("weights streamed from the host", "less memory"),
    r".*\.use_megatron_fsdp": ("Megatron's FSDP", "less memory"),
    r".*\.(virtual_pipeline_model_parallel_size|pipeline_model_parallel_layout)": ("interleaved stages", "time"),
    r".*\.dynamic_context_parallel": ("dynamic context parallelism", "memory"),
    r".*\.(exp_avg_dtype|exp_avg_sq_dtype|main_grads_dtype)": ("optimizer state in another precision", "less memory"),
    r".*\.mtp\.enable": ("multi-token prediction", "more memory"),
    rf"{ROLLOUT}\.disaggregation\.enabled": ("separate prefill and decoding servers", "time"),
    r"algorithm\.filter_groups\.enable": ("generating again for filtered groups", "time"),
    r"distillation\.enabled": ("a teacher model", "more memory"),
    r"async_training\..*": ("the fully asynchronous trainer, which is priced at a staleness of 1", "time"),
}


def engine_of(config: Config) -> str:
    """Return the training engine. Any other engine than Megatron is priced as FSDP."""
    keys = (*ENGINE_KEYS, "config-name")
    return "megatron" if any("megatron" in config.text(key) for key in keys) else "fsdp"


def graph_sizes_key(config: Config) -> str:
    return GRAPH_SIZES["sglang" if config.text(f"{ROLLOUT}.name") == "sglang" else "vllm"]


def ulysses_key(config: Config, model: str) -> str:
    """Return the key of sequence parallelism. The older key, beside the engine's section, wins where it is above 1."""
    older = f"{TRAINERS.get(model, REF)}.ulysses_sequence_parallel_size"
    return older if config.count(older) > 1 else f"{FSDP[model]}.ulysses_sequence_parallel_size"


def checkpointing_key(model: str) -> str:
    return f"{MODEL if model == 'actor' else 'critic.model'}.enable_gradient_checkpointing"


def context_degree(config: Config, model: str) -> int:
    is_megatron = engine_of(config) == "megatron"
    return config.count(f"{MEGATRON['actor']}.{DEGREES['cp']}" if is_megatron else ulysses_key(config, model))


def budget_keys(config: Config, call: str) -> tuple[str, str, str]:
    is_dynamic, tokens, sequences = BUDGETS[call]
    if call == "critic_train" and config.flag("trainer.use_v1"):
        tokens = "critic.ppo_infer_max_token_len_per_gpu"
    return is_dynamic, tokens, sequences
