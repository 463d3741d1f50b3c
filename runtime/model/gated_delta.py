"""Computes the linear attention of Qwen3.5 and Qwen3-Next. Each TP rank has some key heads, with their value heads."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from realplan.planner.models.parts import Recurrence
from realplan.runtime.kernels.interface import DeltaWeights
from realplan.runtime.model.attention import Packing
from realplan.runtime.model.layers import ColumnLinear, LayerConfig, RowLinear
from realplan.runtime.model.recurrence import DeltaCore


class GatedDelta(torch.nn.Module):
    # Its index among the stage's recurrent layers.
    layer = 0

    def __init__(self, config: LayerConfig, sizes: Recurrence, pg_collection: ProcessGroupCollection, **_: Any) -> None:
        super().__init__()
        self.config, self._key_dim, self._tp = config, sizes.key_dim, pg_collection.tp
        shared = {"config": config, "init_method": None, "bias": False, "skip_bias_add": True, "tp_group": self._tp}
        width = sizes.conv_width + sizes.value_width + 2 * sizes.value_heads
        self.in_proj = ColumnLinear(config.hidden_size, width, **shared)
        self.out_proj = RowLinear(sizes.value_width, config.hidden_size, input_is_parallel=True, **shared)
        like, tp = torch.empty(0, device=config.place, dtype=config.params_dtype), self._tp.size()
        self.conv_weight = torch.nn.Parameter(like.new_empty(sizes.conv_width // tp, sizes.conv_kernel))
        self.A_log = torch.nn.Parameter(like.new_empty(sizes.value_heads // tp))
        self.dt_bias = torch.nn.Parameter(like.new_empty(sizes.value_heads // tp))
        self.norm_weight = torch.nn.Parameter(like.new_empty(sizes.value_dim))
        for weight in (self.conv_weight, self.A_log, self.dt_bias):
            tensor_parallel.set_tensor_model_parallel_attributes(weight, True, 0, 1)

    @property
    def weights(self) -> DeltaWeights:
        # Each rank's heads give a part of the norm's gradient.
        norm = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight, self._tp)
        return DeltaWeights(self._key_dim, self.conv_weight, self.A_log, self.dt_bias, norm)

    def forward(self, hidden: Tensor, packed_seq_params: Packing, **_: Any) -> Any:
        assert packed_seq_params.recurrence
        core = DeltaCore(self.config.kernels, self.weights, self.config.layernorm_epsilon)
        mixed = packed_seq_params.recurrence(core, self.layer, self.in_proj(hidden)[0].squeeze(1))
        return self.out_proj(mixed[:, None])
