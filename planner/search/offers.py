"""Prices a plan with what its job has not asked for: the levers against the long tail, and vLLM."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import generation_prices
from realplan.planner.cost.calls.workload import drain
from realplan.planner.cost.model import CostModel
from realplan.planner.errors import InputError
from realplan.planner.plan import Plan
from realplan.planner.report.offers import WORTH_OFFERING, DraftsOffer, Offers, PartialRolloutsOffer, VllmOffer
from realplan.planner.search.space.candidates import with_open_budgets
from realplan.planner.search.space.drafting import best_drafts
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.generation_engine import with_vllm
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import layout_of
from realplan.planner.spec.recomputation import with_recomputation_of
from realplan.planner.spec.variants import with_acceptance, with_partial_rollouts
from realplan.planner.spec.vllm_rules import is_ruled_out, vllm_obstacle

# Without a measurement, drafts are priced at this acceptance.
TRIAL_ACCEPTANCE = 0.5
# The limits that are tried cut the longest response into about so many parts.
_PARTS = (2, 4, 8)
# A lower limit makes tokens older, so it must shorten the step by this share to be preferred.
_WORTH_AGE = 0.1
# vLLM is priced in the whole plan at so many degrees of TP, which are its fastest alone.
_VLLM_TRIALS = 2


class _Generation(NamedTuple):
    job: Job
    entry: CallEntry
    time_s: float


def offers_for(plan: Plan) -> Offers:
    """Return what partial rollouts, drafts and vLLM would gain on the plan's devices. A new search may gain more."""
    offers = Offers()
    if limited := with_a_limit(plan):
        prediction, tokens = limited.predict(), limited.job.training.partial_rollout_tokens or 0
        ages = (getattr(prediction.rollouts, name) for name in ("stale_token_share", "mean_age", "max_age"))
        offers = offers._replace(partial_rollouts=PartialRolloutsOffer(tokens, prediction.step_s, *ages))
    if drafting := with_drafts(plan):
        tokens = drafting.calls[_generator(plan)].options.draft_tokens
        offers = offers._replace(speculation=DraftsOffer(TRIAL_ACCEPTANCE, tokens, drafting.predict().step_s))
    return offers._replace(vllm=_vllm_offer(plan))


def _vllm_offer(plan: Plan) -> VllmOffer | None:
    """Price the plan with vLLM in place of the native engine, unless it cannot run or nothing says how fast it is."""
    if not ((call := plan.job.dataflow.generator) and plan.job.is_runnable):
        return None
    if (pin := plan.job.pin.get(call.name, CallEntry())).engine or vllm_obstacle(plan.job, call, pin):
        return None
    if plan.job.cluster.is_cpu and not CostModel(plan.job, plan.profile).timed_steps(call.model, "vllm", 1):
        return None
    job = with_vllm(plan.job)
    own, pin, costs = plan.calls[call.name], job.pin[call.name], CostModel(job, plan.profile)
    entry = pin.model_copy(update={"devices": own.layout.mesh, "tail": None})
    trials = []
    for tp in (pin.tp,) if pin.tp else job.shapes[call.model].tp_degrees(job.cluster.widest_tp):
        with suppress(ValueError):
            if not is_ruled_out(job, call, pin, tp=tp):
                trials.append(_priced(job, costs, call.name, entry.model_copy(update={"tp": tp})))
    fastest = [trial.entry for trial in sorted(trials, key=lambda trial: trial.time_s)[:_VLLM_TRIALS]]
    # Its graphs and communicators last, and may need room that the other calls' budgets have taken.
    if not (best := _fastest_variant(plan, job, fastest) or _fastest_variant(plan, job, fastest, reopens=True)):
        return VllmOffer()
    return VllmOffer(best.predict().step_s, best.calls[call.name].layout.tp, job.training != plan.job.training)


def with_a_limit(plan: Plan) -> Plan | None:
    """Return the plan with partial rollouts, if its job has none and they would gain."""
    costs = CostModel(plan.job, plan.profile)
    if not plan.job.dataflow.generator or plan.job.training.partial_rollout_tokens:
        return None
    if not (trials := [_fastest_generation(plan, job) for job in _limited_jobs(plan.job, costs)]):
        return None
    least_s = min(trial.time_s for trial in trials)
    margin_s = _WORTH_AGE * max(least_s, plan.predict().step_s - _generation_s(plan) + least_s)
    return _if_it_gains(plan, next(trial for trial in trials if trial.time_s <= least_s + margin_s))


def with_drafts(plan: Plan) -> Plan | None:
    """Return the plan with drafts at the trial acceptance, if no other is known and they would gain."""
    if not plan.job.dataflow.generator or CostModel(plan.job, plan.profile).acceptance is not None:
        return None
    generation = _fastest_generation(plan, with_acceptance(plan.job, TRIAL_ACCEPTANCE))
    return _if_it_gains(plan, generation) if generation.entry.draft_tokens else None


def _limited_jobs(job: Job, costs: CostModel) -> Iterator[Job]:
    """Yield the job with some powers of two as its limit, the highest first, if it can take one."""
    assert job.dataflow.generator
    if costs.job.lengths.response.is_at_cap:
        return
    longest = 1 + drain(costs.job.lengths.response, job.dataflow.generator.sequences).steps.sum()
    with suppress(ValueError):
        for parts in _PARTS:
            yield with_partial_rollouts(job, 2 ** max(0, round(math.log2(longest / parts))))


def _fastest_generation(plan: Plan, job: Job) -> _Generation:
    """Return the job's fastest generation on the plan's devices, with the plan's TP or a narrower one."""
    name, costs = _generator(plan), CostModel(job, plan.profile)
    call, pin, own = job.dataflow[name], job.pin.get(name, CallEntry()), plan.calls[name]
    opened = {key: getattr(pin, key) for key in ("kv_cache_gib", "draft_tokens")} | {"tail": None, "dp": None}
    entry, trials = own.to_entry().model_copy(update=opened), []
    for tp in (own.layout.tp,) if pin.tp or pin.dp else job.shapes[call.model].tp_degrees(own.layout.tp):
        with suppress(ValueError):
            trials.append(_priced(job, costs, name, entry.model_copy(update={"tp": tp})))
    return min(trials, key=lambda trial: trial.time_s)


def _priced(job: Job, costs: CostModel, name: str, entry: CallEntry) -> _Generation:
    call, drafting = job.dataflow[name], with_best_drafts(costs, name, entry)
    prices = generation_prices(LayoutBatch.of(costs, call.model, layout_of(job, name, entry)), call, drafting, None)
    return _Generation(job, drafting, float(prices.time_s.min()))


def with_best_drafts(costs: CostModel, name: str, entry: CallEntry) -> CallEntry:
    """Return a generating call's entry with the `draft_tokens` that a search would give it, unless it has some."""
    call = costs.job.dataflow[name]
    layouts = LayoutBatch.of(costs, call.model, layout_of(costs.job, name, entry))
    drafts = best_drafts(layouts, call, entry, np.full((1, 1), costs.fillable_bytes))
    return entry.model_copy(update={"draft_tokens": int(drafts.item()) or None})


def _if_it_gains(plan: Plan, generation: _Generation) -> Plan | None:
    """Return the plan with this generation, or with its own TP where that is faster once memory is counted."""
    step_s, name = plan.predict().step_s, _generator(plan)
    if _generation_s(plan) - generation.time_s < WORTH_OFFERING * step_s:
        return None
    degrees = {generation.entry.tp, plan.calls[name].layout.tp}
    best = _fastest_variant(plan, generation.job, [generation.entry.model_copy(update={"tp": tp}) for tp in degrees])
    return best if best and best.predict().step_s < step_s * (1 - WORTH_OFFERING) else None


def _fastest_variant(plan: Plan, job: Job, generations: list[CallEntry], reopens: bool = False) -> Plan | None:
    """Return the fastest plan that has one of these in place of its generation, and leaves the margin.

    With `reopens`, the other calls' budgets are chosen again.
    """
    stated = {name: placement.to_entry() for name, placement in plan.calls.items()}
    if reopens:
        stated = {name: with_open_budgets(entry, job, name) for name, entry in stated.items()}
    entries, order = with_recomputation_of(job, stated, plan.order)
    fitting = []
    for entry in generations:
        with suppress(InputError):
            variant = Plan(job, entries | {_generator(plan): entry}, order, plan.profile)
            fitting += [variant] if variant.predict().leaves_margin else []
    return min(fitting, key=lambda variant: variant.predict().step_s, default=None)


def _generator(plan: Plan) -> str:
    assert plan.job.dataflow.generator
    return plan.job.dataflow.generator.name


def _generation_s(plan: Plan) -> float:
    return plan.predict().calls[_generator(plan)].time_s
