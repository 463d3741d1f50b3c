"""Prices a program. This is the readable statement of the rules that the search's kernel repeats."""

from collections.abc import Sequence

import numpy as np

from realplan.planner.cost.footprint import peak_host_bytes, peaks_of
from realplan.planner.cost.grid import Grid
from realplan.planner.cost.menu import menu_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.movement import host_copy_s, move_s, reallocation_s, scoring_s
from realplan.planner.cost.prediction import CallPrediction, Prediction
from realplan.planner.cost.presets import preset_basis
from realplan.planner.cost.timeline import Event, Timeline
from realplan.planner.program.instructions import (
    Instruction,
    Move,
    Offload,
    Program,
    Reload,
    Run,
    Score,
    StartReallocation,
)
from realplan.planner.spec.placement import Placement
from realplan.planner.spec.units import GIB


def simulate(costs: CostModel, program: Program) -> Prediction:
    menus = {
        run: menu_of(
            Grid.of(costs, run.call.model, run.layout), run.call, Placement(run.layout, run.options).to_entry()
        )
        for run in program.runs
    }
    durations = [
        menus[item].time_s.item() if isinstance(item, Run) else _duration_s(costs, item) for item in program.body
    ]
    step_s, timeline = play(program.body, durations)
    peaks = peaks_of(costs, program, lambda run: menus[run].working_bytes.item())
    run_peaks = {peak.instruction: peak for peak in peaks}
    measured = all(menu.grid.layers.measured or costs.observed_slowdown(menu.call) != 1 for menu in menus.values())
    return Prediction(
        step_s=step_s,
        peak=max(peaks, key=lambda peak: peak.total_bytes),
        peak_tensor_gib=max(peak.tensor_bytes for peak in peaks) / GIB,
        peak_host_memory_gib=peak_host_bytes(costs, program) / GIB,
        memory_limit_gib=costs.memory_bytes / GIB,
        host_memory_limit_gib=costs.host_memory_bytes / GIB,
        reallocation_s=sum(
            (
                time_s
                for item, time_s in zip(program.body, durations, strict=True)
                if isinstance(item, StartReallocation)
            ),
            start=0.0,
        ),
        basis="profiled" if measured else preset_basis(costs.job.cluster),
        network_basis=costs.network.basis,
        calls={
            run.call.name: CallPrediction(event.start_s, event.end_s - event.start_s, run_peaks[run].total_bytes / GIB)
            for event in timeline
            if isinstance(run := event.instruction, Run)
        },
        timeline=timeline,
    )


def _duration_s(costs: CostModel, instruction: Instruction) -> float:
    match instruction:
        case StartReallocation(source, target):
            return reallocation_s(costs, source, target)
        case Move():
            return move_s(costs, instruction)
        case Reload(copy, parts) | Offload(copy, parts, write_back=True):
            return host_copy_s(costs, copy, parts)
        case Score(call, layout):
            return float(scoring_s(costs.job, call, layout.dp))
    return 0.0


def play(body: Sequence[Instruction], durations: Sequence[float]) -> tuple[float, Timeline]:
    """The long-run mean time of a step, and the timeline of a late step, counted from its first instruction.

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
