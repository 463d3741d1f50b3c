"""Describes Qwen 2, which biases q, k and v, and Qwen 3, which norms q and k instead."""

from realplan.planner.models.family import ExpertLayers, Family

# Without `layer_types`, the window begins at the layer `max_window_layers`.
_WINDOW = {"sliding_window": 4096, "max_window_layers": 28}

QWEN2 = Family(
    "qwen2",
    aliases=("qwen2_vl_text", "qwen2_5_vl_text"),
    wrappers={name: {"rope_theta": 1e6, "rms_norm_eps": 1e-5} for name in ("qwen2_vl", "qwen2_5_vl")},
    defaults=_WINDOW,
    vllm_model="Qwen2ForCausalLM",
    qkv_bias=True,
    window="opt_in",
    reads_layer_types=True,
)

QWEN3 = Family(
    "qwen3",
    aliases=("qwen3_vl_text",),
    wrappers={"qwen3_vl": {"rope_theta": 5e5}},
    defaults=_WINDOW | {"head_dim": 128},
    vllm_model="Qwen3ForCausalLM",
    qk_norm=True,
    window="opt_in",
    reads_layer_types=True,
)

QWEN3_MOE = Family(
    "qwen3_moe",
    aliases=("qwen3_vl_moe_text",),
    wrappers={"qwen3_vl_moe": {"rope_theta": 5e5, "norm_topk_prob": True}},
    defaults={"sliding_window": 4096},
    vllm_model="Qwen3MoeForCausalLM",
    qk_norm=True,
    window="opt_in",
    experts=ExpertLayers(),
)
