"""Defines boxes of logical tensors, and which of them a rank's share of the optimizer's state covers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import Box, Piece, shard_map, shifted
from realplan.planner.spec.layout import Layout, overlap

T = TypeVar("T")

# Each weight has these, in fp32. The weights in a lower precision are the masters, rounded.
KINDS = ("master", "exp_avg", "exp_avg_sq")
BYTES_PER_PARAMETER = 4 * len(KINDS)


class Chunk(NamedTuple):
    """Names a box of a Hugging Face tensor."""

    weight: str
    box: Box

    def __str__(self) -> str:
        return f"{self.weight}[{','.join(f'{side.start}:{side.stop}' for side in self.box)}]"

    @classmethod
    def parse(cls, text: str) -> "Chunk":
        weight, _, sides = text.removesuffix("]").partition("[")
        return cls(weight, tuple(range(*map(int, side.split(":"))) for side in sides.split(",")))

    def slices_of(self, part: Box) -> tuple[slice, ...]:
        """Say where a part of this chunk is, in a tensor that holds the chunk."""
        return tuple(
            slice(p.start - side_of_chunk.start, p.stop - side_of_chunk.start)
            for p, side_of_chunk in zip(part, self.box, strict=True)
        )


class ChunkIndex(Generic[T]):
    """Holds disjoint chunks, each with the file or the device that has it."""

    def __init__(self, entries: Iterable[tuple[Chunk, T]]) -> None:
        self._by_weight: dict[str, list[tuple[Chunk, T]]] = defaultdict(list)
        for chunk, holder in entries:
            self._by_weight[chunk.weight].append((chunk, holder))

    def covering(self, wanted: Chunk) -> Iterator[tuple[T, Chunk, Box]]:
        """Yield each chunk that has a part of the wanted one, with its holder and that part."""
        for chunk, holder in self._by_weight[wanted.weight]:
            if all(common := tuple(map(overlap, chunk.box, wanted.box))):
                yield holder, chunk, common


def rectangles(flat: range, sizes: Sequence[int]) -> Iterator[tuple[range, Box]]:
    """Yield the boxes that a run of a flattened parameter covers.

    Megatron cuts a flattened parameter anywhere. That leaves the end of a row, whole rows, and the start of one.
    """
    if len(sizes) == 1:
        yield flat, (flat,)
        return
    (_, width), start = sizes, flat.start
    while start < flat.stop:
        row, column = divmod(start, width)
        rows = 0 if column else (flat.stop - start) // width
        columns = range(column, min(width, column + flat.stop - start))
        stop = start + (rows * width or len(columns))
        yield range(start, stop), (range(row, row + (rows or 1)), columns)
        start = stop


def chunk_of(piece: Piece, local: Box) -> Chunk:
    """Return the logical place of a part of the piece's local box."""
    sides = zip(local, piece.box, piece.local_box, strict=True)
    return Chunk(piece.weight, tuple(shifted(side, whole.start - held.start) for side, whole, held in sides))


def repeated_pieces(shape: Shape, layout: Layout, device: int) -> set[Piece]:
    """Return the pieces that the first TP rank or the first stage has too, such as norms and tied embeddings."""
    firsts = {layout.group(device, "tp")[0], layout.peer_at_stage(device, 0)} - {device}
    theirs = {(piece.weight, piece.box) for first in firsts for piece in shard_map(shape, layout, first)}
    return {piece for piece in shard_map(shape, layout, device) if (piece.weight, piece.box) in theirs}
