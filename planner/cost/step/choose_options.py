"""Fills in what a plan's entries leave out with the fastest options that leave the job's margin of memory free."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from realplan.planner.cost.calls.fused_trainers import (
    FusedTrainers,
    TrainerCosts,
    estimate_s,
    passing_bytes,
    serial_bytes,
)
from realplan.planner.cost.calls.option_costs import OptionCosts, prices_on, with_fullness
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.memory_timeline import peaks_of
from realplan.planner.program.instructions import Run
from realplan.planner.program.lowering import lower
from realplan.planner.rules import tensor_room_bytes
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.fusion_rules import placements_of
from realplan.planner.spec.placement import Options, Placement

# The last has room for what both trainers would keep in 1F1B, and more gains next to nothing.
_MEMORY_FACTORS = (1.0, 1.4, 2.0)
# A step with other counts of micro-batches than expected gets another schedule, which may want a little more.
_SLACK = 1.1


def complete(costs: CostModel, entries: Mapping[str, CallEntry], order: Sequence[str]) -> dict[str, Placement]:
    """Return each call's placement, with the fastest options that leave the margin free, or else with the smallest.

    What is resident during a call does not depend on any call's options, so each call or pair chooses alone.
    """
    placements = placements_of(costs.job, entries, order)
    if stated := _if_nothing_is_open(costs, entries, placements):
        return stated
    runs, free_bytes, free_in_tail = {}, dict.fromkeys(placements, math.inf), {}
    for peak in peaks_of(costs, lower(costs.job.dataflow, placements, order), lambda run: 0.0):
        if isinstance(run := peak.instruction, Run):
            name, room_bytes = run.call.name, tensor_room_bytes(costs.fillable_bytes, peak.total_bytes)
            if run.resumes:
                free_in_tail[name] = room_bytes
            else:
                runs[name], free_bytes[name] = run, min(free_bytes[name], room_bytes)
    for name, run in runs.items():
        all_prices = [
            prices_on(costs, member.call, member.copy.layout, entries[member.call.name]) for member in run.members
        ]
        if run.partner:
            options = _options_of_pair(run, all_prices, free_bytes[name])
        else:
            column = all_prices[0].fastest_that_fits(0, free_bytes[name], free_in_tail.get(name, math.inf))
            options = [all_prices[0].options(0, column)]
        for prices, chosen in zip(all_prices, options, strict=True):
            placements[prices.call.name] = replace(placements[prices.call.name], options=chosen)
    return placements


def _if_nothing_is_open(
    costs: CostModel, entries: Mapping[str, CallEntry], placements: dict[str, Placement]
) -> dict[str, Placement] | None:
    """Complete whole calls that have one option each, as a config's do, without working out the free memory."""
    if any(placement.tail or placement.fuse_with for placement in placements.values()):
        return None
    completed = {}
    for name, placement in placements.items():
        prices = prices_on(costs, costs.job.dataflow[name], placement.layout, entries[name])
        if prices.time_s.size > 1:
            return None
        completed[name] = replace(placement, options=prices.options(0, 0))
    return completed


def _options_of_pair(run: Run, all_prices: list[OptionCosts], free_bytes: float) -> list[Options]:
    """Choose the options of two fused trainers.

    The estimate ignores memory, so it picks a choice for each of a few allowances, and their schedules decide.
    """
    costs, given = all_prices[0].layouts.costs, max(prices.entry.fused_memory_factor or 0 for prices in all_prices)
    first, second = (
        TrainerCosts(*(values.T for values in TrainerCosts.of(all_prices[0]))),
        TrainerCosts.of(all_prices[1]),
    )
    serial, passing = serial_bytes(first, second), passing_bytes(first, second)
    ranks = with_fullness(estimate_s(first, second), serial + passing, costs)

    def fastest_with(factor: float) -> tuple[int, ...]:
        needed = serial * factor + passing
        fits = needed <= max(free_bytes, needed.min())
        return tuple(map(int, np.unravel_index(np.argmin(np.where(fits, ranks, np.inf)), ranks.shape)))

    def pair_of(choice: tuple[int, ...], factor: float) -> FusedTrainers:
        stated = given or max(1.0, math.floor(100 * factor) / 100)
        leader, partner = (
            replace(
                member,
                options=replace(
                    prices.options(0, column), fused_memory_factor=stated if prices.entry.fuse_with else None
                ),
            )
            for member, prices, column in zip(run.members, all_prices, choice, strict=True)
        )
        return FusedTrainers(costs, replace(leader, partner=partner))

    choices = dict.fromkeys(map(fastest_with, [given] if given else _MEMORY_FACTORS))
    most = {choice: min(max(_MEMORY_FACTORS), (free_bytes - passing[choice]) / serial[choice]) for choice in choices}
    choice, pair = min(((choice, pair_of(choice, most[choice])) for choice in choices), key=lambda each: each[1].time_s)
    tighter = pair_of(choice, min(most[choice], _SLACK * pair.schedule().peak_activation_bytes / serial[choice]))
    best = min(tighter, pair, key=lambda each: with_fullness(each.time_s, each.working_bytes, costs))
    return [member.options for member in best.run.members]
