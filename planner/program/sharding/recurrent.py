"""Lists one rank's pieces of a recurrent mixer. TP gives a rank whole key heads, each with its value heads.

A convolution's weight is listed as channels by kernel, without the middle axis of length 1 that checkpoints give it.
"""

from collections.abc import Iterable, Iterator, Sequence

from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.parts import Recurrence
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import Cutter, Piece, shifted, within

# Some rows of a checkpoint's tensor.
Rows = tuple[str, range]


def recurrent_pieces(shape: Shape, kind: LayerKind, cut: Cutter) -> Iterator[Piece]:
    assert shape.recurrence
    if kind.mixer == "mamba2":
        return within("mixer", "mixer", _mamba2(shape, shape.recurrence, cut))
    return within("linear_attn", "self_attention", _gated_delta(shape, shape.recurrence, cut))


def _gated_delta(shape: Shape, sizes: Recurrence, cut: Cutter) -> Iterator[Piece]:
    """Yield the pieces of linear attention, whose `in_proj` holds a rank's q, k, v, z, b and a in that order."""
    qkv, heads = (sizes.key_width, sizes.key_width, sizes.value_width), sizes.value_heads
    if shape.architecture.interleaves_recurrent_inputs:
        inputs = [
            *_shares(cut, "in_proj_qkvz.weight", (*qkv, sizes.value_width), groups=sizes.key_heads),
            *_shares(cut, "in_proj_ba.weight", (heads, heads), groups=sizes.key_heads),
        ]
    else:
        tensors = {"qkv": qkv, "z": (sizes.value_width,), "b": (heads,), "a": (heads,)}
        inputs = [rows for name, parts in tensors.items() for rows in _shares(cut, f"in_proj_{name}.weight", parts)]
    yield from _stacked(inputs, "in_proj.weight", shape.hidden)
    yield from _stacked(_shares(cut, "conv1d.weight", qkv), "conv_weight", sizes.conv_kernel)
    for name in ("dt_bias", "A_log"):
        yield cut.rows(name, name, heads)
    yield cut.whole("norm.weight", "norm_weight", sizes.value_dim)
    yield cut.columns("out_proj.weight", "out_proj.weight", shape.hidden, sizes.value_width)


def _mamba2(shape: Shape, sizes: Recurrence, cut: Cutter) -> Iterator[Piece]:
    """Yield the pieces of a state-space layer, whose `in_proj` holds a rank's z, x, B, C and dt in that order."""
    convolved = (sizes.value_width, sizes.key_width, sizes.key_width)
    inputs = _shares(cut, "in_proj.weight", (sizes.value_width, *convolved, sizes.value_heads))
    yield from _stacked(inputs, "in_proj.weight", shape.hidden)
    yield from _stacked(_shares(cut, "conv1d.weight", convolved), "conv1d.weight", sizes.conv_kernel)
    yield from _stacked(_shares(cut, "conv1d.bias", convolved), "conv1d.bias")
    for name in ("dt_bias", "A_log", "D"):
        yield cut.rows(name, name, sizes.value_heads)
    yield cut.rows("norm.weight", "norm.weight", sizes.value_width)
    yield cut.columns("out_proj.weight", "out_proj.weight", shape.hidden, sizes.value_width)


def _shares(cut: Cutter, weight: str, parts: Sequence[int], groups: int = 0) -> Iterator[Rows]:
    """Yield a rank's share of each part of a tensor.

    The parts follow one another or, with `groups`, each group has its rows of every part before the next begins.
    """
    for index, part in enumerate(parts):
        before = sum(parts[:index])
        if not groups:
            yield weight, shifted(cut.share(part), before)
            continue
        for group in cut.share(groups):
            yield weight, shifted(range(part // groups), (group * sum(parts) + before) // groups)


def _stacked(shares: Iterable[Rows], parameter: str, *other_sizes: int) -> Iterator[Piece]:
    offset, others = 0, tuple(map(range, other_sizes))
    for weight, rows in shares:
        yield Piece(weight, (rows, *others), parameter, (range(offset, offset + len(rows)), *others))
        offset += len(rows)
