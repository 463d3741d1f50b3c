"""Megatron's DDP and distributed optimizer around a model."""

from collections.abc import Callable

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from realplan.planner.spec.job import Training
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.gpt import ModelShard


class Optimizer:
    def __init__(self, model: ModelShard, training: Training, load_weights: Callable[[], None]) -> None:
        """DDP moves the weights into its buffer, and the optimizer copies them, so they load between the two."""
        self._model, self._weight_decay = model, training.weight_decay
        for parameter in model.parameters():
            parameter.data = parameter.new_zeros(()).expand_as(parameter)  # Never hold the weights twice.
        settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        config = OptimizerConfig(
            lr=training.learning_rate,
            weight_decay=training.weight_decay,
            clip_grad=training.max_grad_norm,
            bf16=model.config.bf16,
            params_dtype=model.dtype,
            use_distributed_optimizer=True,
        )
        with megatron_compat.as_global_groups(model.groups):
            self._wrapped = DistributedDataParallel(model.config, settings, model, pg_collection=model.groups)
            load_weights()
            with megatron_compat.without_world_gather(), torch.no_grad():
                self._optimizer = get_megatron_optimizer(
                    config, [self._wrapped], use_gloo_process_groups=False, pg_collection=model.groups
                )
        megatron_compat.use_fused_step(self._optimizer)

    def clear_gradients(self) -> None:
        self._wrapped.zero_grad_buffer()

    def reduce_gradients(self, count: int) -> None:
        """Sum over replicas, then divide once by the minibatch's global count."""
        finalize_model_grads([self._wrapped], pg_collection=self._model.groups)
        self._wrapped.scale_gradients(1 / count)

    def step(self, learning_rate: float) -> float:
        """Clip and apply AdamW. Returns the gradient's norm before clipping."""
        for group in self._optimizer.param_groups:
            group["lr"], group["weight_decay"] = learning_rate, self._weight_decay * group["wd_mult"]
        _, norm, _ = self._optimizer.step()
        return float(norm)

    def gradients(self) -> list[torch.Tensor]:
        return megatron_compat.gradient_buffers(self._wrapped)

    def state(self) -> list[torch.Tensor]:
        return megatron_compat.optimizer_tensors(self._optimizer)
