"""Describes Nemotron-H and Nemotron 3, in which a layer is one of Mamba-2, attention, an MLP or experts."""

from pydantic import BaseModel

from realplan.planner.models.family import Config, ExpertLayers, Family

_LAYER_TYPES = {
    **dict.fromkeys(("M", "mamba"), "linear_attention"),
    **dict.fromkeys(("*", "attention"), "full_attention"),
    "-": "mlp",
    "E": "moe",
}


class _Layers(BaseModel):
    layer_types: list[str] | None = None
    layers_block_type: list[str] | None = None
    hybrid_override_pattern: str | None = None


def _restate(config: Config) -> Config:
    """List the layers under `layer_types`. Their number follows from the list, whatever `num_hidden_layers` says."""
    given = _Layers.model_validate(config)
    names = given.layer_types or given.layers_block_type or given.hybrid_override_pattern
    if not names:
        raise ValueError("hybrid_override_pattern: is missing; add it")
    return config | {"layer_types": [_LAYER_TYPES.get(name, name) for name in names], "num_hidden_layers": len(names)}


NEMOTRON_H = Family(
    "nemotron_h",
    restate=_restate,
    synonyms={
        "attention_head_dim": "head_dim",
        **dict.fromkeys(("n_groups", "mamba_n_groups"), "linear_num_key_heads"),
        "mamba_num_heads": "linear_num_value_heads",
        "ssm_state_size": "linear_key_head_dim",
        "mamba_head_dim": "linear_value_head_dim",
        **dict.fromkeys(("conv_kernel", "mamba_d_conv"), "linear_conv_kernel_dim"),
        "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
    },
    defaults={
        "gated_mlp": False,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21504,
        "moe_intermediate_size": 7688,
        "shared_expert_intermediate_size": 7688,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 128,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 64,
        "linear_conv_kernel_dim": 4,
    },
    fixed={"use_bias": (False,), "mamba_proj_bias": (False,), "use_conv_bias": (True,), "mamba_conv_bias": (True,)},
    own_keys=(
        *("hybrid_override_pattern", "layers_block_type", "moe_latent_size", "moe_shared_expert_overlap"),
        *("chunk_size", "mamba_chunk_size", "mamba_expand", "time_step_rank", "use_mamba_kernels"),
    ),
    recurrent_mixer="mamba2",
    single_part_layers=True,
    experts=ExpertLayers(has_router_bias=True),
)
