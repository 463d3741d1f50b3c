"""Decides which profile prices a job, and says so when one is passed over."""

import logging
import os
from pathlib import Path

from realplan.planner.cost.profile.file import PROFILE_NAME, Profile
from realplan.planner.errors import InputError
from realplan.planner.io.files import check_writable
from realplan.planner.spec.job import Job
from realplan.planner.spec.plan_file import kind_of_file

logger = logging.getLogger("realplan")

ProfileSource = Profile | str | os.PathLike[str]


def profile_for(job: Job, named: ProfileSource | None) -> Profile | None:
    """Return the profile that prices a job, if any.

    A profile that the user names must match. The one beside the job is used if it does.
    """
    if named is None:
        beside = job.origin.folder and job.origin.folder / PROFILE_NAME
        return _if_it_matches(job, beside) if beside and beside.exists() else None
    profile = named if isinstance(named, Profile) else Profile.load(Path(named))
    if mismatch := profile.mismatch(job):
        label = "the profile" if isinstance(named, Profile) else named
        advice = "run 'realplan profile' for this job"
        if profile.logged:
            advice = f"use it with 'check' or '--for {profile.logged.framework}' on {profile.device}"
        raise InputError(f"{label}: {mismatch}; {advice}, or plan without a profile")
    return profile


def recorded_profile(job: Job, path: Path, digest: str | None) -> Profile | None:
    """Return the profile that a plan was made with."""
    if not path.exists():
        logger.warning("%s, which this plan was made with, is missing; predicting from the preset.", path)
        return None
    profile = _if_it_matches(job, path)
    if profile and digest and profile.digest != digest:
        logger.warning("%s has changed since this plan was made; predicting from it as it is now.", path)
    return profile


def check_profile_destination(path: Path) -> None:
    """Refuse to write a profile over a job or a plan. It may replace an earlier profile, even a damaged one."""
    check_writable(path)
    if kind := kind_of_file(path):
        raise InputError(f"{path}: holds a {kind}, which the profile would overwrite; choose another --out")


def _if_it_matches(job: Job, path: Path) -> Profile | None:
    try:
        profile = Profile.load(path)
    except InputError as error:
        raise InputError(f"{error}; delete this profile, or measure it again with 'realplan profile'") from None
    if mismatch := profile.mismatch(job):
        logger.warning("%s is not used: %s.", path, mismatch)
        return None
    return profile
