"""Sends a search, or each search of a sweep, to the framework that the user or the job names."""

from realplan.planner.cost.profile.discovery import ProfileSource
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import DoesNotFitError, NoMarginError
from realplan.planner.frameworks.correction import correction_for
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.registry import dialect_named
from realplan.planner.frameworks.export import job_for
from realplan.planner.frameworks.search import search_for
from realplan.planner.frameworks.searching.start import Start
from realplan.planner.plan import Plan
from realplan.planner.search.mcmc.chains import SearchBudget
from realplan.planner.search.search import budget_of
from realplan.planner.search.sweep import Found, Target
from realplan.planner.spec.job import Job


class FrameworkTarget(Target):
    """Searches for the named framework, or else for the job's. Where there is neither, the runtime is realplan's."""

    def __init__(self, name: str | None, start: Start | None = None) -> None:
        self._name, self._start = name, start

    def job_for(self, job: Job) -> Job:
        name = self._name or (job.framework.name if job.framework else None)
        return job_for(dialect_named(name), job) if name else job

    def profile_for(self, job: Job, named: ProfileSource | None) -> Profile | None:
        if not job.framework:
            return super().profile_for(job, named)
        return correction_for(dialect_named(job.framework.name), job, named)

    def search(self, job: Job, profile: Profile | None, minutes: float, seed: int) -> Found:
        if not job.framework:
            return super().search(job, profile, minutes, seed)
        try:
            plan = best_for_framework(job, profile, budget_of(minutes, None, seed), self._start)
        except DoesNotFitError as error:
            return Found(lacks_margin=isinstance(error, NoMarginError))
        assert plan.search, "a searched plan has one"
        if plan.search.interrupted:
            raise KeyboardInterrupt
        return Found(plan, plan.search.lower_bound_s)


def best_for_framework(job: Job, profile: Profile | None, budget: SearchBudget, start: Start | None = None) -> Plan:
    """Return the fastest plan that the job's framework can express, with what the search found out."""
    plan, summary = search_for(dialect_named(section_of(job).name), job, budget, profile=profile, start=start)
    plan.search = summary
    return plan
