"""Computes a mixture of experts, spread over `ep` replicas and each cut over the TP ranks. No token is dropped."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as functional
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from realplan.planner.models.shape import Shape
from realplan.runtime.data.numerics import RouterSettings
from realplan.runtime.kernels.interface import Routing
from realplan.runtime.model.adapters import Adapter
from realplan.runtime.model.layers import LayerConfig
from realplan.runtime.model.routing import by_sigmoid, by_softmax


class _LocalLinear(torch.nn.Module):
    """Multiplies by this TP rank's part of a weight, and leaves all communication to its caller."""

    def __init__(self, config: LayerConfig, outputs: int, inputs: int, cut_dimension: int) -> None:
        super().__init__()
        self.config = config
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, device=config.place, dtype=config.params_dtype))
        self.adapter: Adapter | None = None
        tensor_parallel.set_tensor_model_parallel_attributes(self.weight, True, cut_dimension, 1)

    def forward(self, rows: Tensor) -> Tensor:
        outputs = functional.linear(rows, self.weight)
        return self.adapter.add_to(outputs, rows) if self.adapter and not self.config.adapters_off else outputs


class SharedExperts(torch.nn.Module):
    """Computes this TP rank's part of the MLP that every token passes, which is summed with the routed experts'."""

    def __init__(self, config: LayerConfig, width: int, is_gated: bool, tp: dist.ProcessGroup) -> None:
        super().__init__()
        self._kernels, self._tp = config.kernels, tp
        hidden, ffn = config.hidden_size, width // tp.size()
        like = torch.empty(0, device=config.place, dtype=config.params_dtype)
        self.linear_fc1 = _LocalLinear(config, 2 * ffn, hidden, cut_dimension=0)
        self.linear_fc2 = _LocalLinear(config, hidden, ffn, cut_dimension=1)
        self.gate = torch.nn.Parameter(like.new_empty(1, hidden)) if is_gated else None

    def forward(self, tokens: Tensor) -> Tensor:
        scales = None
        if self.gate is not None:
            gate = tensor_parallel.copy_to_tensor_model_parallel_region(self.gate, self._tp)
            scales = functional.linear(tokens, gate).float().sigmoid()
        result: Tensor = self.linear_fc2(self._kernels.swiglu(self.linear_fc1(tokens), scales))
        return result


class MixtureOfExperts(torch.nn.Module):
    """Routes tokens to experts.

    Megatron's own layer cannot combine `ep` with `tp` on gloo, nor train under `tp` without sequence parallelism.

    Every TP rank routes all its replica's tokens, through its slice of each expert, and the ranks' results are summed.
    """

    def __init__(
        self, config: LayerConfig, shape: Shape, settings: RouterSettings, layer: int, groups: ProcessGroupCollection
    ) -> None:
        super().__init__()
        experts, family = shape.experts, shape.architecture.experts
        assert experts
        assert family
        self.config, self._experts, self._settings, self._groups = config, experts, settings, groups
        hidden, ffn = config.hidden_size, experts.ffn // groups.tp.size()
        self._local_experts = experts.count // groups.ep.size()
        like = torch.empty(0, device=config.place, dtype=config.params_dtype)
        self.router = torch.nn.Parameter(like.new_empty(experts.count, hidden))
        # One expert's rows follow another's.
        self.fc1 = torch.nn.Parameter(like.new_empty(self._local_experts * 2 * ffn, hidden))
        self.fc2 = torch.nn.Parameter(like.new_empty(self._local_experts * hidden, ffn))
        for dimension, weight in enumerate((self.fc1, self.fc2)):
            tensor_parallel.set_tensor_model_parallel_attributes(weight, True, dimension, 1)
            # Where this is false, DDP sums a gradient only over the replicas that hold the same experts.
            weight.allreduce = groups.ep.size() == 1  # type: ignore[attr-defined]
        # As no parameter, it stays in fp32, and the optimizer, offloading and reallocation pass it by.
        self._bias = None
        if family.has_router_bias:
            values = settings.biases.get(layer, [0.0] * experts.count)
            self._bias = torch.tensor(values, dtype=torch.float32, device=config.place)
        self.shared_experts = None
        if experts.shared:
            self.shared_experts = SharedExperts(config, experts.shared_width, family.gates_shared, groups.tp)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tp = self._groups.tp
        if self.config.sequence_parallel:
            tokens = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=tp)[:, 0]
            combine = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        else:
            tokens = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, tp)[:, 0]
            combine = tensor_parallel.reduce_from_tensor_model_parallel_region
        mix = self._mix_in_fixed_shapes if self.config.has_fixed_shapes else self._mix
        mixed = mix(tokens)
        if self.shared_experts:
            mixed = mixed + self.shared_experts(tokens)[:, None]
        return combine(mixed, group=tp), None

    def _mix(self, tokens: Tensor) -> Tensor:
        """Send each token to its experts only. How many go where is read back to the host."""
        (scales, chosen), top_k = self._route(tokens), self._experts.top_k
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(self._experts.count).index_add_(0, chosen, torch.ones_like(chosen))
        compute = self._compute_on_holders if self._groups.ep.size() > 1 else self._compute
        results = compute(tokens.index_select(0, order // top_k), scales[order, None], counts)
        return results.index_select(0, order.argsort()).view(len(tokens), top_k, -1).sum(dim=1, keepdim=True)

    def _mix_in_fixed_shapes(self, tokens: Tensor) -> Tensor:
        """Give every replica all replicas' tokens, which are equally many, and sum what each one's experts add."""
        ep, kernels = self._groups.ep, self.config.kernels
        pooled = tensor_parallel.gather_from_sequence_parallel_region(tokens, group=ep)
        scales, chosen = self._route(pooled)
        ranked, order = chosen.sort(stable=True)
        experts = torch.arange(
            ep.rank() * self._local_experts, (ep.rank() + 1) * self._local_experts + 1, device=tokens.device
        )
        routing = Routing(order, torch.searchsorted(ranked, experts))
        inner = kernels.swiglu(kernels.routed_linear(pooled, self._by_expert(self.fc1), routing, None), None)
        results = kernels.routed_linear(inner, self._by_expert(self.fc2), routing, scales)
        results = results.unflatten(0, (len(pooled), -1))
        summed: Tensor = tensor_parallel.reduce_scatter_to_sequence_parallel_region(
            results.sum(1, keepdim=True), group=ep
        )
        return summed

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weight and the expert for each token and each of its choices."""
        router = tensor_parallel.copy_to_tensor_model_parallel_region(self.router, self._groups.tp)
        if self._bias is None:
            scales, chosen = by_softmax(tokens, router, self._experts.top_k, self._settings)
        else:
            scales, chosen = by_sigmoid(tokens, router, self._experts.top_k, self._settings, self._bias)
        return scales.flatten(), chosen.flatten()

    def _compute_on_holders(self, rows: Tensor, scales: Tensor, counts: Tensor) -> Tensor:
        ep, arriving = self._groups.ep, torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=ep)
        sent, received = self._traffic(counts, arriving)
        # Rows arrive by sender, and are computed by expert.
        experts = torch.arange(len(counts), device=counts.device) % self._local_experts
        order = experts.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
        # Each step drops the rows of the step before, so that at most two versions exist.
        rows, scales = (tensor_parallel.all_to_all(ep, values, received, sent) for values in (rows, scales))
        rows, scales = (values.index_select(0, order) for values in (rows, scales))
        rows = self._compute(rows, scales, arriving.view(-1, self._local_experts).sum(dim=0))
        rows = rows.index_select(0, order.argsort())
        returned: Tensor = tensor_parallel.all_to_all(ep, rows, sent, received)
        return returned

    def _traffic(self, counts: Tensor, arriving: Tensor) -> list[list[int]]:
        """Return how many rows go to each replica, and how many come from each."""
        return torch.stack([counts, arriving]).view(2, -1, self._local_experts).sum(dim=2).tolist()

    def _compute(self, rows: Tensor, scales: Tensor, counts: Tensor) -> Tensor:
        """Apply this rank's experts.

        The rows are in the order of this rank's experts, and `counts` says how many each has.
        """
        kernels = self.config.kernels
        inner = kernels.swiglu(kernels.grouped_linear(rows, self._by_expert(self.fc1), counts), scales)
        return kernels.grouped_linear(inner, self._by_expert(self.fc2), counts)

    def _by_expert(self, stacked: Tensor) -> Tensor:
        """Return [this rank's experts, outputs, inputs]. Were it made earlier, its gradient would be freed later."""
        return stacked.view(self._local_experts, -1, stacked.shape[1])
