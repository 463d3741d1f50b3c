"""Says which part of which Hugging Face tensor each rank holds, and where in Megatron's parameters.

Loading, saving, reallocation and the planner's byte counts all derive from it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from realplan.planner.models.family import ExpertLayers
from realplan.planner.models.shape import LatentAttention, Shape
from realplan.planner.spec.layout import Layout, overlap

Box = tuple[range, ...]

EMBEDDING = "model.embed_tokens.weight"
SCORE = "score.weight"


@dataclass(frozen=True)
class Piece:
    """Says that `box` of the logical tensor `weight` is `local_box` of the rank's `parameter`."""

    weight: str
    box: Box
    parameter: str
    local_box: Box


def box_size(box: Box) -> int:
    return math.prod(len(side) for side in box)


@dataclass(frozen=True)
class _Cutter:
    """Cuts tensors as Megatron does for one of `tp` ranks, which holds one of `ep` shares of the experts."""

    tp: int
    rank: int
    ep: int = 1
    ep_rank: int = 0

    def share(self, length: int) -> range:
        width = -(-length // self.tp)
        return range(self.rank * width, min(length, (self.rank + 1) * width))

    def whole(self, weight: str, parameter: str, *sizes: int) -> Piece:
        box = tuple(range(size) for size in sizes)
        return Piece(weight, box, parameter, box)

    def rows(self, weight: str, parameter: str, rows: int, columns: int, offset: int = 0) -> Piece:
        mine = self.share(rows)
        return Piece(weight, (mine, range(columns)), parameter, (range(offset, offset + len(mine)), range(columns)))

    def columns(self, weight: str, parameter: str, rows: int, columns: int, offset: int = 0) -> Piece:
        mine = self.share(columns)
        return Piece(weight, (range(rows), mine), parameter, (range(offset, offset + rows), range(len(mine))))


def _qkv(shape: Shape, cut: _Cutter, kind: str, *other_sides: range) -> Iterator[Piece]:
    """Yield a rank's pieces of q, k and v.

    Megatron stacks q, k and v group by group, and cuts the stack evenly, through a head if need be.
    """
    mine, start = cut.share(shape.qkv_width), 0
    heights = {"q": shape.heads // shape.kv_heads * shape.head_dim, "k": shape.head_dim, "v": shape.head_dim}
    for group in range(shape.kv_heads):
        for letter, height in heights.items():
            if stacked := overlap(range(start, start + height), mine):
                box = (shifted(stacked, group * height - start), *other_sides)
                local_box = (shifted(stacked, -mine.start), *other_sides)
                yield Piece(f"self_attn.{letter}_proj.{kind}", box, f"self_attention.linear_qkv.{kind}", local_box)
            start += height


def shifted(side: range, offset: int) -> range:
    return range(side.start + offset, side.stop + offset)


def _attention(shape: Shape, cut: _Cutter) -> Iterator[Piece]:
    if shape.latent:
        yield from _latent_projections(shape, shape.latent, cut)
    else:
        yield from _qkv(shape, cut, "weight", range(shape.hidden))
    if shape.architecture.qkv_bias:
        yield from _qkv(shape, cut, "bias")
    if shape.architecture.qk_norm:
        yield cut.whole("self_attn.q_norm.weight", "self_attention.q_layernorm.weight", shape.head_dim)
        yield cut.whole("self_attn.k_norm.weight", "self_attention.k_layernorm.weight", shape.head_dim)
    width = shape.heads * shape.value_dim
    yield cut.columns("self_attn.o_proj.weight", "self_attention.linear_proj.weight", shape.hidden, width)
    if shape.architecture.biased:
        yield cut.whole("self_attn.o_proj.bias", "self_attention.linear_proj.bias", shape.hidden)


def _latent_projections(shape: Shape, latent: LatentAttention, cut: _Cutter) -> Iterator[Piece]:
    kv_width = shape.head_dim - latent.rope_dim + latent.value_dim
    for kind, down, rank, extra, width in (
        ("q", "q_a_proj", latent.query_rank, 0, shape.head_dim),
        ("kv", "kv_a_proj_with_mqa", latent.kv_rank, latent.rope_dim, kv_width),
    ):
        linear = f"self_attention.linear_{kind}"
        yield cut.whole(f"self_attn.{down}.weight", f"{linear}_down_proj.weight", rank + extra, shape.hidden)
        yield cut.whole(f"self_attn.{kind}_a_layernorm.weight", f"self_attention.{kind}_layernorm.weight", rank)
        yield cut.rows(f"self_attn.{kind}_b_proj.weight", f"{linear}_up_proj.weight", shape.heads * width, rank)


def _mlp(shape: Shape, ffn: int, cut: _Cutter, weight: str, parameter: str) -> Iterator[Piece]:
    for index, name in enumerate(("gate", "up") if shape.gated_mlp else ("up",)):
        offset = index * ffn // cut.tp
        yield cut.rows(f"{weight}.{name}_proj.weight", f"{parameter}.linear_fc1.weight", ffn, shape.hidden, offset)
    yield cut.columns(f"{weight}.down_proj.weight", f"{parameter}.linear_fc2.weight", shape.hidden, ffn)
    if shape.architecture.biased:
        yield Piece(
            f"{weight}.up_proj.bias", (cut.share(ffn),), f"{parameter}.linear_fc1.bias", (range(ffn // cut.tp),)
        )
        yield cut.whole(f"{weight}.down_proj.bias", f"{parameter}.linear_fc2.bias", shape.hidden)


def _expert(shape: Shape, ffn: int, cut: _Cutter, weight: str, local: int) -> Iterator[Piece]:
    """Yield the pieces of one expert, whose rows a rank stacks below those of its earlier ones."""
    gate, up, down = (shape.architecture.experts or ExpertLayers()).matrices
    inputs = (gate, up) if shape.gated_mlp else (up,)
    for index, name in enumerate(inputs, start=local * len(inputs)):
        yield cut.rows(f"{weight}.{name}.weight", "mlp.fc1", ffn, shape.hidden, index * ffn // cut.tp)
    yield cut.columns(f"{weight}.{down}.weight", "mlp.fc2", shape.hidden, ffn, local * shape.hidden)


def _feed_forward(shape: Shape, cut: _Cutter, with_experts: bool) -> Iterator[Piece]:
    experts = shape.experts
    if not (experts and with_experts):
        yield from _mlp(shape, shape.ffn, cut, "mlp", "mlp")
        return
    names = shape.architecture.experts or ExpertLayers()
    block = names.block
    yield cut.whole(f"{block}.gate.weight", "mlp.router", experts.count, shape.hidden)
    if names.has_router_bias:
        yield cut.whole("mlp.gate.e_score_correction_bias", "mlp.expert_bias", experts.count)
    local_experts = experts.count // cut.ep
    for local in range(local_experts):
        yield from _expert(shape, experts.ffn, cut, f"{block}.experts.{cut.ep_rank * local_experts + local}", local)
    if experts.shared:
        yield from _mlp(shape, experts.ffn * experts.shared, cut, "mlp.shared_experts", "mlp.shared_experts")


def _norm(shape: Shape, cut: _Cutter, weight: str, parameter: str) -> Iterator[Piece]:
    for kind in ("weight", "bias") if shape.architecture.biased else ("weight",):
        yield cut.whole(f"{weight}.{kind}", f"{parameter}.{kind}", shape.hidden)


def _block(shape: Shape, cut: _Cutter, with_experts: bool) -> Iterator[Piece]:
    norms = {"input_layernorm": "input_layernorm", "post_attention_layernorm": "pre_mlp_layernorm"}
    if shape.architecture.norms == "rms_sandwich":
        norms |= {name: name for name in ("pre_feedforward_layernorm", "post_feedforward_layernorm")}
    for weight, parameter in norms.items():
        yield from _norm(shape, cut, weight, parameter)
    yield from _attention(shape, cut)
    yield from _feed_forward(shape, cut, with_experts)


def _ends(shape: Shape, cut: _Cutter, first: bool, last: bool) -> Iterator[Piece]:
    if first:
        yield cut.rows(EMBEDDING, "embedding.word_embeddings.weight", shape.vocab, shape.hidden)
    if first and shape.learned_positions:
        names = "model.embed_positions.weight", "embedding.position_embeddings.weight"
        yield cut.whole(*names, shape.learned_positions, shape.hidden)
    if not last:
        return
    yield from _norm(shape, cut, "model.norm", "decoder.final_layernorm")
    if shape.scalar_head:
        yield cut.whole(SCORE, "score.weight", 1, shape.hidden)
    elif not (shape.tied_embeddings and first):
        weight = EMBEDDING if shape.tied_embeddings else "lm_head.weight"
        yield cut.rows(weight, "output_layer.weight", shape.vocab, shape.hidden)


@lru_cache(maxsize=2048)
def stage_pieces(
    shape: Shape, layers: range, tp: int, tp_rank: int, ep: int = 1, ep_rank: int = 0
) -> tuple[Piece, ...]:
    cut = _Cutter(tp, tp_rank, ep, ep_rank)
    pieces = list(_ends(shape, cut, first=layers.start == 0, last=layers.stop == shape.layers))
    for local, layer in enumerate(layers):
        pieces += [
            Piece(f"model.layers.{layer}.{p.weight}", p.box, f"decoder.layers.{local}.{p.parameter}", p.local_box)
            for p in _block(shape, cut, shape.layer_kinds[layer].has_experts)
        ]
    return tuple(pieces)


def shard_map(shape: Shape, layout: Layout, device: int) -> tuple[Piece, ...]:
    stage, _, tp_rank = layout.position(device)
    return stage_pieces(shape, layout.layers(stage), layout.tp, tp_rank, layout.ep, layout.rank(device, "ep"))


def weight_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Return every logical tensor of a model, with its size."""
    pieces = stage_pieces(shape, range(shape.layers), 1, 0)
    return {piece.weight: tuple(side.stop for side in piece.box) for piece in pieces}


def _count(pieces: Iterable[Piece]) -> int:
    return sum(box_size(piece.box) for piece in pieces)


@cache
def block_parameters(shape: Shape, tp: int, with_experts: bool) -> int:
    return _count(_block(shape, _Cutter(tp, 0), with_experts))


@lru_cache(maxsize=2**16)
def stage_parameters(shape: Shape, layers: range, tp: int) -> int:
    """Return the parameters on one rank of a stage, counted without listing every layer's pieces."""
    dense = len(layers) - shape.expert_layers(layers)
    ends = _count(_ends(shape, _Cutter(tp, 0), first=layers.start == 0, last=layers.stop == shape.layers))
    return ends + dense * block_parameters(shape, tp, False) + (len(layers) - dense) * block_parameters(shape, tp, True)
