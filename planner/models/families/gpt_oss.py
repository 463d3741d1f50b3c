"""Describes gpt-oss, which has attention sinks, a short window in every other layer, and a bias on every GEMM."""

from realplan.planner.models.family import ExpertLayers, Family

GPT_OSS = Family(
    "gpt_oss",
    defaults={"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4},
    fixed={"attention_bias": (True,)},
    own_keys=("experts_per_token",),
    attention_sinks=True,
    qkv_bias=True,
    output_bias=True,
    window="always",
    full_attention_every=2,
    reads_layer_types=True,
    experts=ExpertLayers(biased=True, always_normalises=True),
)
