"""Wraps Megatron's DDP and distributed optimizer around a model."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from realplan.planner.spec.training import Training
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.adapters import replicated_halves
from realplan.runtime.model.gpt import ModelShard


class Optimizer:
    """Applies AdamW with its state sharded over the replicas. It never applies a gradient that is not finite."""

    def __init__(
        self, model: ModelShard, training: Training, load_weights: Callable[[], None], updates: int | None = 0
    ) -> None:
        """Wrap the model, and call `load_weights` after DDP has moved the weights and before the masters copy them.

        The moments exist from the start, as if after so many `updates`, so the tensors that are offloaded never change.
        With None, they take no memory until the first step.
        """
        self.model, self._weight_decay = model, training.weight_decay
        # The count includes the updates before a resume. After a failure, `is_updating` says that the state is torn.
        self.updates, self.is_updating = updates or 0, False
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.new_zeros(()).expand_as(parameter)  # Never hold the weights twice.
        settings = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        config = OptimizerConfig(
            lr=training.learning_rate,
            weight_decay=training.weight_decay,
            adam_beta1=training.adam_betas[0],
            adam_beta2=training.adam_betas[1],
            adam_eps=training.adam_epsilon,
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
        if updates is not None:
            megatron_compat.create_moments(self._optimizer, updates)

    def clear_gradients(self) -> None:
        self._wrapped.zero_grad_buffer()

    def spoil_gradient(self) -> None:
        """Make every rank refuse the next step through the norm, for a reason that only this one may know.

        A stage without adapters has no gradient. It raises, and the others get no norm with which to step.
        """
        if not (gradients := self.gradients()):
            raise FloatingPointError("loss")
        gradients[0].fill_(math.nan)

    def reduce_gradients(self, count: int) -> None:
        """Sum over replicas, then divide once by the minibatch's global count."""
        if self.model.layout.tp > 1:
            for parameter in replicated_halves(self.model):
                dist.all_reduce(parameter.main_grad, group=self.model.groups.tp)
        finalize_model_grads([self._wrapped], pg_collection=self.model.groups)
        self._wrapped.scale_gradients(1 / count)

    def step(self, learning_rate: float) -> float:
        """Clip the gradient, apply AdamW, and return the norm before clipping.

        Raises FloatingPointError if the norm is not finite. All ranks compute the same norm, so all refuse together.
        """
        for group in self._optimizer.param_groups:
            group["lr"], group["weight_decay"] = learning_rate, self._weight_decay * group["wd_mult"]
        with megatron_compat.refusing_infinite_norm(self._optimizer, self._begin_update):
            _, norm, _ = self._optimizer.step()
        self.updates, self.is_updating = self.updates + 1, False
        return float(norm)

    def _begin_update(self) -> None:
        self.is_updating = True

    def gradients(self) -> list[torch.Tensor]:
        return megatron_compat.gradient_buffers(self._wrapped)

    def state(self) -> list[torch.Tensor]:
        return megatron_compat.optimizer_tensors(self._optimizer)

    def shards(self) -> Iterator[tuple[torch.Tensor, range, list[torch.Tensor]]]:
        """Yield each parameter that this rank helps to update, its span of the flat values, and master and moments."""
        return megatron_compat.optimizer_shards(self._optimizer)

    @torch.no_grad()
    def spread_masters(self) -> None:
        """Make every replica's weights from the masters, as the end of an update does."""
        megatron_compat.copy_masters_to_weights(self._optimizer)
        self._wrapped.start_param_sync(force_sync=True)
