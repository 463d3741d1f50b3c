"""Computes a frozen linear layer together with its LoRA adapters, which are never merged into it.

One of Megatron's linear layers may stack several of Hugging Face's. Their As then share a GEMM, and each B adds its
product in place to its own outputs. With two KV heads, those of `k_proj` are

    q q k v q q k v     a band of width 1 that starts at 2, in each of 2 groups
        ^       ^

The half of an adapter that TP does not cut is on every rank, where it gets only that rank's part of its gradient.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as functional
from megatron.core import tensor_parallel
from torch import Tensor

from realplan.planner.models.lora import Lora
from realplan.planner.program.sharding.shard_map import Piece


class _Band(NamedTuple):
    """Says which results of the stacked As one B reads, and which of the layer's outputs it adds to."""

    ranks: slice
    groups: int
    within_group: slice

    @classmethod
    def of(cls, ranks: slice, rows: Sequence[range]) -> "_Band":
        groups = len({run.start for run in rows} - {run.stop for run in rows})
        return cls(ranks, groups, slice(rows[0].start, rows[0].start + sum(map(len, rows)) // groups))

    def views(self, outputs: Tensor, low: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return its part of each, as [groups, tokens, width], [groups, tokens, rank] and [groups, width, rank]."""
        own = torch.unflatten(outputs, 1, (self.groups, -1))[:, :, self.within_group].transpose(0, 1)
        return own, low[:, self.ranks].expand(self.groups, -1, -1), torch.unflatten(lora_b, 0, (self.groups, -1))


class Adapter(torch.nn.Module):
    """Holds the adapters of one linear layer. `rows` has, for each, the rows of the layer's `weight` that it adapts."""

    def __init__(self, weight: Any, rows: Mapping[str, Sequence[range]], lora: Lora, tp: dist.ProcessGroup) -> None:
        super().__init__()
        self._scale, self._tp, self._bands = lora.scale, tp, []
        self.lora_A = torch.nn.Parameter(weight.new_empty(len(rows) * lora.rank, weight.shape[1]))
        self.lora_B = torch.nn.ParameterDict()
        for index, (target, own) in enumerate(rows.items()):
            if own:
                self.lora_B[target] = weight.new_empty(sum(map(len, own)), lora.rank)
                self._bands.append(_Band.of(slice(index * lora.rank, (index + 1) * lora.rank), own))
        lora_bs: list[torch.nn.Parameter] = list(self.lora_B.values())
        cut, self.replicated = ([self.lora_A], lora_bs) if weight.partition_dim else (lora_bs, [self.lora_A])
        for parameter in cut:
            tensor_parallel.set_tensor_model_parallel_attributes(parameter, True, weight.partition_dim, 1)

    def add_to(self, outputs: Tensor, rows: Tensor, sequence_parallel: bool = False) -> Tensor:
        """Add to the layer's outputs what the adapters make of its input rows.

        Under sequence parallelism those are this rank's tokens, and so only they are kept for the backward pass.
        """
        low = functional.linear(rows, self.lora_A)
        if sequence_parallel:
            low = tensor_parallel.gather_from_sequence_parallel_region(low, group=self._tp)
        result: Tensor = _AddInPlace.apply(outputs, low, self._bands, self._scale, *self.lora_B.values())  # type: ignore[no-untyped-call]
        return result


class _AddInPlace(torch.autograd.Function):
    """Adds each B's product to its band. Left to autograd, each band would cost a copy of the whole gradient."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, low: Tensor, bands: list[_Band], scale: float, *bs: Tensor) -> Tensor:
        for band, lora_b in zip(bands, bs, strict=True):
            own, inputs, weight = band.views(outputs, low, lora_b)
            own.baddbmm_(inputs, weight.mT, alpha=scale)
        context.mark_dirty(outputs)
        context.save_for_backward(low, *bs)
        context.bands, context.scale = bands, scale
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        low, *bs = context.saved_tensors
        of_low, of_bs = torch.zeros_like(low), []
        for band, lora_b in zip(context.bands, bs, strict=True):
            own, inputs, weight = band.views(gradient, low, lora_b)
            of_low[:, band.ranks] = own.bmm(weight).sum(dim=0)
            of_bs.append(own.mT.bmm(inputs).flatten(0, 1).mul_(context.scale))
        return gradient, of_low.mul_(context.scale), None, None, *of_bs


def add_adapters(model: torch.nn.Module, pieces: Sequence[Piece], lora: Lora, tp: dist.ProcessGroup) -> None:
    """Freeze a model, and give its linear layers the adapters that its pieces list."""
    model.requires_grad_(False)
    local_rows = defaultdict(list)
    for piece in pieces:
        local_rows[piece.weight].append(piece.local_box[0])
    layers: dict[str, dict[str, list[range]]] = defaultdict(dict)
    for piece in pieces:
        if piece.parameter.endswith(".adapter.lora_A"):
            module, layer = piece.weight.removesuffix(".lora_A.weight"), piece.parameter.removesuffix(".adapter.lora_A")
            layers[layer][module.rpartition(".")[2]] = local_rows[f"{module}.weight"]
    for layer, rows in layers.items():
        linear = model.get_submodule(layer)
        linear.adapter = Adapter(linear.weight, rows, lora, tp)


def replicated_halves(model: torch.nn.Module) -> Iterator[Any]:
    """Yield the adapters' parameters whose gradients are to be summed over the TP ranks, in one order on all."""
    for module in model.modules():
        if isinstance(module, Adapter):
            yield from module.replicated
