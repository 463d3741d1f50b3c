"""Finds the best plan of a priced space: it tunes the baselines, runs the chains, and lets the simulator choose."""

import math
from dataclasses import replace

from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.values import Values
from realplan.planner.plan import Plan
from realplan.planner.report.progress import Status
from realplan.planner.report.search_summary import (
    LEAST_CP_GAIN,
    LEAST_FUSION_GAIN,
    CpGain,
    MarginCost,
    SearchSummary,
    percent_above,
)
from realplan.planner.report.terminal import seconds
from realplan.planner.search.baselines import needed_devices, tune_baselines
from realplan.planner.search.bound.proofs import Proofs
from realplan.planner.search.fusion.fuse import is_pinned, with_fusion
from realplan.planner.search.margin import best_without_margin
from realplan.planner.search.mcmc.chains import SearchBudget, SearchState, run_chains
from realplan.planner.search.mcmc.compilation import announcing_compilation
from realplan.planner.search.mcmc.polish import EQUAL, complexity, polish
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.search.space.space import Space
from realplan.planner.search.staleness_estimate import one_step_stale_s
from realplan.planner.spec.job import Job


def best_fused_plan(
    everything: Space, job: Job, profile: Profile | None, budget: SearchBudget, status: Status
) -> tuple[Plan, Plan]:
    """Return the best plan, with calls fused where that gains or is pinned, and the best of whole calls."""
    whole, without_cp = _best_plans(everything, job, profile, budget, status, static=False)
    plan = with_fusion(whole, everything.executable(), budget.seed, status)
    if not (without_cp and (summary := plan.search) and summary.unfused) or summary.interrupted or is_pinned(job):
        return plan, whole
    # The plan with cp may have taken the memory that a fusion needs.
    fused = with_fusion(without_cp, everything.executable(), budget.seed)
    assert fused.search
    if fused.predict().step_s < plan.predict().step_s * (1 - LEAST_FUSION_GAIN):
        fused.search = replace(summary, cp=None, margin=fused.search.margin)
        return fused, whole
    plan.search = replace(summary, interrupted=fused.search.interrupted)
    return plan, whole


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
    with announcing_compilation(status):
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

    status("Tuning the baselines")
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
        needed_devices=needed_devices(job),
    )
    return plan
