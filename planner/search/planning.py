"""A search from end to end: price the space, run the chains, and let the simulator choose among the finalists."""

import logging
import math
from dataclasses import dataclass

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile import Profile
from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.terminal import seconds
from realplan.planner.search.chains import CHAINS, Standing, run_chains
from realplan.planner.search.kernel import DOES_NOT_FIT
from realplan.planner.search.space import Space
from realplan.planner.spec.cluster import MAX_DEVICES, Cluster
from realplan.planner.spec.errors import DoesNotFitError, InputError
from realplan.planner.spec.job import Job

logger = logging.getLogger("realplan")

_PROBE_PROPOSALS = CHAINS * 20_000


@dataclass(frozen=True)
class Result:
    plan: Plan
    standing: Standing


def search(
    job: Job,
    profile: Profile | None,
    minutes: float,
    proposals: int | None,
    seed: int,
    status: Status = no_status,
) -> Result:
    _check_arguments(minutes, proposals, seed)
    _warn_of_limits(job, profile)

    def report(standing: Standing) -> None:
        best = f"best step {seconds(standing.step_s)}" if standing.step_s else "nothing fits yet"
        status(f"Searching: {best} after {standing.plans_evaluated:,} plans")

    status("Pricing every layout of every call")
    space = Space.of(CostModel(job, profile))
    status("Starting the search; the first one after installing compiles it, which takes some seconds")
    standing = run_chains(space.tables, seed, proposals, minutes * 60, report)
    finalists = [Plan(job, *space.decode(choices), profile) for _, choices in standing.finalists]
    fitting = [plan for plan in finalists if plan.predict().fits]
    if not fitting:
        status("Nothing fits; finding out how many devices would do")
        raise DoesNotFitError(
            f"{job.origin.label}: no plan found fits on {job.cluster}. In the smallest, "
            f"{finalists[0].predict().shortfall()}. {_way_out(job, profile, standing.score)}"
        )
    fastest_s = min(plan.predict().step_s for plan in fitting)
    # Finalists come in the kernel's order, which breaks ties toward less work.
    plan = next(plan for plan in fitting if plan.predict().step_s <= fastest_s * (1 + 1e-5))
    check_program(plan.program, job.dataflow)
    return Result(plan, standing)


def _check_arguments(minutes: float, proposals: int | None, seed: int) -> None:
    if not minutes > 0:
        raise InputError(f"minutes must be above 0, not {minutes}")
    if proposals is not None and proposals < 1:
        raise InputError(f"proposals must be at least 1, not {proposals}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")


def _warn_of_limits(job: Job, profile: Profile | None) -> None:
    if profile is None:
        logger.warning(
            "No profile: planning from the %s datasheet. 'realplan profile' measures one.", job.cluster.device_name
        )
    if mismatch := job.vocabulary_mismatch():
        logger.warning("'realplan run' will refuse this job: %s.", mismatch)
    for family in sorted({shape.family for shape in job.shapes.values() if not shape.runnable}):
        logger.warning("%s models can be planned, but 'realplan run' cannot execute them.", family)


def _way_out(job: Job, profile: Profile | None, score: float) -> str:
    """Double the cluster until a short search finds a fit, then bisect."""

    def grown(nodes: int) -> Cluster:
        return job.cluster.model_copy(update={"nodes": nodes})

    def probe(nodes: int) -> float:
        space = Space.of(CostModel(job.model_copy(update={"cluster": grown(nodes)}), profile))
        return run_chains(space.tables, 0, _PROBE_PROPOSALS, math.inf, lambda standing: None).score

    too_few = enough = job.cluster.nodes
    most, stalls = MAX_DEVICES // job.cluster.devices_per_node, 0
    while score >= DOES_NOT_FIT:
        too_few, enough, before = enough, min(2 * enough, most), score
        if enough == too_few or stalls == 2:
            return "More devices do not help: shorten the sequences, loosen a pin, or take devices with more memory."
        score = probe(enough)
        stalls = stalls + 1 if score - DOES_NOT_FIT > 0.98 * (before - DOES_NOT_FIT) else 0
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if probe(middle) < DOES_NOT_FIT else (middle, enough)
    return f"{grown(enough).devices:,} devices would do: --set cluster.nodes={enough}"
