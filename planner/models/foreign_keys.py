"""Tells from a config's keys that its model has layers which no shape can hold, whatever its `model_type` says."""

import re
from collections.abc import Mapping
from typing import Any

from realplan.planner.models.family import Family

# What a model has if one of these keys is set, unless its family's description names the key.
_SIGNS = {
    "linear attention": r"linear_(attn|conv|key|value|num)_.*|(lightning|kda)_.*|attn_type_list|layer_group_size",
    "state-space or convolutional layers": (
        r"(.*_)?(mamba|ssm|lru)(_.*)?|state_size|conv_(kernel|L_cache|dim).*|(layers_)?block_types?|mixer_types"
    ),
    "attention in only some layers": r"hybrid_.*|full_att(n|ention)_(interval|idxs)|attn_layer_(indices|period|offset)",
    "layers of different sizes": r"block_configs|per_layer_config|(swa|global)_(head_dim|num_.*)|num_global_.*_heads",
    "layers that share a cache or weights": r"num_kv_shared_layers|use_cla|total_ut_steps",
    "an embedding for each layer": r"hidden_size_per_layer_input",
    "chunked or sparse attention": r"attention_chunk_size|index_(topk|n_heads)|sparse_config",
    "cross-attention": r"cross_attention_layers",
    "a gate on attention's output": r"attn_output_gate",
    "shared experts": r"(moe_)?(num_)?shared?_(experts?|intermediate_size|expert_intermediate_size|expert_dim)",
    "experts of another kind": (
        r"moe_(num_experts|layer_(interval|start_index))|expert_layer_period|interleave_moe_layer_step|"
        r"zero_expert_num|num_dense_layers"
    ),
}
_MOST_NAMED = 3


def refuse_foreign_layers(config: Mapping[str, Any], family: Family) -> None:
    """Raise a ValueError that names the keys which show another architecture than the family's."""
    strange = [str(key) for key, value in config.items() if value and not family.has_key(key)]
    for meaning, pattern in _SIGNS.items():
        if keys := [key for key in strange if re.fullmatch(pattern, key)]:
            raise _foreign(family, ", ".join(keys[:_MOST_NAMED]), meaning)
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and (others := [kind for kind in kinds if kind not in _layer_types(family)]):
        raise _foreign(family, "layer_types", f"layers of the kind {others[0]!r:.40}")
    mlps = config.get("mlp_layer_types")
    if isinstance(mlps, list) and "sparse" in mlps and "dense" in mlps[mlps.index("sparse") if family.experts else 0 :]:
        raise _foreign(family, "mlp_layer_types", "dense layers among those with experts")


def _layer_types(family: Family) -> list[str]:
    has = {
        "full_attention": True,
        "sliding_attention": family.window != "never",
        "linear_attention": bool(family.recurrent_mixer),
        "indexed_attention": family.sparse_attention,
    }
    return [kind for kind in has if has[kind]]


def _foreign(family: Family, keys: str, meaning: str) -> ValueError:
    return ValueError(
        f"{family.name} with {keys} is not a known architecture: the model has {meaning}, "
        "and cannot be planned under any model_type"
    )
