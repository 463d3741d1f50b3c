"""Says which part of which Hugging Face tensor each rank holds, and where in Megatron's or vLLM's parameters.

Loading, saving, reallocation and the planner's byte counts all derive from it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from realplan.planner.models.adapters import adapted_layers, expert_adapter_parameters
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.adapters import adapter_pieces
from realplan.planner.program.sharding.attention import attention_pieces
from realplan.planner.program.sharding.feed_forward import feed_forward_pieces
from realplan.planner.program.sharding.pieces import (
    EMBEDDING,
    Box,
    Cutter,
    Piece,
    box_size,
    layer_norms,
    shifted,
    within,
)
from realplan.planner.program.sharding.recurrent import recurrent_pieces
from realplan.planner.program.sharding.vllm import vllm_pieces
from realplan.planner.spec.layout import Layout

__all__ = ["EMBEDDING", "Box", "Piece", "box_size", "shifted"]

SCORE = "score.weight"


def _norm(shape: Shape, cut: Cutter, weight: str, parameter: str) -> Iterator[Piece]:
    for kind in ("weight", "bias") if shape.architecture.biased else ("weight",):
        yield cut.whole(f"{weight}.{kind}", f"{parameter}.{kind}", shape.hidden)


def _block(shape: Shape, cut: Cutter, kind: LayerKind) -> list[Piece]:
    base = list(_base_block(shape, cut, kind))
    uncut = list(_base_block(shape, Cutter(1, 0, cut.ep), kind)) if shape.lora else []
    return [*base, *adapter_pieces(shape, kind, base, uncut)]


def _base_block(shape: Shape, cut: Cutter, kind: LayerKind) -> Iterator[Piece]:
    for weight, parameter in layer_norms(shape, kind):
        yield from _norm(shape, cut, weight, parameter)
    if attention := shape.attention(kind):
        yield from within("self_attn", "self_attention", attention_pieces(shape, attention, cut))
    if kind.is_recurrent:
        yield from recurrent_pieces(shape, kind, cut)
    yield from feed_forward_pieces(shape, kind, cut)


def _ends(shape: Shape, cut: Cutter, first: bool, last: bool) -> Iterator[Piece]:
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
    cut = Cutter(tp, tp_rank, ep, ep_rank)
    pieces = list(_ends(shape, cut, first=layers.start == 0, last=layers.stop == shape.layers))
    for local, layer in enumerate(layers):
        pieces += within(
            f"model.layers.{layer}", f"decoder.layers.{local}", _block(shape, cut, shape.layer_kinds[layer])
        )
    return tuple(pieces)


def shard_map(shape: Shape, layout: Layout, device: int) -> tuple[Piece, ...]:
    stage, _, tp_rank = layout.position(device)
    if layout.engine == "vllm":
        return vllm_pieces(shape, layout.tp, tp_rank)
    return stage_pieces(shape, layout.layers(stage), layout.tp, tp_rank, layout.ep, layout.rank(device, "ep"))


def weight_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Return every logical tensor of a model, with its size."""
    sizes: dict[str, tuple[int, ...]] = {}
    for piece in stage_pieces(shape, range(shape.layers), 1, 0):
        ends = tuple(side.stop for side in piece.box)
        sizes[piece.weight] = max(ends, sizes.get(piece.weight, ends))
    return sizes


def _count(pieces: Iterable[Piece]) -> int:
    return sum(box_size(piece.box) for piece in pieces)


@cache
def block_parameters(shape: Shape, tp: int, kind: LayerKind) -> int:
    """Return the parameters on one rank of a layer of this kind, with all its experts.

    No rank of ours holds adapters of routed experts, so those have no pieces, and are taken to be cut evenly.
    """
    experts = shape.experts.count if shape.experts and kind.has_experts else 0
    return _count(_block(shape, Cutter(tp, 0), kind)) + experts * expert_adapter_parameters(shape) // tp


class AdaptedGemm(NamedTuple):
    """Describes one of Megatron's linear layers on one rank, with the outputs of each adapter beside it."""

    name: str
    inputs: int
    outputs: tuple[int, ...]


@cache
def block_adapters(shape: Shape, tp: int, kind: LayerKind) -> tuple[AdaptedGemm, ...]:
    """Return the linear layers that have adapters, in a layer of this kind."""
    adapted = {f"{module}.weight" for module in adapted_layers(shape, kind)}
    gemms: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for piece in (piece for piece in _base_block(shape, Cutter(tp, 0), kind) if piece.weight in adapted):
        rows, columns = map(len, piece.box)
        gemms[piece.parameter.split(".")[-2], columns][piece.weight] += rows
    return tuple(AdaptedGemm(*gemm, tuple(outputs.values())) for gemm, outputs in gemms.items())


def stage_adapter_parameters(shape: Shape, layers: range, tp: int) -> int:
    """Return how many of `stage_parameters` are adapters."""
    return stage_parameters(shape, layers, tp) - stage_parameters(shape.with_lora(None), layers, tp)


@lru_cache(maxsize=2**16)
def stage_parameters(shape: Shape, layers: range, tp: int) -> int:
    """Return the parameters on one rank of a stage, counted without listing every layer's pieces."""
    ends = _count(_ends(shape, Cutter(tp, 0), first=layers.start == 0, last=layers.stop == shape.layers))
    return ends + sum(count * block_parameters(shape, tp, kind) for kind, count in shape.kinds_in(layers).items())
