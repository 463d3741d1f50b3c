"""Fills in what a plan's entries leave out with the fastest options that fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from realplan.planner.cost.footprint import peaks_of
from realplan.planner.cost.grid import Grid
from realplan.planner.cost.memory import ALLOCATOR_FACTOR
from realplan.planner.cost.menu import menu_of
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Run
from realplan.planner.program.lowering import lower
from realplan.planner.spec.entry import CallEntry
from realplan.planner.spec.placement import Placement, layout_of


def complete(costs: CostModel, entries: Mapping[str, CallEntry], order: Sequence[str]) -> dict[str, Placement]:
    """What is resident during a call does not depend on any call's options, so each call chooses alone."""
    job = costs.job
    placements = {
        name: Placement(layout_of(job, name, entry), offload=entry.offloaded(job.dataflow[name]))
        for name, entry in entries.items()
    }
    for peak in peaks_of(costs, lower(job.dataflow, placements, order), lambda run: 0.0):
        if isinstance(run := peak.instruction, Run):
            name = run.call.name
            menu = menu_of(Grid.of(costs, run.call.model, run.layout), run.call, entries[name])
            column = menu.fastest_that_fits(0, (costs.memory_bytes - peak.total_bytes) / ALLOCATOR_FACTOR)
            placements[name] = replace(placements[name], options=menu.options(0, column))
    return placements
