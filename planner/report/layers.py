"""Puts a model's kinds of layer into words."""

from collections import Counter

from realplan.planner.models.layer_kinds import LayerKind, Mixer, Mlp
from realplan.planner.models.shape import Shape
from realplan.planner.report.terminal import listed

_MIXERS: dict[Mixer, str] = {
    "full": "full attention",
    "gated_full": "gated attention",
    "windowed": "a sliding window",
    "latent": "latent attention",
    "sparse_latent": "sparse attention",
    "reused_sparse_latent": "sparse attention on an earlier layer's picks",
    "gated_delta": "linear attention",
    "mamba2": "a state-space mixer",
}
_MLPS: dict[Mlp, str] = {
    "gated": "a dense MLP",
    "plain": "a dense MLP",
    "experts": "experts",
    "plain_experts": "experts",
    "shared_experts": "routed and shared experts",
    "gated_shared_experts": "routed and shared experts",
}


def describe_kind(kind: LayerKind) -> str:
    """Return words like "linear attention and a dense MLP"."""
    return " and ".join(filter(None, (_MIXERS.get(kind.mixer), _MLPS.get(kind.mlp))))


def describe_layers(shape: Shape) -> str:
    """Return words like "40 layers: 30 with linear attention, 10 with gated attention and 40 with experts"."""
    mixers = Counter(_MIXERS[kind.mixer] for kind in shape.layer_kinds if kind.mixer != "none")
    mlps = Counter(_MLPS[kind.mlp] for kind in shape.layer_kinds if kind.mlp != "none")
    counts = (*mixers.most_common(), *mlps.most_common())
    parts = [f"{'all' if count == shape.layers else count} with {part}" for part, count in counts]
    return f"{shape.layers} layers: {listed(parts)}"
