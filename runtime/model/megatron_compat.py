"""Every reach into Megatron Core's internals, and what it needs to run on a CPU. For worker processes only."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel, utils
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import clip_grads
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

from realplan.planner.spec.placement import Options


def prepare_megatron(is_cpu: bool) -> None:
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
    """Without Transformer Engine, Megatron clips each gradient through a copy of it."""
    torch._foreach_mul_(tensors[0], factor)


def _norm_on_device(chunk_size: int, overflow: torch.Tensor, tensors: list[list[torch.Tensor]], each: bool) -> Any:
    """Without Transformer Engine, Megatron waits for each gradient's norm on the host."""
    return torch.nn.utils.get_total_norm(tensors[0])[None], None


def let_stand_for_cuda(place: str) -> None:
    """Send all that Megatron would put on a GPU to another kind of device."""

    def redirected(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def create(*args: Any, **keywords: Any) -> torch.Tensor:
            return factory(*args, **(keywords | {"device": place} if keywords.get("device") == "cuda" else keywords))

        return create

    real_type = torch.Tensor.type

    def cuda_type(tensor: torch.Tensor, *args: Any, **keywords: Any) -> Any:
        result = real_type(tensor, *args, **keywords)
        return f"torch.cuda.{result.rpartition('.')[2]}" if isinstance(result, str) else result

    replacements = [
        (torch.cuda, "current_device", lambda: place),
        (torch.cuda, "synchronize", lambda device=None: None),
        (torch.Tensor, "cuda", lambda tensor: tensor.to(place)),
        (torch.Tensor, "type", cuda_type),
        *((torch, name, redirected(getattr(torch, name))) for name in ("zeros", "ones", "tensor")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)


def _use_gloo_in_place() -> None:
    """gloo's own versions of DDP's collectives copy the whole buffer, and NCCL's work in place."""
    param_and_grad_buffer.dist_reduce_scatter_func = _reduce_in_place
    param_and_grad_buffer.dist_all_gather_func = _gather_in_place
    param_and_grad_buffer._coalescing_manager = lambda *args, **keywords: nullcontext()


def _reduce_in_place(share: torch.Tensor, whole: torch.Tensor, group: dist.ProcessGroup, **options: Any) -> None:
    dist.all_reduce(whole, group=group, **options)


def _gather_in_place(whole: torch.Tensor, share: torch.Tensor, group: dist.ProcessGroup, **options: Any) -> None:
    for rank, part in enumerate(whole.chunk(group.size())):
        dist.broadcast(part, group=group, group_src=rank, **options)


def reduce_scatter(whole: torch.Tensor, group: dist.ProcessGroup) -> None:
    """As DDP does it."""
    param_and_grad_buffer.dist_reduce_scatter_func(whole.chunk(group.size())[group.rank()], whole, group=group)


def all_gather(whole: torch.Tensor, group: dist.ProcessGroup) -> None:
    """As DDP does it."""
    param_and_grad_buffer.dist_all_gather_func(whole, whole.chunk(group.size())[group.rank()], group=group)


@contextmanager
def as_global_groups(groups: ProcessGroupCollection) -> Iterator[None]:
    """Some of Megatron ignores the groups that it is given, as attention does with fewer KV heads than TP ranks."""
    with mock.patch.multiple(parallel_state, **_globals_of(groups)):
        yield
    # Sequence parallelism's scratch tensor would otherwise outlive the call, and the plan does not count it.
    parallel_state.get_global_memory_buffer().buffer.clear()


def switch_global_groups(groups: ProcessGroupCollection) -> None:
    """Within `as_global_groups`, which restores them. This is cheap enough for every task, and keeps the scratch."""
    vars(parallel_state).update(_globals_of(groups))


def _globals_of(groups: ProcessGroupCollection) -> dict[str, Any]:
    return {
        "_TENSOR_MODEL_PARALLEL_GROUP": groups.tp,
        "_PIPELINE_MODEL_PARALLEL_GROUP": groups.pp,
        "_DATA_PARALLEL_GROUP": groups.dp,
        "_DATA_PARALLEL_GROUP_WITH_CP": groups.dp,
        "_CONTEXT_PARALLEL_GROUP": groups.cp,
    }


@contextmanager
def without_world_gather() -> Iterator[None]:
    """Building an optimizer gathers parameter groups from the whole world, which hangs when a subset builds one.

    The result only aligns Megatron's own checkpoints, so each rank can answer for itself.
    """

    def gather_own(gathered: list[Any], own: Any) -> None:
        gathered[:] = [own] * len(gathered)

    with mock.patch.object(torch.distributed, "all_gather_object", gather_own):
        yield


def mark_sharded_weights(model: torch.nn.Module) -> None:
    """Skipping initialisation also skips these marks, and the gradient norm then counts only the first TP rank."""
    for module in model.modules():
        is_sharded = isinstance(module, ColumnParallelLinear | RowParallelLinear | VocabParallelEmbedding)
        if is_sharded and isinstance(module.weight, torch.Tensor):
            dimension = 1 if isinstance(module, RowParallelLinear) else 0
            tensor_parallel.set_tensor_model_parallel_attributes(module.weight, True, dimension, 1)


def tie_across_stages(weight: Any, is_head: bool, ends: dist.ProcessGroup) -> None:
    """Megatron tells the two ends of a tied embedding by their rank in the pp group, which a reversed layout swaps."""
    # DDP then cuts both among the replicas alike, and the gradient norm counts only one.
    weight.shared_embedding, weight.shared = True, is_head
    # NCCL allocates at a group's first use, which would otherwise come when a training step has filled the memory.
    dist.all_reduce(weight.new_zeros(1), group=ends)


def apply_options(model: Any, options: Options) -> None:
    """Megatron fixes these when it builds a model, but calls that share one copy each have their own.

    Selective recomputation needs no switch: attention always computes its scores again in the backward pass.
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
    """Without Transformer Engine, Megatron takes torch's AdamW, whose unfused step copies the whole state."""
    for part in optimizer.chained_optimizers:
        if isinstance(part.optimizer, torch.optim.AdamW):
            for group in part.optimizer.param_groups:
                group["fused"] = True


def optimizer_parts(optimizer: Any) -> list[Any]:
    """Experts have an optimizer of their own."""
    return [part for part in optimizer.chained_optimizers if not part.is_stub_optimizer]


def optimizer_tensors(optimizer: Any) -> list[torch.Tensor]:
    """Master weights and moments. In fp32 the model's weights are their own masters."""
    tensors = []
    for part in optimizer_parts(optimizer):
        tensors += [master for group in part.shard_fp32_from_float16_groups for master in group]
        tensors += [state[key] for state in part.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    return tensors


def optimizer_shares(
    optimizer: Any, moments: Sequence[str]
) -> Iterator[tuple[torch.Tensor, range, list[torch.Tensor]]]:
    """Each parameter of which this rank updates a run of values, with that run, and its master and moments."""
    for part in optimizer_parts(optimizer):
        for parameter in part.model_param_group_index_map:
            flat = part._get_model_param_range_map(parameter)["param"]
            state = part._get_main_param_and_optimizer_states(parameter)
            yield parameter, range(flat.start, flat.end), [state[key] for key in ("param", *moments)]


def copy_masters_to_weights(optimizer: Any) -> None:
    for part in optimizer_parts(optimizer):
        part._copy_main_params_to_model_params()


@contextmanager
def refusing_infinite_norm(optimizer: Any) -> Iterator[None]:
    """A step then raises FloatingPointError between measuring the gradient and applying it."""
    measure = optimizer.get_grad_norm

    def finite_norm() -> Any:
        if not math.isfinite(norm := measure()):
            raise FloatingPointError("gradient")
        return norm

    with mock.patch.object(optimizer, "get_grad_norm", finite_norm):
        yield
