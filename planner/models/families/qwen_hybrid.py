"""Describes Qwen3-Next, and Qwen3.5 and later. Three layers in four have linear attention, the fourth a gate."""

from dataclasses import replace

from realplan.planner.models.family import ExpertLayers, Family

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "n_shared_experts": 1,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}
_EXPERTS = ExpertLayers(shared="shared_expert", gates_shared=True)

QWEN3_5 = Family(
    "qwen3_5_text",
    wrappers={"qwen3_5": {}},
    defaults=_DEFAULTS,
    fixed={"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},
    own_keys=("full_attention_interval",),
    recurrent_mixer="gated_delta",
    gated_attention=True,
    qk_norm=True,
    full_attention_every=4,
    norms="rms_zero_centred",
    zero_centred_norms=True,
)

QWEN3_5_MOE = replace(
    QWEN3_5,
    name="qwen3_5_moe_text",
    wrappers={"qwen3_5_moe": {}},
    defaults=_MOE_DEFAULTS,
    experts=_EXPERTS._replace(always_normalises=True),
)

QWEN3_NEXT = replace(
    QWEN3_5, name="qwen3_next", wrappers={}, defaults=_MOE_DEFAULTS, interleaves_recurrent_inputs=True, experts=_EXPERTS
)
