"""Names the settings that change AReaL's work in ways that are not priced."""

from collections.abc import Mapping

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.areal.agent import note_separate_turns
from realplan.planner.frameworks.dialects.areal.allocation import Allocation
from realplan.planner.frameworks.dialects.areal.job import minibatches_of
from realplan.planner.frameworks.dialects.areal.keys import SECTIONS, UPDATE_MODE, has_section, keeps_fp32
from realplan.planner.frameworks.effects import Effect

# Patterns of keys that count when they are on, among them those of entry scripts.
SWITCHES: dict[str, tuple[str, Effect]] = {
    r"critic\.use_lora": ("a critic's LoRA", "less state"),
    r"sglang\.enable_multimodal|.*\.(freeze_vision.*|shard_vision_across_sp)": (
        "images and a vision tower",
        "more memory",
    ),
    r"teacher\.(\w+\.)?(path|backend)": ("a teacher model", "more memory"),
    r"dynamic_bs|actor\.dynamic_sampling|gconfig\.drop_incomplete_group": (
        "batches that filtering makes smaller",
        "time",
    ),
}

# The keys of the tables below count when they differ from their defaults. These are under a model's section.
_Table = Mapping[str, tuple[str, Effect]]
_OF_ANY_ENGINE: _Table = {
    "enable_tree_training": ("shared prefixes in training", "less activations"),
    "logprobs_chunk_size": ("another chunk of logits for the log-probabilities", "more activations"),
    "mb_spec.n_mbs_divisor": ("more micro-batches than the budget needs", "less activations"),
}
_OF_ENGINES: dict[str, _Table] = {
    "fsdp": {
        "fsdp.offload_params": ("weights and an optimizer on the host", "less weights"),
        "fsdp.per_layer_optim_step": ("an optimizer that steps layer by layer", "time"),
        "use_kernels": ("kernels from the hub", "less MLP activations"),
        "grad_reduce_dtype": ("gradients that are reduced in another precision", "time"),
    },
    "megatron": {
        "megatron.virtual_pipeline_parallel_size": ("an interleaved pipeline", "more activations"),
        "megatron.use_precision_aware_optimizer": ("an optimizer in lower precision", "less state"),
        "megatron.ddp.grad_reduce_in_fp32": ("gradients in bf16", "less state"),
        "megatron.ddp.use_distributed_optimizer": ("an optimizer that is not sharded", "more memory"),
        "megatron.ddp.overlap_grad_reduce": ("gradients that are reduced during the backward pass", "time"),
        "megatron.ddp.overlap_param_gather": ("weights that are gathered during the forward pass", "time"),
        "megatron.use_torch_fsdp2": ("FSDP inside Megatron", "less weights"),
        "megatron.use_custom_fsdp": ("FSDP inside Megatron", "less weights"),
        "megatron.recompute_num_layers": ("recomputing several layers at once", "more memory"),
        "megatron.recompute_modules": ("recomputing chosen modules", "less activations"),
        "megatron.distribute_saved_activations": ("checkpoints that are cut over TP", "less activations"),
        "megatron.enable_chunked_logits": ("logits that are taken in chunks", "less activations"),
        "megatron.enable_fp32_lm_head": ("an output layer in fp32", "more activations"),
        "megatron.enable_mtp": ("layers for multi-token prediction", "more state"),
        "megatron.moe_enable_deepep": ("DeepEP's all-to-all", "time"),
        "megatron.moe_token_dispatcher_type": ("another dispatcher of tokens to experts", "more activations"),
        "megatron.use_deterministic_algorithms": ("deterministic kernels", "time"),
    },
    "archon": {},
}
THROUGH_A_DISK = "weights sent through a disk"
_OF_ROLLOUTS = {
    "rollout.agent.mode": "rollouts that an outside agent drives",
    "rollout.openai.mode": "rollouts that an outside agent drives",
    "rollout._version": "the controllers of v2",
    "rollout.serialize_group_samples": "a prompt's samples one after another",
    "rollout.return_routed_experts": "routing that is replayed in training",
    "rollout.pause_grace_period": "a pause before each update of the weights",
    "gconfig.use_beam_search": "beam search",
    "sglang.disable_radix_cache": "a cache of prefixes",
    "sglang.disable_overlap_schedule": "scheduling between SGLang's passes",
    "sglang.enable_torch_compile": "a compiled rollout",
    "sglang.enable_deterministic_inference": "deterministic kernels",
    "sglang.chunked_prefill_size": "prefill in chunks",
    "vllm.no_enable_prefix_caching": "a cache of prefixes",
}
_OF_SMALLER_ROLLOUTS = {
    "sglang.kv_cache_dtype": "a KV cache in another precision",
    "sglang.torchao_config": "a quantized rollout",
    "sglang.cpu_offload_gb": "rollout weights on the host",
    "vllm.cpu_offload_gb": "rollout weights on the host",
}


def note_unmodelled(allocation: Allocation, notes: Notes) -> None:
    for model in allocation.models:
        _of_a_model(allocation.config, model, allocation.backends[model].engine, notes)
    _of_the_rollout(allocation.config, allocation.backends["rollout"].engine, notes)
    note_separate_turns(allocation.config, notes)


def note_smaller_rollout(config: Config, engine: str, notes: Notes) -> None:
    """Note what shrinks a rollout engine. It fills its fraction anyway, so memory is in doubt only if it starves."""
    for key, meaning in _OF_SMALLER_ROLLOUTS.items():
        if key.startswith(engine) and _is_changed(config, key):
            notes.unmodelled[f"{meaning} ({key})"] = "less rollout memory" if notes.starved else "time"


def _of_a_model(config: Config, model: str, engine: str, notes: Notes) -> None:
    name = SECTIONS[model]

    def note(key: str, meaning: str, effect: Effect) -> None:
        notes.unmodelled[f"{meaning} ({name}.{key})"] = effect

    for key, (meaning, effect) in {**_OF_ANY_ENGINE, **_OF_ENGINES[engine]}.items():
        if _is_changed(config, f"{name}.{key}"):
            note(key, meaning, effect)
    if config.text(f"{name}.dtype") in ("float32", "fp32"):
        note("dtype", "weights in fp32", "more memory")
    if config.optional(f"{name}.mb_spec.max_tokens_per_mb") and _is_changed(config, f"{name}.mb_spec.n_mbs"):
        note("mb_spec.n_mbs", "more micro-batches than the budget needs", "less activations")
    if model == "critic" and minibatches_of(config, name) != minibatches_of(config, "actor"):
        note("ppo_n_minibatches", "a critic with other updates than the actor", "time")
    if model != "reference" and (optimizer := config.text(f"{name}.optimizer.type")) != "adam":
        # Beside bf16 moments, adam_bf16 keeps the rounding errors of its updates.
        is_larger = optimizer == "adam_bf16" and not keeps_fp32(config, name)
        note("optimizer.type", f"the optimizer {optimizer}", "more state" if is_larger else "less state")
    if engine == "fsdp":
        if config.text(f"{name}.attn_impl") in ("eager", "sdpa"):
            note("attn_impl", "attention that holds its scores or mask whole", "more memory")
        if (is_fp32 := keeps_fp32(config, name)) != keeps_fp32(config, "actor"):
            note("optimizer_dtype", "another precision than the actor's", "more state" if is_fp32 else "less state")
    elif engine == "megatron":
        if has_section(config, f"{name}.megatron.fp8_config"):
            note("megatron.fp8_config", "FP8 training", "memory")
        if model == "reference" and has_section(config, "ref.optimizer"):
            note("optimizer", "an optimizer that the reference never uses", "more memory")


def _of_the_rollout(config: Config, engine: str, notes: Notes) -> None:
    for key, meaning in _OF_ROLLOUTS.items():
        if key.startswith((engine, "rollout", "gconfig")) and _is_changed(config, key):
            notes.unmodelled[f"{meaning} ({key})"] = "time"
    if config.text(f"{engine}.dtype") in ("float32", "fp32"):
        notes.unmodelled[f"weights in fp32 ({engine}.dtype)"] = "more memory"
    for key in (UPDATE_MODE, "weight_update_mode"):
        if config.text(key) == "disk":
            notes.unmodelled[f"{THROUGH_A_DISK} ({key})"] = "time"


def _is_changed(config: Config, key: str) -> bool:
    if key not in config.given:
        return False
    value, default = config.get(key), config.defaults.get(key)
    if not default:
        return config.is_on(key)
    return value is not None and str(value).lower() != str(default).lower()
