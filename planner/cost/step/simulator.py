"""Prices a program. This is the readable statement of the rules that the search's kernel repeats."""

from collections.abc import Sequence

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.run_cost import RunCost, cost_of
from realplan.planner.cost.calls.tail import narrowed
from realplan.planner.cost.hardware.presets import preset_basis
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.events import Event, Timeline
from realplan.planner.cost.step.memory_timeline import Peak, peak_host_bytes, peaks_of
from realplan.planner.cost.step.model_sizes import model_sizes
from realplan.planner.cost.step.prediction import CallPrediction, Prediction
from realplan.planner.cost.step.rollout_waits import with_rollout_waits
from realplan.planner.cost.step.transfers import filled_bytes, host_copy_s, move_s, reallocation_s, scoring_s
from realplan.planner.cost.step.uncertainty import uncertainty_of
from realplan.planner.program.instructions import (
    AwaitReallocation,
    Discard,
    Free,
    Instruction,
    Move,
    Offload,
    Program,
    Reload,
    Run,
    Score,
    StartReallocation,
)
from realplan.planner.units import GIB


def simulate(costs: CostModel, program: Program) -> Prediction:
    runs = {item: cost_of(costs, item) for item in program.body if isinstance(item, Run)}
    durations, reallocations_s = _durations_s(costs, program.body, runs)
    durations = with_rollout_waits(costs, program.body, durations, lambda each: play(program.body, each)[0])
    step_s, timeline = play(program.body, durations)
    # The prologue's runs are the body's, on other batches.
    working_bytes = {run.label: cost.working_bytes for run, cost in runs.items()}
    peaks = peaks_of(costs, program, lambda run: working_bytes[run.label])
    measured = all(
        LayoutBatch.of(costs, run.call.model, run.layout).layers.measured
        or costs.timed_steps(run.call.model, run.layout.engine, run.layout.tp)
        or costs.observed_slowdown(run.call, run.layout.engine) != 1
        for run in program.runs
    )
    job, trainers = costs.job, (run for run in program.runs if run.call.verb == "train")
    trained = {run.call.model: costs.shape(run.call.model, run.layout.engine) for run in trainers}
    return Prediction(
        step_s=step_s,
        peak=max(peaks, key=lambda peak: peak.total_bytes),
        peak_tensor_gib=max(peak.tensor_bytes for peak in peaks) / GIB,
        peak_host_memory_gib=peak_host_bytes(costs, program) / GIB,
        memory_limit_gib=costs.memory_bytes / GIB,
        host_memory_limit_gib=costs.host_memory_bytes / GIB,
        reallocation_s=reallocations_s,
        basis="profiled" if measured else preset_basis(job.cluster),
        network_basis=costs.network.basis,
        calls=_calls(timeline, peaks),
        uncertainty=uncertainty_of(costs, program),
        step_is_upper_bound=job.lengths.response.is_at_cap,
        models=model_sizes(job, trained),
        steps=job.training.steps,
        devices=job.cluster.devices,
        price_per_device_hour=job.cluster.device_price,
        memory_margin=job.cluster.memory_margin,
        timeline=timeline,
        run_peaks={run: peak for run in runs for peak in peaks if peak.instruction == run},
    )


def _calls(timeline: Timeline, peaks: list[Peak]) -> dict[str, CallPrediction]:
    """Sum up each call. A call that runs twice has the time of both runs. Fused trainers each have that of the pair."""
    peaks_gib = {peak.instruction: peak.total_bytes / GIB for peak in peaks}
    calls: dict[str, CallPrediction] = {}
    for event in timeline:
        if not isinstance(event.instruction, Run):
            continue
        for run in event.instruction.members:
            so_far = calls.get(run.call.name, CallPrediction(event.start_s, 0.0, 0.0))
            peak_gib = max(so_far.peak_memory_gib, peaks_gib[event.instruction])
            calls[run.call.name] = CallPrediction(so_far.start_s, so_far.time_s + event.end_s - event.start_s, peak_gib)
    return calls


def _durations_s(costs: CostModel, body: Sequence[Instruction], runs: dict[Run, RunCost]) -> tuple[list[float], float]:
    """Return each instruction's time, and the sum of the reallocations' whether or not other work hides them.

    A reallocation that goes on beside other work takes its copying at the start, and what is left of it at the end.
    """
    durations = [runs[item].time_s if isinstance(item, Run) else _duration_s(costs, item) for item in body]
    total_s = 0.0
    for start, item in enumerate(body):
        if isinstance(item, StartReallocation):
            end = body.index(item.awaited)
            cache_gib = max((run.options.kv_cache_gib or 0 for run in runs if run.copy == item.target), default=0)
            durations[start] = whole_s = reallocation_s(costs, item, cache_gib * GIB)
            total_s += whole_s
            if end > start + 1:
                durations[start] = costs.network.local.time_s(filled_bytes(costs, item))
                durations[end] = max(0.0, whole_s - sum(durations[start:end]))
    return durations, total_s


def _duration_s(costs: CostModel, instruction: Instruction) -> float:
    match instruction:
        case Move():
            return move_s(costs, instruction)
        case Reload(copy, parts) | Offload(copy, parts, write_back=True):
            return host_copy_s(costs, copy, parts, is_writing=isinstance(instruction, Offload))
        case Score(call, layout, samples=samples, tail=tail):
            return float(scoring_s(costs.job, narrowed(costs, call, samples, tail)[1], layout.dp))
        case Offload() | Free() | Discard() | StartReallocation() | AwaitReallocation():
            return 0.0
    raise NotImplementedError(f"the simulator has no price for '{instruction}'")


def play(body: Sequence[Instruction], durations: Sequence[float]) -> tuple[float, Timeline]:
    """Return the long-run mean time of a step, and the timeline of a late step, counted from its first instruction.

    Data and weights reach a call through instructions that share its devices, so waiting for devices is the only rule.
    The mean is that recurrence's largest cycle mean, which Karp's theorem reads off as many steps as it has states.
    """
    borders = sorted({end for item in body for mesh in item.meshes for end in (mesh.start, mesh.stop)})
    # Devices between two neighbouring borders always do the same.
    lanes = [np.array([any(d in mesh for mesh in item.meshes) for d in borders[:-1]]) for item in body]
    free_s = np.zeros(len(borders) - 1)
    history = [free_s.copy()]
    starts: list[float] = []
    for _ in free_s:
        starts = []
        for used, duration in zip(lanes, durations, strict=True):
            starts.append(float(free_s[used].max()))
            free_s[used] = starts[-1] + duration
        history.append(free_s.copy())
    steps_back = np.arange(len(free_s), 0, -1)[:, None]
    step_s = float(((free_s - np.array(history[:-1])) / steps_back).min(axis=0).max())

    origin = min(starts)
    timeline = tuple(
        Event(0, item, mesh, start - origin, start - origin + duration)
        for item, start, duration in zip(body, starts, durations, strict=True)
        for mesh in dict.fromkeys(item.meshes)
    )
    return step_s, timeline
