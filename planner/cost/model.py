"""Gathers one job's engines, layers, network and memory limits, from a profile or a preset."""

import copy
from dataclasses import replace

from realplan.planner.cost.engine_table import engine_models, native_engine
from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.kernels import KernelTimes
from realplan.planner.cost.hardware.network import Network
from realplan.planner.cost.hardware.presets import fp8_kernels_of, preset_of
from realplan.planner.cost.layers.calibrated import LayerCosts
from realplan.planner.cost.layers.roofline import Roofline
from realplan.planner.cost.profile.file import EngineSteps, ModelTables, Profile
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.quantization import Quantization
from realplan.planner.models.shape import Shape
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.lengths import Length
from realplan.planner.spec.stages import kinds_of
from realplan.planner.units import GBYTE, GIB

# GPUs multiply fp32 without tensor cores.
FP32_SHARE_OF_PEAK = 1 / 16


class CostModel:
    """Holds everything that the formulas need to know about one job, apart from a call's layout and options."""

    def __init__(self, job: Job, profile: Profile | None = None) -> None:
        self.job = profile.as_observed(job) if profile else job
        self.profile, self.logged = profile, profile.logged_for(job) if profile else None
        self.network = Network(job.cluster, profile.links if profile else ())
        self.engines = engine_models(job)
        self._layers: dict[tuple[str, int, Engine, int, int, bool], tuple[LayerCosts, ...]] = {}

    def layers(
        self, model: str, tp: int, engine: Engine, ep: int, expert_tp: int, adapters_off: bool = False
    ) -> tuple[LayerCosts, ...]:
        """Return one rank's costs for each kind of layer, corrected by the profile where it speaks for this engine."""
        key = model, tp, engine, ep, expert_tp, adapters_off
        if key not in self._layers:
            shape, engine_model = self.shape(model, engine), self.engines[engine]
            shape = shape.with_lora(None) if adapters_off else shape
            wanted = replace(roofline_of(self.job, shape, tp), ep=ep, expert_tp=expert_tp, engine=engine_model)
            if weights := self.fp8_weights(model, engine):
                kernels = fp8_kernels_of(self.job.cluster)
                wanted = replace(wanted, experts_fp8=kernels, dense_fp8=None if weights.experts_only else kernels)
            measured = self.profile.measured_for(shape) if self.profile and engine_model.follows_profile else None
            self._layers[key] = tuple(self._corrected(replace(wanted, kind=kind), measured) for kind in kinds_of(shape))
        return self._layers[key]

    def shape(self, model: str, engine: Engine) -> Shape:
        """Return a model's shape, with the adapters that this engine holds."""
        shape = self.job.shapes[model]
        return shape.with_lora(shape.lora) if self.engines[engine].shares_expert_adapters else shape

    def _corrected(self, roofline: Roofline, measured: ModelTables | None) -> LayerCosts:
        if not measured:
            return LayerCosts(roofline, roofline, ())
        timed, tables = measured.timed_for(roofline.kind)
        return LayerCosts(roofline, roofline_of(self.job, measured.shape.with_lora(None), roofline.tp, timed), tables)

    def fp8_weights(self, model: str, engine: Engine) -> Quantization | None:
        """Return how this engine holds the model, if in FP8."""
        return self.job.fp8_weights(model) if self.engines[engine].has_fp8 else None

    @property
    def has_transfer_group(self) -> bool:
        """Say whether the native runtime moves this job's weights and data.

        Other frameworks' transfers take no memory.
        """
        return any(engine.has_peer_buffers for engine in self.engines.values())

    @property
    def has_native_rollouts(self) -> bool:
        return any(engine.has_native_rollouts for engine in self.engines.values())

    @property
    def acceptance(self) -> float | None:
        """Return the chance that a drafted token is accepted: a run's, or else the job's, if either gives one."""
        if self.profile and self.profile.acceptance is not None:
            return self.profile.acceptance
        return self.job.speculation.acceptance if self.job.speculation else None

    def with_response(self, response: Length) -> "CostModel":
        """Return the cost model of the same job with another distribution of response lengths."""
        changed, lengths = copy.copy(self), self.job.lengths.model_copy(update={"response": response})
        changed.job = self.job.model_copy(update={"lengths": lengths})
        return changed

    def timed_steps(self, model: str, engine: Engine, tp: int) -> list[EngineSteps]:
        """Return the whole steps that the profile has of an engine which the runtime hosts."""
        if not (self.profile and self.engines[engine].is_hosted):
            return []
        return self.profile.steps_of(self.job.shapes[model], engine, tp)

    def without_waits(self) -> "CostModel":
        """Return the cost model of the same job with an environment that answers at once."""
        changed, environment = copy.copy(self), self.job.environment
        changed.job = self.job.model_copy(update={"environment": environment and environment.timed(0.0, None)})
        return changed

    def observed_slowdown(self, call: Call, engine: Engine = "megatron") -> float:
        """Return how much longer than predicted such calls took in the run that corrected the profile."""
        if self.logged:
            return self.logged.calls.get(call.name, 1.0)
        timed = engine if self.engines[engine].is_hosted else "megatron"
        return self.profile.slowdown(self.job.shapes[call.model], call.verb, timed) if self.profile else 1.0

    @property
    def host_memory_bytes(self) -> float:
        """Return the CPU memory of one node."""
        cluster, measured = self.job.cluster, self.profile.host_memory_gib if self.profile else None
        return GIB * (cluster.host_memory_gib or measured or cluster.datasheet.host_memory_gib)

    @property
    def memory_bytes(self) -> float:
        """Return the memory of one device.

        CPU devices share three quarters of a host's, and leave the rest for offloading.
        """
        cluster, measured = self.job.cluster, self.profile.memory_gib if self.profile else None
        if cluster.is_cpu and not cluster.memory_gib:
            return 0.75 * self.host_memory_bytes / cluster.devices_per_node
        return GIB * (cluster.memory_gib or measured or cluster.datasheet.memory_gib)

    @property
    def fillable_bytes(self) -> float:
        """Return what a search may fill of one device, which is all but the job's margin."""
        return self.memory_bytes * (1 - self.job.cluster.memory_margin)


def roofline_of(job: Job, shape: Shape, tp: int, kind: LayerKind | None = None) -> Roofline:
    """Return the roofline of the native runtime's layers, as the profiler times them.

    Its block is of this kind, or else of the model's most common one.
    """
    cluster, datasheet = job.cluster, job.cluster.datasheet
    flop_s = datasheet.tflops * 1e12 * (FP32_SHARE_OF_PEAK if job.dtype == "fp32" and not cluster.is_cpu else 1)
    kernels = KernelTimes(preset_of(cluster), fitted.COMMON, flop_s, datasheet.memory_gbyte_s * GBYTE, job.value_bytes)
    return Roofline(shape, kind or kinds_of(shape)[0], tp, kernels, native_engine(job))
