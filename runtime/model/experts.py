"""A mixture of experts, spread over `ep` replicas and each cut over the TP ranks. No token is dropped."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as functional
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from realplan.planner.spec.shape import Experts
from realplan.runtime.model.layers import swiglu

_GROUPED_KERNEL_ALIGNMENT_BYTES = 16


class MixtureOfExperts(torch.nn.Module):
    """Megatron's own layer cannot combine `ep` with `tp` on gloo, nor train under `tp` without sequence parallelism.

    Every TP rank routes all its replica's tokens, through its slice of each expert, and the ranks' results are summed.
    """

    def __init__(
        self, config: TransformerConfig, experts: Experts, normalises: bool, groups: ProcessGroupCollection
    ) -> None:
        super().__init__()
        self.config, self._experts, self._normalises, self._groups = config, experts, normalises, groups
        hidden, ffn = config.hidden_size, experts.ffn // groups.tp.size()
        self._own = experts.count // groups.ep.size()
        like = torch.empty(0, device=torch.cuda.current_device(), dtype=config.params_dtype)
        self.router = torch.nn.Parameter(like.new_empty(experts.count, hidden))
        # One expert's rows follow another's.
        self.fc1 = torch.nn.Parameter(like.new_empty(self._own * 2 * ffn, hidden))
        self.fc2 = torch.nn.Parameter(like.new_empty(self._own * hidden, ffn))
        for dimension, weight in enumerate((self.fc1, self.fc2)):
            tensor_parallel.set_tensor_model_parallel_attributes(weight, True, dimension, 1)
            # Where this is false, DDP sums a gradient only over the replicas that hold the same experts.
            weight.allreduce = groups.ep.size() == 1  # type: ignore[attr-defined]

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tp, top_k = self._groups.tp, self._experts.top_k
        if self.config.sequence_parallel:
            tokens = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=tp)[:, 0]
            combine = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        else:
            tokens = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, tp)[:, 0]
            combine = tensor_parallel.reduce_from_tensor_model_parallel_region
        scales, chosen = self._route(tokens)
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(self._experts.count).index_add_(0, chosen, torch.ones_like(chosen))
        compute = self._compute_on_holders if self._groups.ep.size() > 1 else self._compute
        results = compute(tokens.index_select(0, order // top_k), scales[order, None], counts)
        summed = results.index_select(0, order.argsort()).unflatten(0, (-1, top_k)).sum(dim=1, keepdim=True)
        return combine(summed, group=tp), None

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """For each token and each of its choices, the weight and the expert."""
        router = tensor_parallel.copy_to_tensor_model_parallel_region(self.router, self._groups.tp)
        scales, chosen = functional.linear(tokens, router).float().softmax(dim=1).topk(self._experts.top_k)
        return (scales / scales.sum(dim=1, keepdim=True) if self._normalises else scales).flatten(), chosen.flatten()

    def _compute_on_holders(self, rows: Tensor, scales: Tensor, counts: Tensor) -> Tensor:
        ep, arriving = self._groups.ep, torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=ep)
        sent, received = torch.stack([counts, arriving]).view(2, -1, self._own).sum(dim=2).tolist()
        # Rows arrive by sender, and are computed by expert.
        experts = torch.arange(len(counts), device=counts.device) % self._own
        order = experts.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
        rows, scales = (
            tensor_parallel.all_to_all(ep, x, received, sent).index_select(0, order) for x in (rows, scales)
        )
        results = self._compute(rows, scales, arriving.view(-1, self._own).sum(dim=0))
        returned: Tensor = tensor_parallel.all_to_all(ep, results.index_select(0, order.argsort()), sent, received)
        return returned

    def _compute(self, rows: Tensor, scales: Tensor, counts: Tensor) -> Tensor:
        """The rows are in the order of this rank's experts, and `counts` says how many each has."""
        return _grouped_linear(swiglu(_grouped_linear(rows, self.fc1, counts), scales), self.fc2, counts)


def _grouped_linear(rows: Tensor, stacked: Tensor, counts: Tensor) -> Tensor:
    weights = stacked.view(len(counts), -1, stacked.shape[1])
    is_aligned = all(side * stacked.itemsize % _GROUPED_KERNEL_ALIGNMENT_BYTES == 0 for side in weights.shape[1:])
    if is_aligned and not (rows.is_cuda and rows.dtype == torch.float32):
        return functional.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return torch.cat(list(map(functional.linear, rows.split(counts.tolist()), weights)))
