"""Compares a framework's best plan with the plan that realplan's own runtime would get for the same job."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.errors import InputError
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import with_keys
from realplan.planner.plan import Plan, entries_of
from realplan.planner.report.blocks import Paragraph
from realplan.planner.report.headline import with_range
from realplan.planner.report.progress import Status
from realplan.planner.report.search_summary import SearchSummary, describe_margin, describe_start, percent_above
from realplan.planner.search.best_plan import best_plan
from realplan.planner.search.mcmc.chains import SearchBudget
from realplan.planner.search.space.space import Space
from realplan.planner.spec.job import Job

logger = logging.getLogger("realplan")


def unrestricted_plan(job: Job, budget: SearchBudget, status: Status, profile: Profile | None = None) -> Plan | None:
    """Search for the native plan. Of a correction from a framework's log, only the lengths hold for it.

    Return None where no time is left, nothing leaves the margin, or only a framework can run the job.
    """
    if not budget.proposals and time.monotonic() > budget.deadline:
        logger.warning("--minutes left no time to search for the unrestricted plan.")
        return None
    try:
        ours = with_keys(profile.with_observed_lengths(job) if profile else job, framework=None, pin={})
    except InputError:
        return None
    label = f"For comparison, {_where(ours)}."
    plan = best_plan(Space.with_fsdp(CostModel(ours)), ours, None, budget, lambda text: status(f"{label} {text}"))
    return plan if plan.predict().leaves_margin else None


def _where(job: Job) -> str:
    return "on realplan's runtime" if job.is_runnable else "with no framework's overheads"


@dataclass(frozen=True)
class FrameworkGap:
    dialect: Dialect
    plan: Plan
    summary: SearchSummary
    unrestricted: Plan | None

    @property
    def uncorrected_step_s(self) -> float:
        """Return the plan's step priced as the unrestricted plan's is, with a log's lengths but not its corrections."""
        plan = self.plan
        if plan.profile:
            plan = Plan(plan.profile.with_observed_lengths(plan.job), entries_of(plan), plan.order)
        return plan.predict().step_s

    def to_dict(self) -> dict[str, Any]:
        free = self.unrestricted
        return {
            **self.plan.predict().to_dict(),
            **self.summary.to_dict(),
            "baselines": free.search.baselines if free and free.search else {},
            "framework": self.dialect.name,
            "unrestricted_step_s": free.predict().step_s if free else None,
            "uncorrected_step_s": self.uncorrected_step_s,
        }

    def __rich__(self) -> RenderableType:
        step_s, title = self.plan.predict().step_s, self.dialect.title
        lines = ["", *describe_start(self.summary, step_s)]
        if bound_s := self.summary.lower_bound_s:
            lines.append(f"Within {percent_above(step_s, bound_s)} of the best plan with the searched {title} layouts.")
        lines += filter(None, [describe_margin(self.summary)])
        if self.unrestricted:
            free_s, like_s = self.unrestricted.predict().step_s, self.uncorrected_step_s
            gain = f"{like_s / free_s:.2f}x as fast"
            step = with_range(free_s, self.unrestricted.predict().uncertainty, "s")
            lines.append(f"The unrestricted plan, {_where(self.unrestricted.job)}, is predicted at {step}, {gain}.")
            if self.plan.profile:
                lines.append(
                    f"The log's corrections speak only of {title}, so both are compared with only its lengths. "
                    f"This plan then takes {rough_seconds(like_s)}."
                )
        return Group(self.plan, Paragraph("\n".join(lines)).in_terminal())
