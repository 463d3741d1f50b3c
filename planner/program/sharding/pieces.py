"""Cuts a tensor into the box that one rank holds, and says where that lies in the rank's parameter."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape

Box = tuple[range, ...]

EMBEDDING = "model.embed_tokens.weight"

# A layer has the first few of one list of norms.
_NORMS = (("input_layernorm", "input_layernorm"), ("post_attention_layernorm", "pre_mlp_layernorm"))
_SANDWICH_NORMS = (
    ("input_layernorm", "input_layernorm"),
    ("post_attention_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "pre_mlp_layernorm"),
    ("post_feedforward_layernorm", "post_mlp_layernorm"),
    ("post_feedforward_layernorm_1", "mlp.post_shared_layernorm"),
    ("pre_feedforward_layernorm_2", "mlp.pre_routed_layernorm"),
    ("post_feedforward_layernorm_2", "mlp.post_routed_layernorm"),
)


@dataclass(frozen=True)
class Piece:
    """Says that `box` of the logical tensor `weight` is `local_box` of the rank's `parameter`."""

    weight: str
    box: Box
    parameter: str
    local_box: Box

    @property
    def is_adapter(self) -> bool:
        """Say whether this is of a LoRA adapter. A model that has adapters trains nothing else."""
        return self.weight.endswith((".lora_A.weight", ".lora_B.weight"))


def box_size(box: Box) -> int:
    return math.prod(len(side) for side in box)


def shifted(side: range, offset: int) -> range:
    return range(side.start + offset, side.stop + offset)


def layer_norms(shape: Shape, kind: LayerKind) -> tuple[tuple[str, str], ...]:
    """Return each norm of a layer, by its names in checkpoints and in Megatron."""
    return (_SANDWICH_NORMS if kind.norms == "rms_sandwich" else _NORMS)[: shape.norms_in(kind)]


def within(weight: str, parameter: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Put the names of a module, in checkpoints and in the engine, before those of its pieces."""
    for piece in pieces:
        yield Piece(f"{weight}.{piece.weight}", piece.box, f"{parameter}.{piece.parameter}", piece.local_box)


@dataclass(frozen=True)
class Cutter:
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

    def rows(self, weight: str, parameter: str, rows: int, *other_sizes: int, offset: int = 0, start: int = 0) -> Piece:
        """Return this rank's share of the `rows` that begin at `start`, which it keeps from its row `offset`."""
        mine, others = self.share(rows), tuple(map(range, other_sizes))
        return Piece(weight, (shifted(mine, start), *others), parameter, (range(offset, offset + len(mine)), *others))

    def columns(self, weight: str, parameter: str, rows: int, columns: int, offset: int = 0) -> Piece:
        mine = self.share(columns)
        return Piece(weight, (range(rows), mine), parameter, (range(offset, offset + rows), range(len(mine))))
