"""Prices one run, whole or fused."""

from dataclasses import replace
from typing import NamedTuple

from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.cost.calls.option_costs import entry_of_run, prices_of_run, prices_on
from realplan.planner.cost.calls.tail import narrowed
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Run


class RunCost(NamedTuple):
    time_s: float
    working_bytes: float


def cost_of(costs: CostModel, run: Run) -> RunCost:
    """Return a run's time and working memory.

    Any step may divide its samples otherwise, so inference on a part is charged the memory of the whole.
    """
    if run.partner:
        pair = FusedTrainers(costs, run)
        return RunCost(pair.time_s, pair.working_bytes)
    whole = prices_on(costs, run.call, run.call_layout, entry_of_run(run))
    if run.resumes:
        return RunCost(float(whole.tail_s.item()), float(whole.tail_bytes.item()))
    time_s = whole.time_s.item()
    if run.pauses:
        time_s -= whole.tail_s.item()
    elif run.tail:
        own_costs, call = narrowed(costs, run.call, run.samples, run.tail)
        time_s = (
            prices_of_run(replace(whole.layouts, costs=own_costs), replace(run, call=call)).time_s.item()
            if call.sequences
            else 0
        )
    return RunCost(float(time_s), float(whole.working_bytes.item()))
