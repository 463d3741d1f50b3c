"""Lists one rank's pieces of a layer's attention."""

from collections.abc import Iterator

from realplan.planner.models.parts import Attention, Indexer, LatentAttention
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import Cutter, Piece, shifted, within
from realplan.planner.spec.layout import overlap


def attention_pieces(shape: Shape, attention: Attention, cut: Cutter) -> Iterator[Piece]:
    family = shape.architecture
    if attention.latent:
        yield from _latent_projections(shape, attention.latent, cut)
    else:
        yield from _qkv(attention, cut, "weight", range(shape.hidden))
    if attention.latent and attention.indexer:
        yield from within("indexer", "indexer", _indexer(shape, attention.latent, attention.indexer, cut))
    if shape.qkv_bias:
        yield from _qkv(attention, cut, "bias")
    if shape.qk_norm:
        for letter, heads in (("q", attention.heads), ("k", attention.kv_heads)):
            width = attention.head_dim * (heads if family.qk_norm_spans_heads else 1)
            yield cut.whole(f"{letter}_norm.weight", f"{letter}_layernorm.weight", width)
    if family.attention_sinks:
        yield cut.rows("sinks", "core_attention.softmax_offset", attention.heads)
    yield cut.columns("o_proj.weight", "linear_proj.weight", shape.hidden, attention.heads * attention.value_dim)
    if family.biased or family.output_bias:
        yield cut.whole("o_proj.bias", "linear_proj.bias", shape.hidden)


def _qkv(attention: Attention, cut: Cutter, kind: str, *other_sides: range) -> Iterator[Piece]:
    """Yield a rank's pieces of the stack of q, k and v, which Megatron cuts evenly, through a head if need be."""
    mine, start = cut.share(attention.qkv_width), 0
    for letter, rows in _stack(attention):
        if stacked := overlap(range(start, start + len(rows)), mine):
            box = (shifted(stacked, rows.start - start), *other_sides)
            local_box = (shifted(stacked, -mine.start), *other_sides)
            yield Piece(f"{letter}_proj.{kind}", box, f"linear_qkv.{kind}", local_box)
        start += len(rows)


def _stack(attention: Attention) -> Iterator[tuple[str, range]]:
    """Yield the rows of each projection in Megatron's order: for each KV head, its queries, k and v.

    A query's gate follows it in `q_proj`.
    """
    heads = {"q": attention.heads // attention.kv_heads * (1 + attention.is_gated), "k": 1, "v": 1}
    for group in range(attention.kv_heads):
        for letter in "qk" if attention.keys_are_values else "qkv":
            height = heads[letter] * attention.head_dim
            yield letter, range(group * height, (group + 1) * height)


def _latent_projections(shape: Shape, latent: LatentAttention, cut: Cutter) -> Iterator[Piece]:
    kv_width = shape.head_dim - latent.rope_dim + latent.value_dim
    for kind, down, rank, extra, width in (
        ("q", "q_a_proj", latent.query_rank, 0, shape.head_dim),
        ("kv", "kv_a_proj_with_mqa", latent.kv_rank, latent.rope_dim, kv_width),
    ):
        if not rank:
            yield cut.rows("q_proj.weight", "linear_q_proj.weight", shape.heads * width, shape.hidden)
            continue
        yield cut.whole(f"{down}.weight", f"linear_{kind}_down_proj.weight", rank + extra, shape.hidden)
        yield cut.whole(f"{kind}_a_layernorm.weight", f"{kind}_layernorm.weight", rank)
        yield cut.rows(f"{kind}_b_proj.weight", f"linear_{kind}_up_proj.weight", shape.heads * width, rank)


def _indexer(shape: Shape, latent: LatentAttention, indexer: Indexer, cut: Cutter) -> Iterator[Piece]:
    """Yield the whole indexer, since every rank needs the same picks."""
    yield cut.whole("wq_b.weight", "linear_wq_b.weight", indexer.heads * indexer.head_dim, latent.query_rank)
    yield cut.whole("wk.weight", "linear_wk.weight", indexer.head_dim, shape.hidden)
    yield cut.whole("weights_proj.weight", "linear_weights_proj.weight", indexer.heads, shape.hidden)
    for name in ("k_norm.weight", "k_norm.bias"):
        yield cut.whole(name, name, indexer.head_dim)
