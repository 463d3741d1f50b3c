"""Runs a search: it prices the space, tunes the baselines, runs the chains, and lets the simulator choose."""

import logging
import math
import time
from dataclasses import replace

from realplan.planner.cost.hardware.presets import preset_basis
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.values import Values
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.models.lora import Lora
from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.search_summary import (
    LEAST_CP_GAIN,
    LEAST_FUSION_GAIN,
    CpGain,
    MarginCost,
    SearchSummary,
    percent_above,
)
from realplan.planner.report.terminal import seconds
from realplan.planner.search.baselines import tune_baselines
from realplan.planner.search.bound.proofs import Proofs
from realplan.planner.search.fusion.fuse import is_pinned, with_fusion
from realplan.planner.search.margin import best_without_margin, describe_tight_fit
from realplan.planner.search.mcmc.chains import CHAINS, SearchBudget, SearchState, run_chains
from realplan.planner.search.mcmc.kernel import DOES_NOT_FIT
from realplan.planner.search.mcmc.polish import EQUAL, complexity, polish
from realplan.planner.search.offers import offers_for
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.search.space.space import Space
from realplan.planner.search.staleness_estimate import one_step_stale_s
from realplan.planner.spec.cluster import MAX_DEVICES, Cluster
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import runtime_obstacle

logger = logging.getLogger("realplan")

_PROBE = SearchBudget(seed=0, proposals=CHAINS * 8000)
_TRIAL_RANK = 32


def search(
    job: Job, profile: Profile | None, minutes: float, proposals: int | None, seed: int, status: Status = no_status
) -> Plan:
    if job.framework:
        advice = f"use 'realplan search --for {job.framework.name}', or remove this key"
        raise InputError(f"{job.origin.label}: framework: {advice}")
    budget = budget_of(minutes, proposals, seed)
    warn_of_limits(job, profile)
    status("Pricing every layout of every call")
    everything = Space.with_fsdp(CostModel(job, profile))
    whole, without_cp = _best_plans(everything, job, profile, budget, status, static=False)
    status("Trying to fuse calls")
    plan = with_fusion(whole, everything.executable(), seed)
    # The plan with cp may have taken the memory that a fusion needs.
    if without_cp and plan is whole and plan.search and plan.search.unfused and not plan.search.interrupted:
        fused = with_fusion(without_cp, everything.executable(), seed)
        if fused.search and fused.predict().step_s < plan.predict().step_s * (1 - LEAST_FUSION_GAIN):
            fused.search = replace(plan.search, cp=None, margin=fused.search.margin)
            plan = fused
    if not plan.predict().leaves_margin:
        raise DoesNotFitError(f"{job.origin.label}: {_refusal(plan, whole, status)}")
    check_program(plan.program, job.dataflow)
    if plan.search and not plan.search.interrupted:
        plan.search = replace(plan.search, offers=offers_for(plan))
    obstacles = (runtime_obstacle(job, name, call) for name, call in plan.calls.items())
    if job.is_runnable and (obstacle := next(filter(None, obstacles), None)):
        logger.warning("'realplan run' will refuse this plan, because of a pin: %s.", obstacle)
    return plan


def best_plan(
    everything: Space, job: Job, profile: Profile | None, budget: SearchBudget, status: Status, static: bool = False
) -> Plan:
    """Return the best plan of whole calls.

    Where none leaves the job's margin free, it is the one that comes nearest. A `static` plan never reallocates.
    """
    return _best_plans(everything, job, profile, budget, status, static)[0]


def _best_plans(
    everything: Space, job: Job, profile: Profile | None, budget: SearchBudget, status: Status, static: bool
) -> tuple[Plan, Plan | None]:
    """Return the best plan of whole calls, and the best without cp if that is another.

    One that splits sequences unasked must gain enough on the best that does not, which takes a second search.
    """
    plan = _best_in(everything, job, profile, budget, status, static)
    splits = any(plan.calls[call.name].layout.cp > 1 and not pin_of(job, call).cp for call in job.dataflow.calls)
    if not (splits and (summary := plan.search)) or summary.interrupted:
        return plan, None
    space, step_s = everything.executable().without_cp() and everything.without_cp(), plan.predict().step_s
    try:
        plain = space and _best_in(space, job, profile, budget, lambda text: status(f"Without cp. {text}"), static)
    except KeyboardInterrupt:
        plan.search = replace(summary, interrupted=True)
        return plan, None
    if not (plain and plain.search):
        plan.search = replace(summary, cp=CpGain(step_s, None))
        return plan, None
    gain = CpGain(step_s, plain_s := plain.predict().step_s)
    if step_s < plain_s * (1 - LEAST_CP_GAIN):
        plan.search = replace(summary, cp=gain, interrupted=plain.search.interrupted)
        return plan, plain
    # Only the first search's bound covers plans with cp.
    bound_s = min(summary.lower_bound_s, plain_s)
    history = [point._replace(lower_bound_s=min(point.lower_bound_s, bound_s)) for point in plain.search.history]
    plain.search = replace(plain.search, lower_bound_s=bound_s, history=history, cp=gain)
    return plain, None


def _best_in(
    everything: Space, job: Job, profile: Profile | None, budget: SearchBudget, status: Status, static: bool
) -> Plan:
    def report(state: SearchState) -> None:
        best = f"best step {seconds(state.step_s)}" if state.step_s < math.inf else "nothing fits yet"
        if state.step_s < math.inf and state.bound_s:
            best += f", bound {seconds(state.bound_s)} (within {percent_above(state.step_s, state.bound_s)})"
        status(f"Searching: {best}, {state.plans_evaluated / state.search_s / 1e6:.1f}M plans a second")

    def priced(space: Space, choices: Values) -> Plan:
        return Plan(job, *space.decode(choices), profile)

    status("Tuning the baselines; the first search after installing also compiles its kernels, for some 20 s")
    space = everything.executable().static() if static else everything.executable()
    baselines = {} if static else tune_baselines(everything, budget.seed)
    starts = [plan for each in baselines.values() if each and (plan := space.adopt(each.space, each.plan)) is not None]
    proofs = Proofs(space)
    state = run_chains(space.tables, starts, proofs, budget, report)

    finalists = [polish(space.tables, state.finalists[0][1]), *(plan for _, plan in state.finalists)]
    plans = [priced(space, plan) for plan in sorted(finalists, key=lambda plan: complexity(space.tables, plan))]
    if not (fitting := [plan for plan in plans if plan.predict().leaves_margin]):
        nearest = priced(space, state.finalists[0][1])
        if nearest.predict().fits:
            return nearest
        # The nearest may lack host memory, where another lacks only the margin.
        return priced(space, best_without_margin(space, finalists, budget.seed)[1])
    fastest_s = min(plan.predict().step_s for plan in fitting)
    plan = next(plan for plan in fitting if plan.predict().step_s <= fastest_s * (1 + 2 * EQUAL))
    times_s = {
        name: priced(each.space, each.plan).predict().step_s if each else None for name, each in baselines.items()
    }
    assert state.bound_s <= fastest_s * (1 + 1e-6), "a bound can pass a plan only by rounding"
    bound_s, margin = min(state.bound_s, fastest_s), None
    if job.cluster.memory_margin and not state.interrupted:
        score, _ = best_without_margin(space, [*finalists, *proofs.of_any_plan.leads], budget.seed)
        step_s = plan.predict().step_s
        margin = MarginCost(job.cluster.memory_margin, step_s, min(step_s, math.exp(score)))
    plan.search = SearchSummary(
        bound_s,
        state.plans_evaluated,
        state.search_s,
        times_s,
        state.interrupted,
        state.history,
        one_step_stale_s(space),
        margin=margin,
    )
    return plan


def budget_of(minutes: float, proposals: int | None, seed: int) -> SearchBudget:
    if not minutes > 0:
        raise InputError(f"minutes must be above 0, not {minutes}")
    if proposals is not None and proposals < 1:
        raise InputError(f"proposals must be at least 1, not {proposals}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")
    return SearchBudget(seed, proposals, time.monotonic() + 60 * minutes)


def warn_of_limits(job: Job, profile: Profile | None) -> None:
    if profile is None:
        source = "datasheet and fitted preset" if preset_basis(job.cluster) == "calibrated" else "datasheet"
        logger.warning(
            "No profile: planning from the %s %s. 'realplan profile' measures one.", job.cluster.device_name, source
        )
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


def _refusal(plan: Plan, whole: Plan, status: Status) -> str:
    """Say why the search has no plan, and what would give one. `whole` is `plan` before any pinned fusion."""
    job, predicted = plan.job, plan.predict()
    if whole.predict().leaves_margin:
        opening = "pin: with the calls fused as pinned"
        if predicted.fits:
            return f"{opening}, {describe_tight_fit(predicted)}. To keep the margin, unpin the fusion"
        return f"{opening}, no plan found fits: {predicted.shortfall()}. Without fusion one does; loosen the pins"
    status("Finding out how many devices would do")
    advice = _advice_on_size(job, plan.profile, " with the job's margin" if predicted.fits else "")
    if predicted.fits:
        return f"on {job.cluster}, {describe_tight_fit(predicted)}. {advice}"
    advice = _advice_on_lora(job, plan.profile) + advice
    return f"no plan found fits on {job.cluster}. In the smallest, {predicted.shortfall()}. {advice}"


def _probe(job: Job, profile: Profile | None) -> float:
    """Return the best score of a short search."""
    space = Space.with_fsdp(CostModel(job, profile)).executable()
    return run_chains(space.tables, [], None, _PROBE, lambda state: None).score


def _advice_on_lora(job: Job, profile: Profile | None) -> str:
    uses_vllm = any(pin.engine == "vllm" for pin in job.pin.values())
    if job.training.lora or uses_vllm or is_pinned(job) or not job.dataflow.trainer("actor"):
        return ""
    training = job.training.model_copy(update={"lora": Lora(rank=_TRIAL_RANK)})
    if _probe(job.model_copy(update={"training": training}), profile) >= DOES_NOT_FIT:
        return ""
    return f"It fits with LoRA, which trains adapters in place of the weights: --set training.lora.rank={_TRIAL_RANK}. "


def _advice_on_size(job: Job, profile: Profile | None, condition: str) -> str:
    """Double the cluster until a short search finds a plan that leaves the margin, then bisect."""

    def grown(nodes: int) -> Cluster:
        return job.cluster.model_copy(update={"nodes": nodes})

    def probe(nodes: int) -> float:
        return _probe(job.model_copy(update={"cluster": grown(nodes)}), profile)

    too_few = enough = job.cluster.nodes
    most, stalls, score = MAX_DEVICES // job.cluster.devices_per_node, 0, math.inf
    while score >= DOES_NOT_FIT:
        too_few, enough, before = enough, min(2 * enough, most), score
        if enough == too_few or stalls == 2:
            ways_out = "shorten the sequences, loosen a pin, or take devices with more memory"
            return f"More devices do not help{condition}: {ways_out}."
        score = probe(enough)
        stalls = stalls + 1 if score - DOES_NOT_FIT > 0.98 * (before - DOES_NOT_FIT) else 0
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if probe(middle) < DOES_NOT_FIT else (middle, enough)
    unfused = " without the pinned fusion" if is_pinned(job) else ""
    return f"{grown(enough).devices:,} devices would do{condition}{unfused}: --set cluster.nodes={enough}"
