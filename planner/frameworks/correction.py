"""Chooses the profile that prices a framework's plans."""

from realplan.planner.cost.profile.discovery import ProfileSource, profile_for
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import InputError
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.export import job_for
from realplan.planner.spec.job import Job


def correction_for(dialect: Dialect, job: Job, named: ProfileSource | None) -> Profile | None:
    """Return the profile that prices a search for this framework, which only one of its logs can give."""
    profile = profile_for(job_for(dialect, job), named)
    if named is not None and profile and not profile.logged:
        raise InputError(
            "--profile times realplan's own layers, which say little about a framework's; remove it, "
            f"or give one that 'realplan diagnose --out' made from a log of {dialect.title}"
        )
    return profile if profile and profile.logged else None
