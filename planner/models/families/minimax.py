"""Describes MiniMax-M2, which is Mixtral with many small experts and one norm over all heads of q and of k."""

from realplan.planner.models.family import Config, ExpertLayers, Family


def _restate(config: Config) -> Config:
    """Drop a list of the layers' kinds in which all are 1, for full attention. Any other is left to be refused."""
    kinds = config.get("attn_type_list")
    return config | {"attn_type_list": None} if isinstance(kinds, list) and kinds.count(1) == len(kinds) else config


MINIMAX_M2 = Family(
    "minimax_m2",
    restate=_restate,
    defaults={"num_key_value_heads": 8, "head_dim": 128},
    fixed={"use_qk_norm": (True,), "qk_norm_type": ("per_layer",)},
    own_keys=("use_routing_bias",),
    qk_norm=True,
    qk_norm_spans_heads=True,
    experts=ExpertLayers("block_sparse_moe", ("w1", "w3", "w2"), has_router_bias=True, always_normalises=True),
)
