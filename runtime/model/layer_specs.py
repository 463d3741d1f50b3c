"""Says which module computes each kind of mixer, MLP and norm, and puts a stage's layers together from them."""

from collections.abc import Callable
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerLayer
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from realplan.planner.models.layer_kinds import LayerKind, Mixer, Mlp, Norms
from realplan.planner.models.shape import Shape
from realplan.runtime.data.numerics import Numerics
from realplan.runtime.model.attention import Attention
from realplan.runtime.model.experts import MixtureOfExperts
from realplan.runtime.model.gated_delta import GatedDelta
from realplan.runtime.model.layers import ColumnLinear, GatedMlp, RmsNorm, RowLinear, SandwichLayer


def _gated_mlp(shape: Shape, numerics: Numerics, layer: int, groups: ProcessGroupCollection) -> ModuleSpec:
    return ModuleSpec(GatedMlp, submodules=MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear))


def _experts(shape: Shape, numerics: Numerics, layer: int, groups: ProcessGroupCollection) -> ModuleSpec:
    return ModuleSpec(MixtureOfExperts, {"shape": shape, "settings": numerics.router, "layer": layer, "groups": groups})


MIXERS: dict[Mixer, type] = {
    "full": Attention,
    "gated_full": Attention,
    "windowed": Attention,
    "gated_delta": GatedDelta,
}
MLPS: dict[Mlp, Callable[[Shape, Numerics, int, ProcessGroupCollection], ModuleSpec]] = {
    "gated": _gated_mlp,
    "experts": _experts,
    "shared_experts": _experts,
    "gated_shared_experts": _experts,
}
# The layer that places the norms.
NORMS: dict[Norms, type] = {
    "rms": TransformerLayer,
    "rms_zero_centred": TransformerLayer,
    "rms_sandwich": SandwichLayer,
}


def block_spec(
    shape: Shape, numerics: Numerics, groups: ProcessGroupCollection, layers: range
) -> TransformerBlockSubmodules:
    """Return what Megatron builds these layers of a model from."""

    def spec_of(index: int, kind: LayerKind) -> ModuleSpec:
        layer: Any = get_gpt_layer_local_spec(normalization="RMSNorm")
        parts, attention = layer.submodules, layer.submodules.self_attention.submodules
        layer.module, parts.input_layernorm, parts.pre_mlp_layernorm = NORMS[kind.norms], RmsNorm, RmsNorm
        parts.self_attention.module, parts.mlp = MIXERS[kind.mixer], MLPS[kind.mlp](shape, numerics, index, groups)
        attention.linear_qkv, attention.core_attention, attention.linear_proj = ColumnLinear, IdentityOp, RowLinear
        attention.q_layernorm = attention.k_layernorm = RmsNorm if shape.qk_norm else None
        if kind.is_recurrent:
            parts.self_attention.params = {"sizes": shape.recurrence}
        return layer

    specs = [spec_of(layer, shape.layer_kinds[layer]) for layer in layers]
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=RmsNorm)
