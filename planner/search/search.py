"""Runs a search as a user asks for it: it checks the arguments, warns of limits, and returns a plan or refuses."""

import logging
import time
from dataclasses import replace
from functools import cache
from numbers import Real

from realplan.planner.cost.hardware.presets import preset_basis
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.report.progress import Status, no_status
from realplan.planner.search.best_plan import best_fused_plan
from realplan.planner.search.mcmc.chains import SearchBudget
from realplan.planner.search.offers import offers_for
from realplan.planner.search.refusal import refusal
from realplan.planner.search.space.space import Space
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import runtime_obstacle

logger = logging.getLogger("realplan")


def search(
    job: Job, profile: Profile | None, minutes: float, proposals: int | None, seed: int, status: Status = no_status
) -> Plan:
    if job.framework:
        advice = f"use 'realplan search --for {job.framework.name}', or remove this key"
        raise InputError(f"{job.origin.label}: framework: {advice}")
    budget = budget_of(minutes, proposals, seed)
    warn_of_limits(job, profile)
    status("Pricing every layout of every call")
    plan, whole = best_fused_plan(Space.with_fsdp(CostModel(job, profile)), job, profile, budget, status)
    if not plan.predict().leaves_margin:
        raise DoesNotFitError(f"{job.origin.label}: {refusal(plan, whole, status)}")
    check_program(plan.program, job.dataflow)
    if plan.search and not plan.search.interrupted:
        plan.search = replace(plan.search, offers=offers_for(plan))
    obstacles = (runtime_obstacle(job, name, call) for name, call in plan.calls.items())
    if job.is_runnable and (obstacle := next(filter(None, obstacles), None)):
        logger.warning("'realplan run' will refuse this plan, because of a pin: %s.", obstacle)
    return plan


def budget_of(minutes: float, proposals: int | None, seed: int) -> SearchBudget:
    for name, value in (("minutes", minutes), ("proposals", 0 if proposals is None else proposals), ("seed", seed)):
        if not isinstance(value, Real):
            raise InputError(f"{name} must be a number, not {value!r:.60}")
    if not minutes > 0:
        raise InputError(f"minutes must be above 0, not {minutes}")
    if proposals is not None and proposals < 1:
        raise InputError(f"proposals must be at least 1, not {proposals}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")
    return SearchBudget(seed, proposals, time.monotonic() + 60 * minutes)


def warn_of_limits(job: Job, profile: Profile | None) -> None:
    if profile is None:
        _warn_of_preset(job.cluster.device_name, preset_basis(job.cluster))
    elif profile.with_observed_lengths(job) is not job:
        logger.warning("Planning with the lengths that the profile learned from a run, in place of the job's.")
    for remark in job.models.remarks_on_towers():
        logger.warning("%s", remark)
    if mismatch := job.vocabulary_mismatch():
        logger.warning("'realplan run' will refuse this job unless the tokenizer is the same: %s.", mismatch)
    for family in sorted({shape.family for shape in job.shapes.values() if not shape.runnable}):
        logger.warning(
            "%s models can be planned, but 'realplan run' cannot execute them. The search prices Megatron and vLLM.",
            family,
        )


@cache
def _warn_of_preset(device: str, basis: str) -> None:
    """Warn once in a process, which may search many times. Each prediction states its basis anyway."""
    source = "datasheet and fitted preset" if basis == "calibrated" else "datasheet"
    logger.warning("No profile: planning from the %s %s. 'realplan profile' measures one.", device, source)
