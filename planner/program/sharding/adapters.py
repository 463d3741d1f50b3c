"""Lists one rank's pieces of a layer's LoRA adapters, which are cut as the weights beside them are.

A rank that holds some rows and columns of a weight holds those rows of its B, and those columns of its A. So where TP
cuts the rows every rank has the whole A, and where it cuts the columns the whole B.
"""

from collections.abc import Iterator, Sequence

from realplan.planner.models.adapters import adapted_layers
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import Piece


def adapter_pieces(shape: Shape, kind: LayerKind, base: Sequence[Piece]) -> Iterator[Piece]:
    """Yield the adapters of a block whose other pieces are `base`. Each A and each B is a parameter of its own."""
    if not shape.lora:
        return
    ranks = range(shape.lora.rank)
    for module in adapted_layers(shape, kind):
        offset = 0
        for piece in (piece for piece in base if piece.weight == f"{module}.weight"):
            rows, columns = piece.box
            parameter = f"{piece.parameter.removesuffix('.weight')}.adapters.{module.rpartition('.')[2]}"
            if not offset:
                yield Piece(
                    f"{module}.lora_A.weight", (ranks, columns), f"{parameter}.lora_A", (ranks, range(len(columns)))
                )
            local_rows = range(offset, offset + len(rows))
            yield Piece(f"{module}.lora_B.weight", (rows, ranks), f"{parameter}.lora_B", (local_rows, ranks))
            offset += len(rows)
