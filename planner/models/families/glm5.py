"""Describes GLM-5, which is DeepSeek-V3.2 in other sizes. From 5.2, most layers reuse an earlier indexer's picks."""

from pydantic import BaseModel

from realplan.planner.models.family import Config, ExpertLayers, Family
from realplan.planner.models.parts import Layers, SizeOrZero


class _Indexers(BaseModel):
    num_hidden_layers: Layers
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: SizeOrZero = 1
    index_skip_topk_offset: SizeOrZero = 2


def _restate(config: Config) -> Config:
    """List under `indexer_types` which layers have an indexer, where a config gives a pattern or a period."""
    given = _Indexers.model_validate(config)
    period, offset = max(given.index_topk_freq, 1), given.index_skip_topk_offset
    names = given.index_topk_pattern or [
        "S" if max(layer - offset + 1, 0) % period else "F" for layer in range(given.num_hidden_layers)
    ]
    kinds = [{"F": "full", "S": "shared"}.get(name, name) for name in names]
    return config | {"indexer_types": config.get("indexer_types") or kinds}


GLM_MOE_DSA = Family(
    "glm_moe_dsa",
    restate=_restate,
    defaults={
        "moe_intermediate_size": 2048,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
    },
    own_keys=("mlp_layer_types", "indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    latent_attention=True,
    sparse_attention=True,
    experts=ExpertLayers(has_router_bias=True),
)
