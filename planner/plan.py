"""Defines a plan, which is a job with each call's placement and the order of calls."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.discovery import ProfileSource, profile_for, recorded_profile
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.choose_options import complete
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.cost.step.rollout_figures import rollout_figures
from realplan.planner.cost.step.simulator import simulate
from realplan.planner.errors import InputError, suggest
from realplan.planner.io.documents import Document, to_yaml
from realplan.planner.io.files import write_text
from realplan.planner.io.overrides import Overrides, as_assignments
from realplan.planner.program.instructions import Program
from realplan.planner.program.lowering import lower
from realplan.planner.report.blocks import Block, View
from realplan.planner.report.comparison import Comparison
from realplan.planner.report.drawing import draw_plan
from realplan.planner.report.overview import overview
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.records import Record, records_of
from realplan.planner.report.search_summary import SearchSummary
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.fusion_rules import placements_of
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement
from realplan.planner.spec.plan_file import PLAN_FORMAT, PlanFile, Source, open_plan
from realplan.planner.spec.recomputation import with_recomputation_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger("realplan")

# Keys that a change to another key would contradict, and that `with_call` therefore works out again.
_DEPENDENT_KEYS = {
    "devices": ("dp",),
    "tp": ("dp", "sequence_parallel"),
    "pp": ("dp", "stage_layers"),
    "cp": ("dp",),
    "stage_layers": ("dp", "pp"),
    "micro_batch_tokens": ("micro_batch_sequences",),
    "micro_batch_sequences": ("micro_batch_tokens",),
    "fuse_with": ("fused_memory_factor",),
}


class Plan(View):
    """Says where and how each call of a job runs.

    It never changes, and shows itself in a notebook. Get one from `realplan.search` or `realplan.load_plan`.
    """

    def __init__(
        self,
        job: Job,
        entries: Mapping[str, CallEntry],
        order: Sequence[str] | None = None,
        profile: Profile | None = None,
        origin: str = "plan",
    ) -> None:
        self.job, self.profile, self.origin = job, profile, origin
        self.order = job.dataflow.names if order is None else tuple(order)
        # What the search that made this plan found out, if one did.
        self.search: SearchSummary | None = None
        self._entries = dict(entries)
        self._costs = CostModel(job, profile)
        if obstacle := job.dataflow.order_obstacle(self.order):
            raise InputError(f"{origin}: order: {obstacle}")
        try:
            placements_of(job, entries, self.order)
        except ValueError as error:
            raise InputError(f"{origin}: {error}") from None

    @cached_property
    def calls(self) -> Mapping[str, Placement]:
        """Return each call's layout and options, with what the file left out filled in."""
        return complete(self._costs, self._entries, self.order)

    @cached_property
    def program(self) -> Program:
        return lower(self.job.dataflow, self.calls, self.order)

    @cached_property
    def _prediction(self) -> Prediction:
        return replace(simulate(self._costs, self.program), rollouts=rollout_figures(self._costs, self.program))

    def predict(self) -> Prediction:
        return self._prediction

    def with_call(self, name: str, **keys: Any) -> "Plan":
        """Return a new plan in which some keys of one call are changed.

        A key set to None is left out, as in a file: options and `stage_layers` are chosen again, `tp`, `pp`, `ep`
        and `cp` become 1, and `offload`, `draft_tokens`, `tail` and `fuse_with` are off.
        """
        if name not in self._entries:
            raise InputError(f"with_call: this job has no call '{name}'; {suggest(name, self._entries)}")
        dropped = {dependent for key in keys for dependent in _DEPENDENT_KEYS.get(key, ())}
        if keys.get("stage_layers") is None:
            dropped.discard("pp")
        kept = {key: value for key, value in self._entries[name] if key not in dropped}
        entry = CallEntry.parse({**kept, **keys}, f"with_call: {name}")
        changed = Plan(self.job, {**self._entries, name: entry}, self.order, self.profile, origin="with_call")
        # Only a refusal of the change names with_call. Later messages and the run's folder go by the plan's file.
        changed.origin = self.origin
        return changed

    def figure(self, kind: str = "timeline", *, call: str | None = None) -> "Figure":
        """Draw the timeline, or another of the kinds in docs/inspecting.md. `call` says whose schedule to draw."""
        return draw_plan(view_of(self), kind, call)

    def to_records(self, table: str = "calls") -> list[Record]:
        """Return rows for `pandas.DataFrame`: of calls, timeline, device_time, memory, baselines or convergence."""
        return records_of(view_of(self), table)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan with every choice spelled out, and its paths relative to `path`."""
        folder, file = Path(path).parent, self.job.origin.file
        source = {"job_file": file.to_document(folder, exclude_defaults=True)} if file else {}
        write_text(Path(path), to_yaml(self._to_document(folder) | source))

    def _to_document(self, folder: Path) -> Document:
        document: Document = {"format": PLAN_FORMAT, "job": self.job.to_document(folder)}
        if self.profile and self.profile.path:
            document["profile"] = os.path.relpath(self.profile.path, folder.resolve())
            document["profile_digest"] = self.profile.digest
        document["calls"] = {name: self.calls[name].to_entry().to_document(folder) for name in self.order}
        return {**document, "order": list(self.order), "predicted": _rounded(self.predict().to_dict())}

    def _blocks(self) -> list[Block]:
        return overview(view_of(self))


def save_in_run(plan: Plan, path: Path) -> None:
    """Write a run's own plan, which finds its files after its folder has moved, and has no job's file to follow."""
    write_text(path, to_yaml(plan._to_document(path.parent) | {"saved_in": str(path.parent.resolve())}))


def entries_of(plan: Plan) -> dict[str, CallEntry]:
    """Return a plan's entries as they were given, with what they left out still open."""
    return dict(plan._entries)


def variant_of(plan: Plan, entries: Mapping[str, CallEntry], order: Sequence[str] | None = None) -> Plan:
    """Return another plan for the same job, which reuses what this one has priced."""
    variant = Plan(plan.job, entries, order or plan.order, plan.profile, plan.origin)
    variant._costs = plan._costs
    return variant


def view_of(plan: Plan) -> PlanView:
    return PlanView(plan._costs, plan.calls, plan.program, plan.predict(), plan.search)


def compare(*plans: Plan, **named: Plan) -> Comparison:
    """Set plans side by side. One that is given by a keyword goes by that name, and any other by its number."""
    given = {f"plan {number}": plan for number, plan in enumerate(plans, start=1)} | named
    if not given or not all(isinstance(plan, Plan) for plan in given.values()):
        raise InputError("compare takes plans, as in compare(plan, other); realplan.load_plan reads one from a file")
    return Comparison({name: view_of(plan) for name, plan in given.items()})


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def load_plan(source: Source, overrides: Overrides = (), profile: ProfileSource | None = None) -> Plan:
    """Read a plan from a path or a mapping. `overrides` change its job, and `profile` replaces the one it names."""
    (file, origin, folder), overrides = open_plan(source), as_assignments(overrides)
    for override in overrides:
        if override.startswith("calls."):
            raise InputError(f"--set {override}: it changes only the job; edit the plan's calls, or use plan.with_call")
        if override.startswith("pin."):
            logger.warning("--set %s binds a new search, and leaves this plan's calls as they are.", override)
    job = file.job_with_remarks(origin, folder, overrides)
    if overrides:
        calls, order = with_recomputation_of(job, file.calls, file.order or ())
        file = file.model_copy(update={"calls": calls, "order": file.order and order})
    return Plan(job, file.entries(job, origin), file.order, profile_of(file, job, profile), origin)


def profile_of(file: PlanFile, job: Job, named: ProfileSource | None) -> Profile | None:
    if named is None and file.profile:
        return recorded_profile(job, file.profile, file.profile_digest)
    return profile_for(job, named)
