"""Names verl's settings that change the work but not the price, each with how far it can move memory."""

import re

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import megatron
from realplan.planner.frameworks.dialects.base import PROGRAM
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    FSDP,
    MEGATRON,
    MODEL,
    OPTIMIZER,
    QUANTIZATION,
    ROLLOUT,
    TRAINERS,
    TRANSFORMER,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.frameworks.effects import Effect
from realplan.planner.frameworks.shell.values import readable

_ENGINE = rf"{ROLLOUT}\.engine_kwargs\.\w+"

# These count where they are on.
UNMODELLED: dict[str, tuple[str, Effect]] = {
    r"critic\..*\.(lora_rank|lora\.rank|lora_adapter_path)": ("a critic's LoRA", "less state"),
    rf"(?!{QUANTIZATION}$).*rollout\.(.*\.)?quantization": ("a quantized rollout", "less rollout memory"),
    r".*rollout\.(.*\.)?kv_cache_dtype": ("a quantized KV cache", "less rollout memory"),
    r".*\.(fp8|fp8_param|qat\.enable)": ("FP8 or quantization-aware training", "memory"),
    r".*\.(agent_loop_manager_class|custom_async_server\.path|chat_scheduler)": ("a rollout of the user's", "time"),
    r".*\.(enable_activation_offload|cpu_offloading|fine_grained_activation_offloading)": (
        "offloaded activations",
        "less activations",
    ),
    r".*\.(tiled_mlp\.enabled|use_liger)": ("fused or tiled MLPs", "less MLP activations"),
    r".*\.offload_policy": ("weights streamed from the host", "less weights"),
    r".*\.use_megatron_fsdp": ("Megatron's FSDP", "less weights"),
    r".*\.virtual_pipeline_model_parallel_size": ("interleaved stages", "more activations"),
    r".*\.pipeline_model_parallel_layout": ("stages that are laid out by hand", "memory"),
    r".*\.dynamic_context_parallel": ("dynamic context parallelism", "memory"),
    r".*\.(mtp\.enable|mtp_num_layers)": ("multi-token prediction", "more memory"),
    r".*\.pad_to_length": ("micro-batches that are padded to a bucket", "more activations"),
    r".*\.use_prefix_grouper": ("prompts that a group shares in training", "less activations"),
    r".*\.calculate_sum_pi_squared": ("a further pass over the logits", "more activations"),
    r".*\.enable_rollout_routing_replay": ("replaying the rollout's choice of experts", "time"),
    r".*\.override_config\.(model_config\.)?(num_\w+|\w+_size)": ("changes to the model's shape", "memory"),
    rf"{ROLLOUT}\.disaggregation\.enabled": ("separate prefill and decoding servers", "time"),
    rf"{ROLLOUT}\.ignore_eos": ("responses that run to their cap", "time"),
    rf"{ROLLOUT}\.(skip_rollout|skip\.enable)|skip\.\w+\.enable": ("rollouts that are read from disk", "time"),
    rf"{_ENGINE}\.speculative(-.*|_config\.(disable_by_batch_size|speculative_token_tree)|_adaptive)": (
        "an option of speculative decoding",
        "time",
    ),
    rf"{_ENGINE}\.(cpu.offload.gb|enable.dp.attention)": (
        "another placement of the rollout's state",
        "less rollout memory",
    ),
    rf"{_ENGINE}\.(max.model.len|context.length|gpu.memory.utilization|mem.fraction.static|max.total.tokens)": (
        "a limit that is passed straight to the rollout engine",
        "memory",
    ),
    r"trainer\.v1\.sampler\.custom_sampler\.path": ("a sampler of the user's", "time"),
    r"trainer\.val_only": ("a run that only validates", "less memory"),
    r".*\.(hybrid_rollout\.enable_switch|use_dynamic_resource_scheduling)": (
        "trainers that generate while they wait",
        "memory",
    ),
    r"distillation\.enabled": ("a teacher model", "more memory"),
    r"[\w/]+@.*": ("another file for a section of the config", "memory"),
}

# These count where they have none of the values that are priced.
_PRICED_VALUES: dict[str, tuple[tuple[str, ...], str, Effect]] = {
    rf"{ROLLOUT}\.dtype": (("bfloat16", "float16", "bf16", "fp16", "half", "auto"), "a rollout in fp32", "more memory"),
    QUANTIZATION: (("fp8",), "a quantized rollout", "less rollout memory"),
    rf"{ROLLOUT}\.enable_sleep_mode": (("true",), "a rollout engine that cannot sleep", "more memory"),
    rf"({ACTOR}|critic)\..*(exp_avg|exp_avg_sq|main_grads)_dtype": (
        ("fp32", "float32"),
        "optimizer state in another precision",
        "less state",
    ),
    rf"({ACTOR}|critic)\..*\.mixed_precision\.param_dtype": (
        ("bf16", "bfloat16", "fp16", "float16"),
        "training in fp32",
        "more memory",
    ),
}


def note_unmodelled(launch: Launch, notes: Notes) -> None:
    """Note what the dialect's table of settings that are on cannot find."""
    config = launch.config
    for pattern, (values, meaning, effect) in _PRICED_VALUES.items():
        for key in filter(re.compile(pattern).fullmatch, config.given):
            if str(config.get(key)).lower() not in (*values, "none"):
                notes.unmodelled[f"{meaning} ({config.name(key)})"] = effect
    if (program := config.given.get(PROGRAM)) and not (launch.is_main_ppo or launch.recipe):
        notes.assume(f"{readable(program)} is taken to do the work of verl's main_ppo, with its defaults.")
    for part in ("prompt", "response"):
        if config.optional(key := f"{ROLLOUT}.{part}_length") not in (None, config.count(f"data.max_{part}_length")):
            notes.unmodelled[f"another cap than data.max_{part}_length ({key})"] = "memory"
    if not config.flag(f"{MODEL}.use_fused_kernels"):
        _note_logits(config, notes)
    if launch.has_critic:
        _note_critic(launch, notes)
    if not launch.is_megatron:
        for name in {launch.engine, config.text(f"{ACTOR}.strategy")} - {"dp", "fsdp", "fsdp2"}:
            notes.unmodelled[f"the training engine {name}, which is priced as FSDP"] = "memory"
    for model in TRAINERS if launch.has_critic else ["actor"]:
        _note_state(launch, notes, model)


def _note_logits(config: Config, notes: Notes) -> None:
    if config.number(f"{ACTOR}.entropy_coeff"):
        notes.unmodelled[f"the logits that an entropy loss keeps ({ACTOR}.entropy_coeff)"] = "more activations"
    elif config.flag(f"{ACTOR}.calculate_entropy"):
        notes.unmodelled[f"the logits that the update's entropy keeps ({ACTOR}.calculate_entropy)"] = "more activations"
    keys = rf"{ACTOR}\.(\w+\.)?entropy_(from_logits_with_chunking|checkpointing)"
    config.note_unmodelled(notes, {keys: ("entropy that is taken in chunks, or recomputed", "less activations")})


def _note_critic(launch: Launch, notes: Notes) -> None:
    config = launch.config
    for key in ("ppo_mini_batch_size", "ppo_epochs"):
        if config.count(f"critic.{key}") != config.count(f"{ACTOR}.{key}"):
            notes.unmodelled[f"a critic with other updates than the actor (critic.{key})"] = "time"
    if len({config.flag(f"{section}.{OPTIMIZER}.optimizer_cpu_offload") for section in TRAINERS.values()}) > 1:
        notes.unmodelled["only one of the actor's and the critic's optimizers on the host"] = "memory"
    if launch.packs("actor") and not launch.packs("critic"):
        # A fixed number of sequences is priced at their longest already.
        effect: Effect = "more activations" if launch.is_dynamic("critic_train") else "time"
        notes.unmodelled[f"padding in the critic alone ({launch.packing_key('critic')} is off)"] = effect
    elif launch.packs("critic") and not launch.packs("actor"):
        notes.unmodelled[f"padding in the actor alone ({launch.packing_key('actor')} is off)"] = "less activations"


def _note_state(launch: Launch, notes: Notes, model: str) -> None:
    config, optimizer = launch.config, f"{TRAINERS[model]}.{OPTIMIZER}"
    if launch.is_megatron:
        shards = f"{MEGATRON[model]}.use_distributed_optimizer"
        if config.flag(f"{optimizer}.optimizer_cpu_offload"):
            # Megatron's OptimizerConfig has a default of 0, unlike its flag.
            megatron.note_partial_offload(config, notes, f"{optimizer}.optimizer_offload_fraction")
        modules = f"{MEGATRON[model]}.{TRANSFORMER}.recompute_modules"
        is_selective = config.text(f"{launch.recompute_prefix(model)}granularity") == "selective"
        if is_selective and set(re.findall(r"\w+", config.text(modules))) - {"core_attn"}:
            notes.unmodelled[f"recomputing more than attention ({modules})"] = "less activations"
    else:
        shards = f"{FSDP[model]}.reshard_after_forward"
        is_priced = model == "actor" and launch.lora_rank
        if config.text(key := f"{FSDP[model]}.model_dtype") in ("bf16", "bfloat16", "fp16") and not is_priced:
            notes.unmodelled[f"16-bit weights and optimizer state ({config.name(key)})"] = "less state"
    if config.get(shards) is not None and not config.is_on(shards):
        notes.unmodelled[f"state that each replica holds whole ({config.name(shards)} is off)"] = "more memory"
    if (name := config.text(key := f"{TRAINERS[model]}.optim.optimizer")).lower() not in ("", "adam", "adamw"):
        notes.unmodelled[f"the optimizer {name}, which is priced as Adam ({key})"] = "less state"
