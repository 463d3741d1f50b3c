"""Names the flags of slime that are read, and answers the questions about them that several modules ask."""

from typing import Any

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.base import PROGRAM

DEGREES = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
}
ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
FULL_RECOMPUTE = {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
CONTEXT, PROMPT, RESPONSE = (f"rollout-max-{part}-len" for part in ("context", "prompt", "response"))
ENGINE, FRACTION = "rollout-num-gpus-per-engine", "sglang-mem-fraction-static"
EAGER, GRAPH_MOST, GRAPH_SIZES = "sglang-disable-cuda-graph", "sglang-cuda-graph-max-bs", "sglang-cuda-graph-bs"
FILTER, STARTED, PARTIAL = "dynamic-sampling-filter-path", "over-sampling-batch-size", "partial-rollout"
GENERATOR, ROLLOUT = "custom-generate-function-path", "rollout-function-path"
EQUAL_REWARDS = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
# Megatron's flags for a model's shape, and what config.json calls them.
SHAPE = {
    "num-layers": "num_hidden_layers", "hidden-size": "hidden_size", "num-attention-heads": "num_attention_heads",
    "num-query-groups": "num_key_value_heads", "kv-channels": "head_dim", "ffn-hidden-size": "intermediate_size",
    "vocab-size": "vocab_size", "num-experts": "num_experts", "moe-router-topk": "num_experts_per_tok",
    "moe-ffn-hidden-size": "moe_intermediate_size",
}  # fmt: skip

# Flags that have a second name, in the same version or in another.
OLDER_NAMES = {
    "rollout-num-gpus-per-node": "num-gpus-per-node",
    "sglang-data-parallel-size": "sglang-dp-size",
    "sglang-pipeline-parallel-size": "sglang-pp-size",
    "sglang-expert-parallel-size": "sglang-ep-size",
    "sglang-ep": "sglang-ep-size",
}
# The flags that decide a plan. A version that lacks one behaves as with this value.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*DEGREES.values(), *ENDS, *FULL_RECOMPUTE, RESPONSE, ENGINE, FRACTION, EAGER)),
    **dict.fromkeys(("hf-checkpoint", "actor-num-nodes", "actor-num-gpus-per-node", "num-gpus-per-node")),
    **dict.fromkeys(("colocate", "rollout-num-gpus", "offload-train", "update-weights-interval")),
    **dict.fromkeys(("rollout-batch-size", "n-samples-per-prompt", "global-batch-size", "advantage-estimator")),
    **dict.fromkeys(("micro-batch-size", "use-dynamic-batch-size", "max-tokens-per-gpu", "sequence-parallel")),
    **dict.fromkeys(("optimizer-cpu-offload", "optimizer-offload-fraction")),
    "train-backend": "megatron",
}


def of_drafts(argument: str) -> str:
    return f"sglang-speculative-{argument.replace('_', '-')}"


def is_async(config: Config) -> bool:
    return str(config.get(PROGRAM)).endswith("train_async.py")


def has_critic(config: Config) -> bool:
    return config.text("advantage-estimator") == "ppo"


def has_custom_rollout(config: Config) -> bool:
    return config.is_on(GENERATOR) or has_own_loop(config)


def has_own_loop(config: Config) -> bool:
    return config.get(ROLLOUT) not in (None, "slime.rollout.sglang_rollout.generate_rollout")


def devices_of(config: Config, model: str) -> int:
    """Return the GPUs of the actor, or of a critic that has its own, by default as many."""
    nodes, each = (
        config.optional(f"{model}-{key}") or config.count(f"actor-{key}") for key in ("num-nodes", "num-gpus-per-node")
    )
    return nodes * each


def replicas(config: Config, devices: int) -> int:
    tp, pp, cp, _ = (config.count(flag) for flag in DEGREES.values())
    return max(1, devices // (tp * pp * cp))


def counted_ends(config: Config) -> list[bool]:
    """Say whether the embedding and the loss each count as a layer when the pipeline is cut."""
    return [config.flag(f"account-for-{end}-in-pipeline-split") for end in ("embedding", "loss")]


def step_samples(config: Config) -> int:
    return config.count("rollout-batch-size") * config.count("n-samples-per-prompt")


def global_batch(config: Config) -> int:
    """Return the samples of one update. Where no flag gives them, Megatron takes one micro-batch for each replica."""
    if steps := config.optional("num-steps-per-rollout"):
        return max(1, step_samples(config) // steps)
    dp = replicas(config, devices_of(config, "actor"))
    return config.optional("global-batch-size") or dp * config.count("micro-batch-size")
