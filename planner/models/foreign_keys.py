"""Tells from a config's keys that its model has layers which its `model_type` does not."""

import re
from collections.abc import Mapping
from typing import Any

from realplan.planner.models.config_keys import UsualKeys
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
# Any other key that has one of these words, or that counts or sizes something, is taken to be architectural too.
_ARCHITECTURAL = re.compile(
    r"(.*_)?(attention|attn|heads?|qk|qkv|kv|window|sinks?|index(er)?|sparse|latent|conv|recurrent|"
    r"experts?|moe|mlp|ffn|intermediate|gated?|layers?|blocks?|hidden|residual|connections?|streams?|"
    r"embeddings?|ngram|hc|norms?|layernorm|bias|shared?|dims?|rank|lowrank|width|depth)(_.*)?|(n|num)_.*|.*_size"
)
# These leave the sizes alone, whatever words they have.
_HARMLESS = re.compile(
    "|".join(
        (
            # Arithmetic.
            r".*(_eps|_epsilon|dropout(_prob)?|_pdrop|dtype|_fp32|_act|activation|softcapping|_coef|_limit)",
            r"(?!.*_size$)(.*_)?(rope|mrope|rotary|router|scal(e|ing|ar)|rescale|multiplier|init|initializer)(_.*)?",
            r"hidden_act.*|norm_topk_prob|n_group|topk_(group|method)|scoring_func|dual_chunk_attention_config",
            # Tokens and lengths.
            r".*(_token_(id|index)|max_position_embeddings)|padded_vocab_size|make_vocab_size_divisible_by",
            # Draft layers and towers, which are not planned.
            r"(.*_)?(mtp|nextn)(_.*)?|(vision|image|video|audio|mm)_.*",
            # How a library runs the model.
            r"output_(attentions|hidden_states|scores|logits|past)",
            r"_.*|.*(_implementation|batch_size|ngram_size)|.*(flash|memory_efficient)_att(n|ention).*",
            r"use_cache|pretraining_tp|[etp]p_size|chunk_size_feed_forward|pruned_heads|value_head_prefix",
            r"num_(labels|beams|beam_groups|return_sequences|logits_to_keep)",
        )
    )
)
# Keys that change a model in ways that a shape cannot hold, each with the values that change nothing.
_UNMODELLED: dict[str, tuple[Any, ...]] = {
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "decoder_sparse_step": (1,),
    "moe_layer_freq": (1,),
    "no_bias": (True,),
    "add_cross_attention": (False,),
}
_MOST_NAMED = 3


def is_understood(key: str, family: Family) -> bool:
    """Say whether a key is read, checked, or known to leave a model of this family the same size."""
    states_the_family = {
        "use_qk_norm": family.qk_norm,
        "qkv_bias": family.qkv_bias,
        "qk_head_dim": family.latent_attention,
        "mlp_layer_types": True,
    }
    is_read = key in UsualKeys.model_fields or key in _UNMODELLED or family.has_key(key)
    return is_read or states_the_family.get(key) or bool(_HARMLESS.fullmatch(key))


def refuse_foreign_layers(config: Mapping[str, Any], family: Family) -> None:
    """Raise a ValueError that names the keys which show another architecture than the family's."""
    strange = [str(key) for key, value in config.items() if value and not is_understood(str(key), family)]
    for meaning, pattern in _SIGNS.items():
        if keys := [key for key in strange if re.fullmatch(pattern, key)]:
            raise _foreign(family, ", ".join(keys[:_MOST_NAMED]), meaning)
    _check_lists_of_layers(config, family)
    for key, allowed in {**_UNMODELLED, **family.fixed}.items():
        if (value := config.get(key, family.defaults.get(key))) not in (None, *allowed):
            raise ValueError(f"{family.name} with {key} {value!r:.40} is not a known architecture")
    if keys := list(filter(_ARCHITECTURAL.fullmatch, strange)):
        raise ValueError(
            f"{family.name} with {', '.join(keys[:_MOST_NAMED]):.120} is not a known architecture; "
            "if the model does not use such a key, remove it from the config"
        )


def _check_lists_of_layers(config: Mapping[str, Any], family: Family) -> None:
    kinds = config.get("layer_types")
    if isinstance(kinds, list) and (others := [kind for kind in kinds if kind not in _layer_types(family)]):
        raise _foreign(family, "layer_types", f"layers of the kind {others[0]!r:.40}")
    mlps = config.get("mlp_layer_types")
    if not isinstance(mlps, list):
        return
    if others := [kind for kind in mlps if kind not in ("dense", "sparse")]:
        raise _foreign(family, "mlp_layer_types", f"MLPs of the kind {others[0]!r:.40}")
    if "sparse" in mlps:
        first = mlps.index("sparse")
        agrees = family.has_key("mlp_layer_types") or first == config.get("first_k_dense_replace", 0)
        if "dense" in mlps[first:] or not agrees:
            raise _foreign(family, "mlp_layer_types", "dense layers among those with experts")


def _layer_types(family: Family) -> list[str]:
    has = {
        "full_attention": True,
        "sliding_attention": family.window != "never",
        "linear_attention": bool(family.recurrent_mixer),
        **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), family.sparse_attention),
        **dict.fromkeys(("mlp", "moe"), family.single_part_layers),
    }
    return [kind for kind in has if has[kind]]


def _foreign(family: Family, keys: str, meaning: str) -> ValueError:
    return ValueError(
        f"{family.name} with {keys} is not a known architecture: the model has {meaning}, "
        f"which no {family.name} model has"
    )
