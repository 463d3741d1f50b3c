"""Holds every reach into Megatron Core's internals, and what it needs to run on a CPU. Only workers import it."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel, utils
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import DistributedOptimizer, clip_grads
from megatron.core.optimizer import optimizer as base_optimizers
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from torch.overrides import TorchFunctionMode

from realplan.planner.spec.placement import Options

_MOMENTS = ("exp_avg", "exp_avg_sq")


def prepare_megatron(is_cpu: bool) -> None:
    """Patch Megatron for the rest of this process's life."""
    # Dropout is 0, so there is no random state to fork or to replay.
    tensor_parallel.get_cuda_rng_tracker().fork = nullcontext
    tensor_parallel.random._get_all_rng_states = tuple
    tensor_parallel.random._set_all_rng_states = lambda: None
    parallel_state._set_global_memory_buffer()
    # It warns once for each layer whose MLP is not its own.
    logging.getLogger("megatron.core.transformer.transformer_layer").setLevel(logging.ERROR)
    if clip_grads.multi_tensor_scale_impl is utils.local_multi_tensor_scale:
        clip_grads.multi_tensor_scale_impl, clip_grads.l2_norm_impl = _scale_in_place, _norm_on_device
    if is_cpu:
        let_stand_for_cuda("cpu")
        _use_gloo_in_place()


def _scale_in_place(chunk_size: int, overflow: torch.Tensor, tensors: list[list[torch.Tensor]], factor: float) -> None:
    """Clip gradients in place. Without Transformer Engine, Megatron does it through a copy of each."""
    torch._foreach_mul_(tensors[0], factor)


def _norm_on_device(chunk_size: int, overflow: torch.Tensor, tensors: list[list[torch.Tensor]], each: bool) -> Any:
    """Return the gradients' norm. Without Transformer Engine, Megatron makes the CPU wait for each one's."""
    return torch.nn.utils.get_total_norm(tensors[0])[None], None


def let_stand_for_cuda(place: str) -> None:
    """Send all that Megatron would put on a GPU to another kind of device.

    Only Megatron's modules get an altered `torch`, because the user's code shares this process. With `torch.tensor`
    replaced for all, `with torch.device("meta")` misses it, and transformers then leaves buffers uninitialised.
    """

    def create(factory: str, *args: Any, **keywords: Any) -> Any:
        if keywords.get("device") == "cuda":
            keywords["device"] = place
        return getattr(torch, factory)(*args, **keywords)

    cuda = _altered(torch.cuda, current_device=lambda: place, synchronize=lambda device=None: None)
    altered = _altered(torch, cuda=cuda, **{name: partial(create, name) for name in ("zeros", "ones", "tensor")})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = altered
    DistributedOptimizer.__init__ = _with_cuda_types(DistributedOptimizer.__init__)
    base_optimizers.clip_grad_by_total_norm_fp32 = _with_cuda_types(clip_grads.clip_grad_by_total_norm_fp32)


def _altered(module: ModuleType, **replacements: Any) -> ModuleType:
    """Return a view of a module in which some names mean something else."""
    view = ModuleType(module.__name__)
    vars(view).update(replacements, __getattr__=partial(getattr, module))
    return view


class _CudaTypes(TorchFunctionMode):
    """Makes `Tensor.type()` name CUDA's types in this thread. Megatron's optimizer accepts no others."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_name = function is torch.Tensor.type and isinstance(result, str)
        return f"torch.cuda.{result.rpartition('.')[2]}" if is_name else result


def _with_cuda_types(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        with _CudaTypes():
            return function(*args, **keywords)

    return call


def _use_gloo_in_place() -> None:
    """Make DDP's collectives work in place, as NCCL's do. gloo's versions copy the whole buffer."""
    param_and_grad_buffer.dist_reduce_scatter_func = _reduce_in_place
    param_and_grad_buffer.dist_all_gather_func = _gather_in_place
    param_and_grad_buffer._coalescing_manager = lambda *args, **keywords: nullcontext()


def _reduce_in_place(shard: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup, **options: Any) -> None:
    dist.all_reduce(whole, group=group, **options)


def _gather_in_place(whole: torch.Tensor, shard: torch.Tensor, group: dist.ProcessGroup, **options: Any) -> None:
    for rank, part in enumerate(whole.chunk(group.size())):
        dist.broadcast(part, group=group, group_src=rank, **options)


def reduce_scatter(whole: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Reduce-scatter a buffer in place, as DDP does."""
    param_and_grad_buffer.dist_reduce_scatter_func(whole.chunk(group.size())[group.rank()], whole, group=group)


def all_gather(whole: torch.Tensor, group: dist.ProcessGroup) -> None:
    """All-gather a buffer in place, as DDP does."""
    param_and_grad_buffer.dist_all_gather_func(whole, whole.chunk(group.size())[group.rank()], group=group)


@contextmanager
def as_global_groups(groups: ProcessGroupCollection) -> Iterator[None]:
    """Make these groups Megatron's global ones within the block.

    Some of Megatron ignores the groups that it is given, as attention does with fewer KV heads than TP ranks.
    """
    with mock.patch.multiple(parallel_state, **_globals_of(groups)):
        yield
    # Sequence parallelism's scratch tensor would otherwise outlive the call, and the plan does not count it.
    parallel_state.get_global_memory_buffer().buffer.clear()


def switch_global_groups(groups: ProcessGroupCollection) -> None:
    """Change the global groups within `as_global_groups`, which restores them.

    This is cheap enough for every task, and keeps the scratch tensor.
    """
    vars(parallel_state).update(_globals_of(groups))


def _globals_of(groups: ProcessGroupCollection) -> dict[str, Any]:
    return {
        "_TENSOR_MODEL_PARALLEL_GROUP": groups.tp,
        "_PIPELINE_MODEL_PARALLEL_GROUP": groups.pp,
        "_DATA_PARALLEL_GROUP": groups.dp,
        "_DATA_PARALLEL_GROUP_WITH_CP": groups.dp_cp,
        "_CONTEXT_PARALLEL_GROUP": groups.cp,
    }


@contextmanager
def without_world_gather() -> Iterator[None]:
    """Let some of the world's ranks build an optimizer without the others.

    Megatron gathers parameter groups from the whole world, which would hang. The result only aligns its own
    checkpoints, so each rank can answer for itself.
    """

    def answer_alone(gathered: list[Any], value: Any) -> None:
        gathered[:] = [value] * len(gathered)

    with mock.patch.object(dist, "all_gather_object", answer_alone):
        yield


def mark_sharded_weights(model: torch.nn.Module) -> None:
    """Mark the weights that TP cuts, without which the gradient norm counts only the first TP rank.

    Megatron sets these marks while it initialises weights, which we skip.
    """
    for module in model.modules():
        is_sharded = isinstance(module, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding)
        if is_sharded and isinstance(module.weight, torch.Tensor):
            dimension = 1 if isinstance(module, RowParallelLinear) else 0
            tensor_parallel.set_tensor_model_parallel_attributes(module.weight, True, dimension, 1)


def tie_across_stages(weight: Any, is_head: bool, ends: dist.ProcessGroup) -> None:
    """Mark one end of an embedding that the first and the last stage share.

    Megatron tells the ends by their rank in the pp group, which a reversed layout swaps.
    """
    # DDP then cuts both among the replicas alike, and the gradient norm counts only one.
    weight.shared_embedding, weight.shared = True, is_head
    # NCCL allocates at a group's first use, which would otherwise come when a training step has filled the memory.
    dist.all_reduce(weight.new_zeros(1), group=ends)


def apply_options(model: Any, options: Options) -> None:
    """Switch a model to a call's sequence parallelism and recomputation.

    Megatron fixes these when it builds a model, but they differ among the calls that share one copy. Selective
    recomputation needs no switch: attention always computes its scores again in the backward pass.
    """
    config, parallel = model.config, options.sequence_parallel
    config.sequence_parallel = parallel
    config.recompute_granularity = "full" if options.recompute == "full" else None
    config.recompute_method, config.recompute_num_layers = "uniform", 1
    for module in model.modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            module.sequence_parallel = parallel
        if isinstance(module, ColumnParallelLinear):
            module.allreduce_dgrad = config.tensor_model_parallel_size > 1 and not parallel


def gradient_buffers(wrapped: Any) -> list[torch.Tensor]:
    return [buffer.grad_data for buffer in (*wrapped.buffers, *wrapped.expert_parallel_buffers)]


def use_fused_step(optimizer: Any) -> None:
    """Fuse the step of torch's AdamW, Megatron's choice without Transformer Engine. Unfused, it copies its state."""
    for part in optimizer.chained_optimizers:
        if isinstance(part.optimizer, torch.optim.AdamW):
            for group in part.optimizer.param_groups:
                group["fused"] = True


def _optimizer_parts(optimizer: Any) -> list[Any]:
    """Return the optimizers that Megatron chains: experts have a separate one."""
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def create_moments(optimizer: Any, updates: int) -> None:
    """Give every master weight moments of zero, and set the count of steps to `updates`."""
    for part in _optimizer_parts(optimizer):
        counts_by_tensor = isinstance(part.optimizer, torch.optim.AdamW)
        for group in part.optimizer.param_groups:
            if not counts_by_tensor:  # Transformer Engine and Apex count by group.
                group["step"] = updates
            for master in group["params"]:
                state = part.optimizer.state[master] = {moment: torch.zeros_like(master) for moment in _MOMENTS}
                if counts_by_tensor:
                    state["step"] = torch.tensor(float(updates), device=master.device)


def optimizer_tensors(optimizer: Any) -> list[torch.Tensor]:
    """Return the master weights and moments. In fp32 the model's weights are their own masters."""
    tensors = []
    for part in _optimizer_parts(optimizer):
        tensors += [master for group in part.shard_fp32_from_float16_groups for master in group]
        tensors += [state[key] for state in part.optimizer.state.values() for key in _MOMENTS]
    return tensors


def optimizer_shards(optimizer: Any) -> Iterator[tuple[torch.Tensor, range, list[torch.Tensor]]]:
    for part in _optimizer_parts(optimizer):
        for parameter in part.model_param_group_index_map:
            flat = part._get_model_param_range_map(parameter)["param"]
            state = part._get_main_param_and_optimizer_states(parameter)
            yield parameter, range(flat.start, flat.end), [state[key] for key in ("param", *_MOMENTS)]


def copy_masters_to_weights(optimizer: Any) -> None:
    for part in _optimizer_parts(optimizer):
        part._copy_main_params_to_model_params()


@contextmanager
def refusing_infinite_norm(optimizer: Any, on_finite: Callable[[], None]) -> Iterator[None]:
    """Make a step raise FloatingPointError before it applies a gradient whose norm is not finite.

    Otherwise `on_finite` is called, when all ranks know the norm and none has changed a weight or a moment.
    """
    measure = optimizer.get_grad_norm

    def finite_norm() -> Any:
        if not math.isfinite(norm := measure()):
            raise FloatingPointError("gradient")
        on_finite()
        return norm

    with mock.patch.object(optimizer, "get_grad_norm", finite_norm):
        yield
