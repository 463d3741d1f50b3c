"""Prices two trainers that run in each other's bubbles: their schedule, its time and its memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.option_costs import OptionCosts, entry_of_run, prices_on
from realplan.planner.cost.calls.passes import StageTimes
from realplan.planner.cost.calls.workload import replica_sequences
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Run
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Pipeline
from realplan.planner.program.pipeline.message_order import HELD_MESSAGES
from realplan.planner.program.pipeline.schedules import lane_of
from realplan.planner.spec.layout import Layout


class TrainerCosts(NamedTuple):
    """Holds what fusion needs to know of a trainer's options, in the rows and columns of its `OptionCosts`."""

    passes_s: Values
    busy_s: Values
    optimizer_s: Values
    # The activations that it keeps in 1F1B.
    serial_bytes: Values
    passing_bytes: Values
    boundary_bytes: Values

    @classmethod
    def of(cls, prices: OptionCosts) -> "TrainerCosts":
        layouts = prices.layouts
        slowdown, sequences = layouts.costs.observed_slowdown(prices.call), replica_sequences(layouts, prices.call)
        budgets = np.hsplit(prices.budget_tokens, len(prices.training))[0]
        most = np.ceil(sequences / (budgets // layouts.costs.job.lengths.longest))
        blocks = [
            np.broadcast_arrays(
                *(time_s * slowdown for time_s in (times.passes_s, times.busy_s, times.optimizer_s)),
                *(memory.in_flight_bytes(most), memory.last_passing_bytes, memory.boundary_bytes),
            )
            for times, memory in prices.training
        ]
        return cls(*map(np.hstack, zip(*blocks, strict=True)))


def estimate_s(first: TrainerCosts, second: TrainerCosts) -> Values:
    """Estimate the time of a fused pair without making its schedule.

    Where the two fronts meet, a lane has waited for less than either pipeline's bubbles.
    """
    mine_s, theirs_s = first.passes_s - first.busy_s, second.passes_s - second.busy_s
    together_s = first.busy_s + second.busy_s + mine_s * theirs_s / np.maximum(mine_s + theirs_s, 1e-12)
    return np.maximum(together_s, np.maximum(first.passes_s, second.passes_s)) + first.optimizer_s + second.optimizer_s


def serial_bytes(first: TrainerCosts, second: TrainerCosts) -> Values:
    """Return what the activations need if the two take turns."""
    return np.maximum(first.serial_bytes, second.serial_bytes)


def passing_bytes(first: TrainerCosts, second: TrainerCosts) -> Values:
    """Return the memory of the one task that runs at a time, and of both trainers' messages."""
    messages = HELD_MESSAGES * (first.boundary_bytes + second.boundary_bytes)
    return np.maximum(first.passing_bytes, second.passing_bytes) + messages


@dataclass(frozen=True)
class FusedTrainers:
    """Prices a run that has a partner."""

    costs: CostModel
    run: Run

    @cached_property
    def all_prices(self) -> list[OptionCosts]:
        return [prices_on(self.costs, run.call, run.layout, entry_of_run(run)) for run in self.run.members]

    @cached_property
    def trainers(self) -> list[TrainerCosts]:
        return [TrainerCosts(*(float(value.item()) for value in TrainerCosts.of(prices))) for prices in self.all_prices]

    @property
    def limit_bytes(self) -> float:
        """Return the memory that no schedule's activations exceed, however many micro-batches a step has."""
        return float(serial_bytes(*self.trainers)) * max(
            run.options.fused_memory_factor or 1 for run in self.run.members
        )

    @property
    def working_bytes(self) -> float:
        return self.limit_bytes + float(passing_bytes(*self.trainers))

    @cached_property
    def time_s(self) -> float:
        """Return the pair's time in a step, which is never less than either trainer's alone."""
        fused_s = self.all_prices[0].training[0].times.updates * self.schedule().makespan_s
        return float(max(fused_s, self._longer_passes_s) + sum(trainer.optimizer_s for trainer in self.trainers))

    @property
    def is_as_fast_as_one(self) -> bool:
        """Say whether, to within 1%, one trainer's passes are all in the other's bubbles."""
        return bool(self.time_s - sum(trainer.optimizer_s for trainer in self.trainers) <= 1.01 * self._longer_passes_s)

    @property
    def _longer_passes_s(self) -> float:
        return float(max(trainer.passes_s for trainer in self.trainers))

    def schedule(self, micro_batches: Mapping[str, Sequence[int]] | None = None) -> FusedSchedule:
        """Return the schedule of one update, with so many micro-batches in each replica, or else as expected."""
        pipelines = [
            pipeline
            for prices, run in zip(self.all_prices, self.run.members, strict=True)
            for pipeline in self._pipelines(prices, run.layout, (micro_batches or {}).get(run.call.name))
        ]
        return _annealed(tuple(pipelines), self.limit_bytes * (1 + 1e-9))

    def _pipelines(self, prices: OptionCosts, layout: Layout, counts: Sequence[int] | None) -> list[Pipeline]:
        """Return a call's pipelines. With fewer stages than lanes it has several, each with some of its replicas."""
        slowdown, ((times, memory),) = self.costs.observed_slowdown(prices.call), prices.training
        counts = counts or [int(times.micro_batches.item())] * layout.dp

        def stages_s(passes: StageTimes) -> tuple[float, ...]:
            return tuple(float(time_s.item()) * slowdown for time_s in passes.stages_s())

        forward_s = stages_s(times.forward)
        backward_s = tuple(both_s - own_s for both_s, own_s in zip(stages_s(times.both), forward_s, strict=True))
        sizes = tuple(float(memory.kept_bytes(stage).item()) for stage in range(layout.pp))
        lanes = max(run.layout.pp for run in self.run.members)
        replicas = layout.dp * layout.pp // lanes
        return [
            Pipeline(
                prices.call.name,
                tuple(lane_of(layout.device(stage, first, 0), layout.mesh, lanes) for stage in range(layout.pp)),
                max(counts[first : first + replicas]),
                forward_s,
                backward_s,
                sizes,
            )
            for first in range(0, layout.dp, replicas)
        ]


@lru_cache(maxsize=32)
def _annealed(pipelines: tuple[Pipeline, ...], limit_bytes: float) -> FusedSchedule:
    from realplan.planner.program.pipeline.annealing.annealer import fuse  # It loads numba, which no other plan needs.

    return fuse(pipelines, limit_bytes)
