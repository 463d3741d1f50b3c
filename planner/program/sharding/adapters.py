"""Lists one rank's pieces of a layer's LoRA adapters, which are cut as the weights beside them are.

A rank that holds some rows and columns of a weight holds those rows of its B, and those columns of its A. So where TP
cuts the rows every rank has the whole A, even one that has no row, and where it cuts the columns the whole B.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from realplan.planner.models.adapters import adapted_layers
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import Piece, shifted


def adapter_pieces(shape: Shape, kind: LayerKind, base: Sequence[Piece], uncut: Sequence[Piece]) -> Iterator[Piece]:
    """Yield the adapters of a block whose other pieces are `base` on this rank, and `uncut` without TP.

    Weights that Megatron stacks, as it does q, k and v, have their As stacked too. Each B is a parameter of its own.
    """
    if not shape.lora:
        return
    ranks, stacked = range(shape.lora.rank), Counter[str]()
    for module in adapted_layers(shape, kind):
        held = [piece for piece in base if piece.weight == f"{module}.weight"]
        first = next(piece for piece in held or uncut if piece.weight == f"{module}.weight")
        adapter, columns = f"{first.parameter.removesuffix('.weight')}.adapter", first.box[1]
        local_box = shifted(ranks, stacked[adapter]), range(len(columns))
        yield Piece(f"{module}.lora_A.weight", (ranks, columns), f"{adapter}.lora_A", local_box)
        stacked[adapter] += len(ranks)
        parameter, offset = f"{adapter}.lora_B.{module.rpartition('.')[2]}", 0
        for rows, _ in (piece.box for piece in held):
            yield Piece(f"{module}.lora_B.weight", (rows, ranks), parameter, (range(offset, offset + len(rows)), ranks))
            offset += len(rows)
