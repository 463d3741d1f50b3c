"""Compares a framework's best plan with the plan that realplan's own runtime would get for the same job."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from rich.console import Group, RenderableType

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import with_keys
from realplan.planner.plan import Plan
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
    plan = best_plan(Space.with_fsdp(CostModel(ours)), ours, None, budget, status)
    return plan if plan.predict().leaves_margin else None


@dataclass(frozen=True)
class FrameworkGap:
    dialect: Dialect
    plan: Plan
    summary: SearchSummary
    unrestricted: Plan | None

    def to_dict(self) -> dict[str, Any]:
        free = self.unrestricted
        return {
            **self.plan.predict().to_dict(),
            **self.summary.to_dict(),
            "baselines": free.search.baselines if free and free.search else {},
            "framework": self.dialect.name,
            "unrestricted_step_s": free.predict().step_s if free else None,
        }

    def __rich__(self) -> RenderableType:
        step_s, title = self.plan.predict().step_s, self.dialect.title
        lines = ["", *describe_start(self.summary, step_s)]
        if bound_s := self.summary.lower_bound_s:
            lines.append(f"Within {percent_above(step_s, bound_s)} of the best plan with the searched {title} layouts.")
        lines += filter(None, [describe_margin(self.summary)])
        if self.unrestricted:
            free_s = self.unrestricted.predict().step_s
            gain = f"{step_s / free_s:.2f}x as fast" if free_s < step_s else "which gains nothing"
            step = with_range(free_s, self.unrestricted.predict().uncertainty, "s")
            where = "on realplan's runtime" if self.unrestricted.job.is_runnable else "with no framework's overheads"
            lines.append(f"The unrestricted plan, {where}, is predicted at {step}, {gain}.")
            if self.plan.profile:
                lines.append(f"That has the same lengths, but not the log's corrections, which speak only of {title}.")
        return Group(self.plan, Paragraph("\n".join(lines)).in_terminal())
