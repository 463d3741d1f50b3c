"""Describes DeepSeek V2 and V3, which have latent attention, and experts after a few dense layers.

V3.2 makes the attention sparse. Kimi K2 is V3 in other sizes.
"""

from realplan.planner.models.family import ExpertLayers, Family

DEEPSEEK_V2 = Family("deepseek_v2", latent_attention=True, experts=ExpertLayers())

DEEPSEEK_V3 = Family(
    "deepseek_v3",
    aliases=("kimi_k2",),
    wrappers={"kimi_k25": {}},
    latent_attention=True,
    experts=ExpertLayers(has_router_bias=True),
)

DEEPSEEK_V32 = Family(
    "deepseek_v32",
    defaults={
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
    own_keys=("mlp_layer_types",),
    latent_attention=True,
    sparse_attention=True,
    experts=ExpertLayers(has_router_bias=True),
)
