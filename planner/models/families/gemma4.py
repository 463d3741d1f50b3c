"""Describes Gemma 4. Its layers without a window have fewer and larger heads, and its experts stand beside an MLP."""

from typing import Any

from pydantic import BaseModel

from realplan.planner.models.family import Config, ExpertLayers, Family
from realplan.planner.models.parts import Size

_FULL_HEADS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


class _Keys(BaseModel):
    layer_types: list[str] | None = None
    per_layer_config: dict[int, dict[str, Any]] | None = None
    enable_moe_block: bool | None = None
    intermediate_size: Size


def _restate(config: Config) -> Config:
    given = _Keys.model_validate(config)
    if given.enable_moe_block:
        config = config | {"shared_expert_intermediate_size": given.intermediate_size}
    if "per_layer_config" not in config:
        return config
    # transformers writes the full layers' heads once for each such layer, and leaves out what does not differ.
    listed = given.per_layer_config or {}
    heads = next(iter(listed.values()), {})
    full_layers = [layer for layer, kind in enumerate(given.layer_types or ()) if kind == "full_attention"]
    if heads.keys() - _FULL_HEADS.keys() or (listed and listed != dict.fromkeys(full_layers, heads)):
        raise ValueError("per_layer_config: only the heads may differ, and alike in all layers with full attention")
    return config | {name: heads.get(key, config.get(key)) for key, name in _FULL_HEADS.items()}


GEMMA4 = Family(
    "gemma4_text",
    wrappers={"gemma4": {}},
    restate=_restate,
    synonyms={"top_k_experts": "num_experts_per_tok"},
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "tie_word_embeddings": True,
        "enable_moe_block": False,
        "hidden_size_per_layer_input": 256,
    },
    # E2B and E4B have an embedding for each layer, and layers that read an earlier one's cache.
    fixed={"hidden_size_per_layer_input": (0,), "use_bidirectional_attention": ("vision",)},
    own_keys=(
        *("per_layer_config", "num_global_key_value_heads", "attention_k_eq_v", "shared_expert_intermediate_size"),
        *("vocab_size_per_layer_input", "use_double_wide_mlp"),
    ),
    qk_norm=True,
    window="always",
    full_attention_every=6,
    ends_in_full_attention=True,
    reads_layer_types=True,
    experts=ExpertLayers(is_normed_apart=True),
    norms="rms_sandwich",
    states_scaled_positions=True,
)
