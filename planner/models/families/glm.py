"""Describes GLM-4.5 to 4.7, which have DeepSeek-V3's experts under ordinary or latent attention."""

from realplan.planner.models.family import ExpertLayers, Family

_EXPERTS = ExpertLayers(has_router_bias=True)
_DEFAULTS = {"n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": True, "rms_norm_eps": 1e-5}
_ROUTING = {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
_ATTENTION = {"num_key_value_heads": 8, "attention_bias": False, "use_qk_norm": False, "partial_rotary_factor": 0.5}

GLM4_MOE = Family(
    "glm4_moe",
    aliases=("glm4v_moe_text",),
    wrappers={"glm4v_moe": {}},
    defaults=_DEFAULTS | _ROUTING | _ATTENTION | {"moe_intermediate_size": 1408},
    qkv_bias=True,
    experts=_EXPERTS,
)

# GLM-4.7-Flash.
GLM4_MOE_LITE = Family(
    "glm4_moe_lite",
    defaults=_DEFAULTS
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "moe_intermediate_size": 1536},
    own_keys=("mlp_layer_types",),
    latent_attention=True,
    experts=_EXPERTS,
)
