"""Lists one rank's pieces of a layer's MLP, or of its router and experts."""

from collections.abc import Iterator

from realplan.planner.models.family import ExpertLayers
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.parts import Experts
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import Cutter, Piece, within


def feed_forward_pieces(shape: Shape, kind: LayerKind, cut: Cutter) -> Iterator[Piece]:
    if shape.experts and kind.has_experts:
        names = shape.architecture.experts or ExpertLayers()
        yield from within(names.block, "mlp", _mixture(shape, shape.experts, names, cut))
    elif kind.mlp != "none":
        yield from within("mlp", "mlp", _mlp(shape, shape.ffn, cut))


def _mlp(shape: Shape, ffn: int, cut: Cutter) -> Iterator[Piece]:
    for index, name in enumerate(("gate", "up") if shape.gated_mlp else ("up",)):
        yield cut.rows(f"{name}_proj.weight", "linear_fc1.weight", ffn, shape.hidden, offset=index * ffn // cut.tp)
    yield cut.columns("down_proj.weight", "linear_fc2.weight", shape.hidden, ffn)
    if shape.architecture.biased:
        yield cut.rows("up_proj.bias", "linear_fc1.bias", ffn)
        yield cut.whole("down_proj.bias", "linear_fc2.bias", shape.hidden)


def _mixture(shape: Shape, experts: Experts, names: ExpertLayers, cut: Cutter) -> Iterator[Piece]:
    yield from _router(shape, experts, names, cut)
    if experts.latent:
        yield cut.whole("fc1_latent_proj.weight", "fc1_latent_proj.weight", experts.latent, shape.hidden)
        yield cut.whole("fc2_latent_proj.weight", "fc2_latent_proj.weight", shape.hidden, experts.latent)
    for local in range(experts.count // cut.ep):
        yield from _expert(shape, experts, names, cut, local)
    if experts.shared:
        yield from within(names.shared, "shared_experts", _mlp(shape, experts.shared_width, cut))
    if experts.shared and names.gates_shared:
        yield cut.whole(f"{names.shared}_gate.weight", "shared_experts.gate", 1, shape.hidden)


def _router(shape: Shape, experts: Experts, names: ExpertLayers, cut: Cutter) -> Iterator[Piece]:
    yield cut.whole("gate.weight", "router", experts.count, shape.hidden)
    if names.biased:
        yield cut.whole("gate.bias", "router_bias", experts.count)
    if names.is_normed_apart:
        yield cut.whole("gate.scale", "router_scale", shape.hidden)
        yield cut.whole("gate.per_expert_scale", "expert_scale", experts.count)


def _expert(shape: Shape, experts: Experts, names: ExpertLayers, cut: Cutter, local: int) -> Iterator[Piece]:
    """Yield the pieces of one expert, whose rows a rank stacks below those of its earlier ones."""
    weight = f"experts.{cut.ep_rank * (experts.count // cut.ep) + local}"
    ffn, width = experts.ffn, experts.latent or shape.hidden
    gate, up, down = names.matrices
    inputs = (gate, up) if shape.gated_mlp else (up,)
    for index, name in enumerate(inputs, start=local * len(inputs)):
        yield cut.rows(f"{weight}.{name}.weight", "fc1", ffn, width, offset=index * ffn // cut.tp)
        if names.biased:
            yield cut.rows(f"{weight}.{name}.bias", "fc1_bias", ffn, offset=index * ffn // cut.tp)
    yield cut.columns(f"{weight}.{down}.weight", "fc2", width, ffn, local * width)
    if names.biased:
        yield Piece(f"{weight}.{down}.bias", (range(width),), "fc2_bias", (range(local * width, (local + 1) * width),))
