"""Lists one rank's pieces of a model as vLLM holds it, in the layout that its loaders write.

Its parameters have Hugging Face's names, but q, k and v are stacked, as are the gate and up projections. A parameter
with an axis of experts counts as their rows, one expert below the other.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from realplan.planner.models.family import ExpertLayers
from realplan.planner.models.parts import Experts
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import EMBEDDING, Cutter, Piece, layer_norms, shifted, within
from realplan.planner.spec.layout import overlap
from realplan.planner.spec.vllm_rules import padded_vocab

_HEAD = "lm_head.weight"


@lru_cache(maxsize=256)
def vllm_pieces(shape: Shape, tp: int, tp_rank: int) -> tuple[Piece, ...]:
    cut = Cutter(tp, tp_rank)
    pieces = [*_tables(shape, cut), _whole(cut, "model.norm.weight", shape.hidden)]
    for layer, kind in enumerate(shape.layer_kinds):
        block = [_whole(cut, f"{norm}.weight", shape.hidden) for norm, _ in layer_norms(shape, kind)]
        block += within("self_attn", "self_attn", _attention(shape, cut))
        if shape.experts and kind.has_experts:
            names = shape.architecture.experts or ExpertLayers()
            block += within(names.block, names.block, _mixture(shape, shape.experts, names, cut))
        else:
            block += within("mlp", "mlp", _mlp(shape, cut))
        pieces += within(f"model.layers.{layer}", f"model.layers.{layer}", block)
    return tuple(pieces)


def vllm_parameter_sizes(shape: Shape, tp: int, tp_rank: int) -> dict[str, tuple[int, ...]]:
    """Return the size of each of a rank's parameters. The pieces fill them, but for the vocabulary's padding."""
    sizes: dict[str, tuple[int, ...]] = {}
    for piece in vllm_pieces(shape, tp, tp_rank):
        ends = tuple(side.stop for side in piece.local_box)
        sizes[piece.parameter] = max(ends, sizes.get(piece.parameter, ends))
    return sizes | dict.fromkeys(_table_names(shape), (padded_vocab(shape) // tp, shape.hidden))


def _table_names(shape: Shape) -> list[str]:
    return [EMBEDDING] if shape.tied_embeddings else [EMBEDDING, _HEAD]


def _tables(shape: Shape, cut: Cutter) -> Iterator[Piece]:
    """Yield the embedding and the head. The vocabulary is padded before it is cut, so a rank may have none of it."""
    if tokens := overlap(cut.share(padded_vocab(shape)), range(shape.vocab)):
        for name in _table_names(shape):
            yield Piece(name, (tokens, range(shape.hidden)), name, (range(len(tokens)), range(shape.hidden)))


def _attention(shape: Shape, cut: Cutter) -> Iterator[Piece]:
    """Yield a rank's attention. With more ranks than KV heads, neighbours hold the same whole head."""
    parts = min(cut.tp, shape.kv_heads)
    kv_cut, width = Cutter(parts, cut.rank * parts // cut.tp), shape.heads * shape.head_dim
    for kind, columns in {"weight": [shape.hidden], **({"bias": []} if shape.qkv_bias else {})}.items():
        stack = f"qkv_proj.{kind}"
        keys_and_values = (
            kv_cut.rows(f"{it}_proj.{kind}", stack, shape.kv_heads * shape.head_dim, *columns) for it in "kv"
        )
        yield from _stacked([cut.rows(f"q_proj.{kind}", stack, width, *columns), *keys_and_values])
    if shape.qk_norm:
        yield from (_whole(cut, f"{letter}_norm.weight", shape.head_dim) for letter in "qk")
    yield cut.columns("o_proj.weight", "o_proj.weight", shape.hidden, width)


def _mlp(shape: Shape, cut: Cutter) -> Iterator[Piece]:
    names = "gate_proj.weight", "up_proj.weight"
    yield from _stacked(cut.rows(name, "gate_up_proj.weight", shape.ffn, shape.hidden) for name in names)
    yield cut.columns("down_proj.weight", "down_proj.weight", shape.hidden, shape.ffn)


def _mixture(shape: Shape, experts: Experts, names: ExpertLayers, cut: Cutter) -> Iterator[Piece]:
    gate, up, down = names.matrices
    yield _whole(cut, "gate.weight", experts.count, shape.hidden)
    yield from _stacked(
        cut.rows(f"experts.{index}.{name}.weight", "experts.routed_experts.w13_weight", experts.ffn, shape.hidden)
        for index in range(experts.count)
        for name in (gate, up)
    )
    yield from _stacked(
        cut.columns(f"experts.{index}.{down}.weight", "experts.routed_experts.w2_weight", shape.hidden, experts.ffn)
        for index in range(experts.count)
    )


def _whole(cut: Cutter, name: str, *sizes: int) -> Piece:
    return cut.whole(name, name, *sizes)


def _stacked(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Put each piece's rows below those of the one before."""
    offset = 0
    for piece in pieces:
        rows, *others = piece.local_box
        yield replace(piece, local_box=(shifted(rows, offset), *others))
        offset += len(rows)
