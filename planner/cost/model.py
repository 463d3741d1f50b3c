"""The cost model of one job: its layers, its network and its memory limits, from a profile or a preset."""

import copy
from dataclasses import replace

from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.kernels import KernelTimes
from realplan.planner.cost.hardware.network import Network
from realplan.planner.cost.hardware.presets import preset_of
from realplan.planner.cost.layers.calibrated import LayerCosts
from realplan.planner.cost.layers.roofline import SERVING_ENGINES, Roofline
from realplan.planner.cost.profile.file import Profile
from realplan.planner.models.shape import Shape
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.lengths import Length
from realplan.planner.units import GBYTE, GIB

# GPUs multiply fp32 without tensor cores.
FP32_SHARE_OF_PEAK = 1 / 16


class CostModel:
    def __init__(self, job: Job, profile: Profile | None = None) -> None:
        self.job = profile.with_observed_lengths(job) if profile else job
        self.profile = profile
        self.network = Network(job.cluster, profile.links if profile else ())
        self._layers: dict[tuple[str, int, Engine, int, int], LayerCosts] = {}

    def layers(self, model: str, tp: int, engine: Engine, ep: int, expert_tp: int) -> LayerCosts:
        """A profile times our own layers, which say little about a serving engine's."""
        key = model, tp, engine, ep, expert_tp
        if key not in self._layers:
            shape = self.job.shapes[model]
            tables = self.profile.tables_of(shape) if self.profile and engine not in SERVING_ENGINES else None
            profiled = roofline_of(self.job, shape, tp)
            wanted = replace(profiled, engine=engine, overheads=fitted.ENGINES[engine], ep=ep, expert_tp=expert_tp)
            wanted = replace(wanted, is_fused=profiled.is_fused and engine == "megatron" and not self.job.framework)
            self._layers[key] = LayerCosts(wanted, profiled, tables or ())
        return self._layers[key]

    def with_response(self, response: Length) -> "CostModel":
        changed, lengths = copy.copy(self), self.job.lengths.model_copy(update={"response": response})
        changed.job = self.job.model_copy(update={"lengths": lengths})
        return changed

    def observed_slowdown(self, call: Call) -> float:
        return self.profile.slowdown(self.job.shapes[call.model], call.verb) if self.profile else 1.0

    @property
    def host_memory_bytes(self) -> float:
        """Of one node."""
        cluster, measured = self.job.cluster, self.profile.host_memory_gib if self.profile else None
        return GIB * (cluster.host_memory_gib or measured or cluster.datasheet.host_memory_gib)

    @property
    def memory_bytes(self) -> float:
        """Of one device. CPU devices share three quarters of their host, and leave the rest to what they offload."""
        cluster, measured = self.job.cluster, self.profile.memory_gib if self.profile else None
        if cluster.is_cpu and not cluster.memory_gib:
            return 0.75 * self.host_memory_bytes / cluster.devices_per_node
        return GIB * (cluster.memory_gib or measured or cluster.datasheet.memory_gib)


def roofline_of(job: Job, shape: Shape, tp: int) -> Roofline:
    """Of our own runtime's layers, as the profiler times them."""
    cluster, datasheet = job.cluster, job.cluster.datasheet
    flop_s = datasheet.tflops * 1e12 * (FP32_SHARE_OF_PEAK if job.dtype == "fp32" and not cluster.is_cpu else 1)
    kernels = KernelTimes(preset_of(cluster), fitted.COMMON, flop_s, datasheet.memory_gbyte_s * GBYTE, job.value_bytes)
    return Roofline(shape, tp, kernels, "megatron", fitted.ENGINES["megatron"], is_fused=not cluster.is_cpu)
