"""Says how far a real step may lie from its prediction.

The range starts from what held on public runs that were left out of the fit. Each doubt widens it, as an independent
error of the time's logarithm. docs/accuracy.md gives the evidence for each.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from realplan.planner.cost.hardware import fitted_steps
from realplan.planner.cost.hardware.presets import preset_basis
from realplan.planner.cost.model import CostModel
from realplan.planner.models.shape import Shape
from realplan.planner.program.instructions import Program
from realplan.planner.program.sharding.shard_map import stage_parameters

LARGE_MIXTURE_PARAMETERS = 100e9


class Uncertainty(NamedTuple):
    """Holds factors on a predicted time, between which four real steps in five lie, and what has widened them."""

    low: float
    high: float
    doubts: tuple[str, ...] = ()


def uncertainty_of(costs: CostModel, program: Program) -> Uncertainty:
    parts = [Uncertainty(*fitted_steps.STEP_RANGE), *doubts_of(costs, program)]
    low, high = (math.hypot(*map(math.log, factors)) for factors in list(zip(*parts, strict=True))[:2])
    return Uncertainty(math.exp(-low), math.exp(high), tuple(doubt for part in parts for doubt in part.doubts))


def doubts_of(costs: CostModel, program: Program) -> Iterator[Uncertainty]:
    job = costs.job
    is_corrected = all(costs.observed_slowdown(run.call, run.layout.engine) != 1 for run in program.runs)
    if not is_corrected:
        yield from _doubts_of_speed(costs, program)
    # A log's correction serves any model, but says nothing of the routing in one that it did not run.
    timed = costs.profile if is_corrected else None
    yield from _doubts_of_routing(shape for shape in job.shapes.values() if not (timed and timed.measured_for(shape)))
    response = job.lengths.response
    if job.dataflow.generator and not (response.mean or response.median or response.percentiles):
        yield Uncertainty(0.5, 1.0, ("responses taken at their cap",))
    elif job.dataflow.generator and not response.percentiles:
        yield Uncertainty(0.85, 1.2, ("an assumed tail of lengths",))
    yield from _doubts_of_drafts(costs, program)
    yield from _doubts_of_turns(costs)


def _doubts_of_turns(costs: CostModel) -> Iterator[Uncertainty]:
    if not (environment := costs.job.environment):
        return
    seen = costs.profile.observed.turn_time if costs.profile and costs.profile.observed else None
    if not costs.job.lengths.turns:
        yield Uncertainty(0.7, 1.5, ("an agent whose turns are not known",))
    if not environment.time_per_turn_s and not seen:
        yield Uncertainty(1.0, 1.5, ("an environment taken to answer at once",))
    elif not (seen and seen.mean_s == environment.time_per_turn_s):
        yield Uncertainty(0.85, 1.25, ("an assumed time of the environment's answers",))


def _doubts_of_drafts(costs: CostModel, program: Program) -> Iterator[Uncertainty]:
    if not any(run.options.draft_tokens for run in program.runs):
        return
    if costs.acceptance is None:
        yield Uncertainty(0.7, 1.0, ("drafts taken as never accepted, for want of speculation.acceptance",))
    elif not costs.profile or costs.profile.acceptance is None:
        yield Uncertainty(0.85, 1.2, ("an assumed acceptance of drafts",))


def _doubts_of_speed(costs: CostModel, program: Program) -> Iterator[Uncertainty]:
    job = costs.job
    is_profiled = bool(costs.profile and any(model.tables for model in costs.profile.models))
    if not is_profiled and preset_basis(job.cluster) == "datasheet":
        yield Uncertainty(0.8, 1.3, ("a device priced from its datasheet",))
    if job.cluster.is_pcie_card and job.cluster.devices_per_node > 1 and not costs.network.knows_intra_node:
        yield Uncertainty(0.9, 1.5, ("an assumed speed of PCIe",))
    if any(costs.fp8_weights(run.copy.model, run.copy.layout.engine) for run in program.runs):
        yield Uncertainty(0.9, 1.15, ("FP8 kernels",))
    mixtures = (run for run in program.runs if job.shapes[run.call.model].experts)
    if any(costs.engines[run.layout.engine].runs_models_own_experts for run in mixtures):
        yield Uncertainty(1.0, 2.0, ("experts under FSDP, which can take several times as long",))
    has_our_kernels = any(costs.engines[run.copy.layout.engine].fused_kernels for run in program.runs)
    if not is_profiled and has_our_kernels:
        yield Uncertainty(1.0, 1.4, ("a runtime that has not been timed on this device",))
    hosted = (run for run in program.runs if costs.engines[run.layout.engine].is_hosted)
    if not all(costs.timed_steps(run.call.model, run.layout.engine, run.layout.tp) for run in hosted):
        yield Uncertainty(1.0, 1.2, ("a serving engine that has not been timed with realplan's sampler",))


def _doubts_of_routing(shapes: Iterable[Shape]) -> Iterator[Uncertainty]:
    mixtures = (shape for shape in shapes if shape.experts)
    if largest := max((stage_parameters(shape, range(shape.layers), 1) for shape in mixtures), default=0):
        is_large = largest >= LARGE_MIXTURE_PARAMETERS
        yield Uncertainty(0.7 if is_large else 0.9, 1.4, (f"a {'large ' * is_large}mixture of experts",))
