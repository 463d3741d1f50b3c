"""Deciding which profile prices a job, and saying so when one is passed over."""

import logging
import os
from pathlib import Path

from realplan.planner.cost.profile import PROFILE_NAME, Profile
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.job import Job

logger = logging.getLogger("realplan")

ProfileSource = Profile | str | os.PathLike[str]


def profile_for(job: Job, named: ProfileSource | None) -> Profile | None:
    """A profile that the user names must match. The one beside the job is used if it does."""
    if named is None:
        beside = job.origin.folder and job.origin.folder / PROFILE_NAME
        return _if_it_matches(job, beside) if beside and beside.exists() else None
    profile = named if isinstance(named, Profile) else Profile.load(Path(named))
    if mismatch := profile.mismatch(job):
        label = "the profile" if isinstance(named, Profile) else named
        raise InputError(f"{label}: {mismatch}; run 'realplan profile' for this job, or plan without a profile")
    return profile


def recorded_profile(job: Job, path: Path, digest: str | None) -> Profile | None:
    """The profile that a plan was made with."""
    if not path.exists():
        logger.warning("%s, which this plan was made with, is missing; predicting from the datasheet.", path)
        return None
    profile = _if_it_matches(job, path)
    if profile and digest and profile.digest != digest:
        logger.warning("%s has changed since this plan was made; predicting from it as it is now.", path)
    return profile


def _if_it_matches(job: Job, path: Path) -> Profile | None:
    profile = Profile.load(path)
    if mismatch := profile.mismatch(job):
        logger.warning("%s is not used: %s.", path, mismatch)
        return None
    return profile
