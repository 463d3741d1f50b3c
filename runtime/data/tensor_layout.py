"""Says where a model's files keep each tensor of the shard map, so that it is read from there and saved there again.

The shard map's `model.layers.0.mlp.experts.3.up_proj.weight` may be the lower half of entry 3 of a file's
`model.language_model.layers.0.mlp.experts.gate_up_proj`.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import Box, shifted, weight_sizes
from realplan.planner.units import GIB

HEAD = "lm_head.weight"
FILE_BYTES = 4 * GIB

Size = tuple[int, ...]
Name = TypeVar("Name")

_PREFIX = re.compile(r"((?:model\.|language_model\.)*)layers\.0\.input_layernorm\.weight")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")


class Place(NamedTuple):
    """Names the stored tensor that holds one of the shard map's, and says where in it."""

    name: str
    # A fused tensor has an entry for each expert, in which the up projection's rows follow the gate's.
    expert: int | None = None
    first_row: int = 0
    is_transposed: bool = False

    @property
    def is_convolution(self) -> bool:
        """Say whether it has an axis of one input channel in the middle, which the shard map leaves out."""
        return self.name.endswith("conv1d.weight")

    def part(self, stored: Any, box: Box) -> Any:
        """Return a box of the shard map's tensor: a view of a stored tensor, or what is read from a file's slice."""
        rows, *columns = (slice(side.start, side.stop) for side in (shifted(box[0], self.first_row), *box[1:]))
        if self.is_transposed:
            return stored[self.expert, *columns, rows].T
        if self.expert is not None:
            return stored[self.expert, rows, *columns]
        return stored[rows, 0, *columns] if self.is_convolution else stored[rows, *columns]


@dataclass(frozen=True)
class TensorLayout:
    """Holds how a model's files name and group its tensors. The defaults are the shard map's own."""

    prefix: str = "model."
    head: str = HEAD
    # Qwen3-VL's fused tensors have each expert's inputs before its outputs.
    experts: Literal["separate", "fused", "transposed"] = "separate"

    @classmethod
    def of(cls, shape: Shape, stored: Mapping[str, Size]) -> "TensorLayout":
        """Recognise the layout from the names and the sizes of the stored tensors."""
        prefix = next((found[1] for found in map(_PREFIX.fullmatch, stored) if found), cls.prefix)
        layout = cls(prefix, inner if (inner := f"language_model.{HEAD}") in stored else HEAD)
        if not shape.experts:
            return layout
        layer = f"{prefix}layers.{shape.layers - 1}.mlp.experts"
        sizes = [stored.get(f"{layer}.{name}", ())[1:] for name in ("gate_up_proj", "down_proj")]
        if sizes == [(shape.hidden, 2 * shape.experts.ffn), (shape.experts.ffn, shape.hidden)]:
            return replace(layout, experts="transposed")
        return replace(layout, experts="fused") if any(sizes) else layout

    def place(self, shape: Shape, weight: str) -> Place:
        if not weight.startswith("model."):
            return Place(self.head if weight == HEAD else weight)
        name, names = self.prefix + weight.removeprefix("model."), shape.architecture.experts
        if self.experts == "separate" or not (shape.experts and names):
            return Place(name)
        name = name.replace(f".{names.block}.", ".mlp.")
        if not (found := _EXPERT.fullmatch(name)):
            return Place(name)
        (block, expert, matrix), (_, up, down) = found.groups(), names.matrices
        fused = f"{block}.down_proj" if matrix == down else f"{block}.gate_up_proj"
        return Place(fused, int(expert), shape.experts.ffn if matrix == up else 0, self.experts == "transposed")

    def sizes(self, shape: Shape) -> dict[str, Size]:
        """Return every stored tensor that the shard map has a part of, with its size."""
        sizes: dict[str, Size] = {}
        for weight, (rows, *columns) in weight_sizes(shape).items():
            place = self.place(shape, weight)
            if place.expert is None:
                sizes[place.name] = (rows, 1, *columns) if place.is_convolution else (rows, *columns)
            else:  # Its last part, which comes last, ends where it does.
                matrix = (place.first_row + rows, *columns)
                sizes[place.name] = (place.expert + 1, *(matrix[::-1] if place.is_transposed else matrix))
        return sizes


def in_files(sizes: Mapping[Name, Size], value_bytes: int, file_bytes: int | None = None) -> Iterator[list[Name]]:
    """Yield the tensors of each file, which is closed once it has `file_bytes`, or else `FILE_BYTES`."""
    names: list[Name] = []
    size_bytes = 0
    for name, size in sizes.items():
        names.append(name)
        size_bytes += math.prod(size) * value_bytes
        if size_bytes >= (file_bytes or FILE_BYTES):
            yield names
            names, size_bytes = [], 0
    if names:
        yield names
