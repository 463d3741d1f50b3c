"""Holds what the controller knows of a run once its input has been checked."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import overhead_bytes
from realplan.planner.plan import Plan
from realplan.planner.program.instructions import Instruction
from realplan.planner.program.validation import validation_of
from realplan.planner.spec.functions import file_of
from realplan.planner.units import GIB
from realplan.runtime.checkpoints.compatibility import Identity
from realplan.runtime.data.dataset import LossMasks, RowLengths
from realplan.runtime.protocol import Setup


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    rows: RowLengths
    held_out_rows: RowLengths
    tokenizer: Any
    # What a checkpoint records of the job.
    identity: Identity
    validation: tuple[Instruction, ...]
    costs: CostModel
    # For each held-out row that has one, the name under which its scores are also reported.
    held_out_sources: dict[int, str] = field(default_factory=dict)
    loss_masks: LossMasks = field(default_factory=dict)
    held_out_loss_masks: LossMasks = field(default_factory=dict)

    def under(self, plan: Plan, leftover_gib: float = 0.0) -> "Prepared":
        """Prepare another plan of the same job, beside the memory that earlier plans' communicators keep."""
        outside_bytes = tuple(size + leftover_gib * GIB for size in outside_bytes_of(plan))
        setup = replace(self.setup, program=plan.program, outside_bytes=outside_bytes)
        return replace(
            self,
            setup=setup,
            validation=validation_of(plan.job.dataflow, plan.calls, plan.order),
            costs=CostModel(plan.job, plan.profile),
        )

    @property
    def inputs(self) -> list[Path]:
        """Return the files that workers read."""
        job, sources = self.setup.job, self.setup.sources.values()
        functions = [name for call in job.dataflow.calls for name in (call.loss, call.prepare) if name and ":" in name]
        functions += [reward.function for reward in job.reward_functions]
        functions += job.environment.references if job.environment else ()
        paths = [path for data in (job.data, job.validation and job.validation.data) if data for path in data.paths]
        paths += filter(None, map(file_of, functions))
        paths += [source.adapters.path for source in sources if source.adapters]
        return list(dict.fromkeys([*paths, *(path for source in sources for path in source.weights.files.values())]))


def outside_bytes_of(plan: Plan) -> tuple[float, ...]:
    """Return the memory that CUDA and NCCL are expected to take on each device, outside torch's allocator."""
    return tuple(overhead_bytes(CostModel(plan.job, plan.profile), plan.program, with_torch=False).tolist())
