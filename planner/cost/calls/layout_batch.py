"""Groups layouts that differ only in their number of replicas, so that numpy can price them together."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from realplan.planner.cost.engine_model import EngineModel
from realplan.planner.cost.engine_table import pool_nodes
from realplan.planner.cost.hardware.network import Collective, Network
from realplan.planner.cost.layers.block import expert_parameters
from realplan.planner.cost.layers.calibrated import LayerCosts
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import stage_parameters
from realplan.planner.spec.cache import CacheSizes
from realplan.planner.spec.layout import Engine, Layout
from realplan.planner.spec.stages import Stages, stages_of, summed


@dataclass(frozen=True)
class LayoutBatch:
    """Stands for one model in several layouts that differ only in `dp`.

    `dp` is a column, one row for each layout. Options broadcast against it along the second axis.
    """

    costs: CostModel
    model: str
    tp: int
    stage_layers: tuple[int, ...]
    dp: Values
    first_device: int = 0
    ep: int = 1
    cp: int = 1
    # The plan's name for the engine. Formulas ask `engine` what it does.
    engine_key: Engine = "megatron"
    # The passes skip the model's adapters, which take their memory all the same.
    adapters_off: bool = False

    @classmethod
    def of(cls, costs: CostModel, model: str, layout: Layout) -> "LayoutBatch":
        dp, first = np.array([[layout.dp]]), layout.mesh.start
        return cls(costs, model, layout.tp, layout.stage_layers, dp, first, layout.ep, layout.cp, layout.engine)

    @property
    def pp(self) -> int:
        return len(self.stage_layers)

    @cached_property
    def shape(self) -> Shape:
        return self.costs.shape(self.model, self.engine_key)

    @cached_property
    def engine(self) -> EngineModel:
        return self.costs.engines[self.engine_key]

    @cached_property
    def stages(self) -> Stages:
        return stages_of(self.shape, self.stage_layers)

    @cached_property
    def blocks(self) -> tuple[LayerCosts, ...]:
        """Return the costs of each kind of layer, in the order in which `stages` counts them."""
        skips_adapters = self.adapters_off or self.engine.merges_adapters
        return self.costs.layers(self.model, self.tp, self.engine_key, self.ep, self.expert_tp, skips_adapters)

    @property
    def layers(self) -> LayerCosts:
        """Return the costs of the most common kind of layer. Any kind's have the embedding and the head too."""
        return self.blocks[0]

    @cached_property
    def cache(self) -> CacheSizes:
        return self.costs.job.cache_sizes(self.model, self.tp, self.stage_layers)

    @cached_property
    def streams_weights(self) -> bool:
        """Say whether this model's weights stay on the host, and come over layer by layer in each pass."""
        is_frozen = not self.costs.job.dataflow.trainer(self.model)
        return is_frozen and bool(self.engine.streamed_bytes)

    @cached_property
    def expert_tp(self) -> int:
        """Return how many TP ranks cut each expert. All rows of a batch must agree on this."""
        if self.engine.expert_cut == "tp_or_ep":
            return 1 if self.ep > 1 else self.tp
        if self.engine.expert_cut == "stated":
            return (self.shape.experts and self.engine.expert_tp) or self.tp
        return math.gcd(self.tp, int(self.dp.flat[0]) * self.cp * self.tp // self.ep)

    @cached_property
    def replicas(self) -> Values:
        """Return how many devices hold the same dense weights, or under FSDP shard them."""
        return self.dp * self.cp

    @cached_property
    def sharers(self) -> Values:
        """Return how many replicas shard one copy of the optimizer's state, and under FSDP of all else."""
        most = self.engine.shard_devices
        return np.minimum(self.replicas, most) if most else self.replicas

    @cached_property
    def expert_replicas(self) -> Values:
        return self.replicas * self.tp // (self.ep * self.expert_tp)

    @cached_property
    def size(self) -> Values:
        return self.replicas * self.tp * self.pp

    @cached_property
    def span(self) -> Values:
        """Return how many consecutive devices hold all of a stage's weights between them."""
        if self.engine.gathers_weights:
            return self.sharers
        return np.full(self.dp.shape, math.lcm(self.tp, self.ep * self.expert_tp))

    @cached_property
    def stage_parameters(self) -> list[tuple[float, float]]:
        """Return, for each stage, one rank's dense parameters and those of its routed experts."""
        return self._parameters_of(self.shape)

    def _parameters_of(self, shape: Shape) -> list[tuple[float, float]]:
        cuts = self.ep * self.expert_tp
        return [(dense, routed / cuts) for dense, routed in _dense_and_routed(shape, self.stage_layers, self.tp)]

    @cached_property
    def largest_block_parameters(self) -> int:
        return max(each.roofline.block_parameters for each in self.blocks)

    @cached_property
    def ends_parameters(self) -> float:
        """Return the parameters of the embedding and the head, where there is one stage."""
        blocks = summed(self.stages.total, (each.roofline.block_parameters for each in self.blocks))
        return float(sum(self.fullest_stage) - blocks)

    @cached_property
    def fullest_stage(self) -> tuple[float, float]:
        return max(self.stage_parameters, key=sum)

    @cached_property
    def optimized_parameters(self) -> Values:
        """Return the most parameters whose optimizer state one device holds."""
        return self._largest_shard(self._trained_stages)

    @cached_property
    def sharded_parameters(self) -> Values:
        """Return the most parameters that one device holds, where the replicas shard the weights."""
        return self._largest_shard(self.stage_parameters)

    @cached_property
    def fullest_trained_stage(self) -> tuple[float, float]:
        """Return `fullest_stage`, counting only what training changes."""
        return max(self._trained_stages, key=sum)

    @cached_property
    def _trained_stages(self) -> list[tuple[float, float]]:
        if not self.shape.lora:
            return self.stage_parameters
        stages = zip(self.stage_parameters, self._parameters_of(self.shape.with_lora(None)), strict=True)
        return [(held[0] - base[0], held[1] - base[1]) for held, base in stages]

    def _largest_shard(self, stages: list[tuple[float, float]]) -> Values:
        shares = (dense / self.replicas + routed / self.expert_replicas for dense, routed in set(stages))
        return np.max(list(shares), axis=0) * (self.replicas / self.sharers)

    def hidden_bytes(self, tokens: Values) -> Values:
        return tokens * (self.shape.hidden * self.costs.job.value_bytes)

    def tp_collective_s(self, operation: Collective, size_bytes: Values) -> Values:
        if operation == "all_reduce" and self.engine.one_shot_all_reduce:
            operation = "one_shot_all_reduce"
        return self.collective_s(operation, size_bytes, self.tp, stride=1)

    def collective_s(self, operation: Collective, size_bytes: Values, devices: Values, stride: int) -> Values:
        """Return the time of a collective in groups of `devices` that lie `stride` apart."""
        if isinstance(devices, int) and devices == 1:
            return 0.0
        return self._network.collective_s(operation, size_bytes, devices, self._crosses(devices * stride), stride)

    def stage_send_s(self, size_bytes: Values) -> Values:
        return self._network.send_s(size_bytes, self._stages_cross) if self.pp > 1 else 0.0

    @cached_property
    def _stages_cross(self) -> Values:
        return self._crosses(self.size)

    @cached_property
    def spread_nodes(self) -> int | None:
        """Return the nodes of a pool that takes a few devices of each, whatever its devices' numbers say."""
        return pool_nodes(self.costs.job, self.model, self.engine)

    @cached_property
    def _network(self) -> Network:
        if not self.spread_nodes:
            return self.costs.network
        seen = {"nodes": self.spread_nodes, "devices_per_node": math.ceil(self.size.max() / self.spread_nodes)}
        return Network(self.costs.job.cluster.model_copy(update=seen), ())

    def _crosses(self, block: Values) -> Values:
        domain, first = self._network.domain_devices, 0 if self.spread_nodes else self.first_device
        if isinstance(block, int) and domain % block == 0 and first % block == 0:
            return False
        return self._network.crosses_domains(first, self.size, block)


@lru_cache(maxsize=4096)
def _dense_and_routed(shape: Shape, stage_layers: tuple[int, ...], tp: int) -> tuple[tuple[float, int], ...]:
    """Return, for each stage, one rank's dense parameters and those of all routed experts, uncut."""
    in_a_layer = shape.experts.count * expert_parameters(shape) if shape.experts else 0
    routed = {layers: shape.expert_layers(layers) * in_a_layer for layers in stages_of(shape, stage_layers).layers}
    return tuple((stage_parameters(shape, layers, tp) - count / tp, count) for layers, count in routed.items())
