"""Explains what each lever against the long tail does for a plan, by pricing generation without it."""

from collections.abc import Iterator
from dataclasses import replace

from realplan.planner.cost.calls.flow_work import flow_of, periods_for, with_flow
from realplan.planner.cost.calls.rollouts import steady_state_of
from realplan.planner.cost.calls.run_cost import cost_of
from realplan.planner.cost.engine_model import Flow
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.rounding import rough, rough_seconds
from realplan.planner.program.instructions import Run, StartReallocation
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.rollout_cells import describe_ages
from realplan.planner.spec.dataflow import RECOMPUTED_LOGPROBS
from realplan.planner.spec.job import Job
from realplan.planner.spec.variants import without_dynamic_sampling, without_partial_rollouts

_UNFINISHED = {
    "awaited": "are awaited",
    "dropped": "are dropped, which changes learning",
    "resumed": "go on under newer weights, and are prefilled again",
}


def levers_in_use(view: PlanView) -> list[str]:
    """Name the levers that change how the plan's generation empties its batch."""
    used = {
        "partial rollouts": view.job.training.partial_rollout_tokens,
        "dynamic sampling": _filters(view),
        "drafts": any(run.options.draft_tokens for run in view.runs.values()),
        "the tail's own TP": any(run.paused_in for run in view.program.runs),
    }
    return [lever for lever, is_used in used.items() if is_used]


def explain_levers(view: PlanView) -> Iterator[str]:
    """Yield a paragraph for each lever that the plan uses."""
    if not (generator := view.job.dataflow.generator):
        return
    if view.job.training.partial_rollout_tokens:
        yield _partial_rollouts(view, view.runs[generator.name])
    if _filters(view):
        yield _dynamic_sampling(view, view.runs[generator.name])
    if flow := flow_of(view.costs):
        yield _frameworks_flow(view, view.runs[generator.name], flow)
    yield from (_drafts(view, run) for run in view.runs.values() if run.options.draft_tokens)
    yield from (_wider_tail(view, run) for run in view.program.runs if run.paused_in)


def _filters(view: PlanView) -> bool:
    return bool(view.job.algorithm.dynamic_sampling and not view.job.framework)


def _partial_rollouts(view: PlanView, run: Run) -> str:
    job, figures = view.job, view.prediction.rollouts
    again = steady_state_of(job).prefilled_again_tokens / run.call.sequences
    calls_s = {call: view.prediction.calls[call.name].time_s for call in job.dataflow.calls}
    passes = [
        f" {call.name} ({rough_seconds(time_s)}) recomputes their log-probabilities for the loss."
        for call, time_s in calls_s.items()
        if RECOMPUTED_LOGPROBS in call.outputs
    ]
    limit = job.training.partial_rollout_tokens or 0
    times = _with_and_without(view, run, without_partial_rollouts(job))
    effect = f"Partial rollouts stop no response here, but let surplus groups wait for the next step, so {times}."
    if limit < job.lengths.response.max:
        effect = (
            f"Partial rollouts stop a response after {limit:,} tokens, and it goes on in the next step, so {times}. "
            f"That includes prefilling about {rough(again)} tokens again for each sample that is trained on."
        )
    ages = describe_ages(figures.stale_token_share or 0, figures.mean_age or 0, figures.max_age)
    return f"{effect} {ages}.{''.join(passes)}"


def _dynamic_sampling(view: PlanView, run: Run) -> str:
    figures = view.prediction.rollouts
    rounds = f"{figures.rounds:.2g}"
    return (
        f"Dynamic sampling starts about {figures.groups_started:,.0f} groups to train on {view.job.batch.prompts:,}, "
        f"{'mostly in one round' if rounds == '1' else f'in {rounds} rounds on average'}, "
        f"so {_with_and_without(view, run, without_dynamic_sampling(view.job))}."
    )


def _frameworks_flow(view: PlanView, run: Run, flow: Flow) -> str:
    prompts, plain_s = view.job.batch.prompts, cost_of(with_flow(view.costs, None), run).time_s
    started = round(periods_for(view.job, flow).started * prompts)
    surplus = f"A step starts about {started:,} groups to train on {prompts:,}. " if started > prompts else ""
    return (
        f"{surplus}Responses that are still running when a step has its batch {_UNFINISHED[flow.unfinished]}. "
        f"So {run.call.name} takes {rough_seconds(view.prediction.calls[run.call.name].time_s)}, where decoding one "
        f"batch to its end would take {rough_seconds(plain_s)} in this layout."
    )


def _with_and_without(view: PlanView, run: Run, plain: Job) -> str:
    plain_s = cost_of(CostModel(plain, view.costs.profile), run).time_s
    return _in_place_of(view, run, plain_s)


def _in_place_of(view: PlanView, run: Run, plain_s: float) -> str:
    aside = ", its tail aside" if view.placements[run.call.name].tail else ""
    times = f"{rough_seconds(cost_of(view.costs, run).time_s)} in place of {rough_seconds(plain_s)}"
    return f"{run.call.name} takes {times} in this layout{aside}"


def _drafts(view: PlanView, run: Run) -> str:
    plain_s = cost_of(view.costs, replace(run, options=replace(run.options, draft_tokens=0))).time_s
    tokens = run.options.draft_tokens
    return f"With drafts of up to {tokens} token{'s' * (tokens > 1)}, {_in_place_of(view, run, plain_s)}."


def _wider_tail(view: PlanView, resumed: Run) -> str:
    whole = view.runs[resumed.call.name]
    paused_s = cost_of(view.costs, replace(whole, samples="finished", tail=resumed.tail)).time_s
    in_place_s = cost_of(view.costs, whole).time_s - paused_s
    moving_s = sum(
        span.time_s
        for span in view.spans
        if isinstance(span.instruction, StartReallocation)
        and (span.instruction.source, span.instruction.target) == (whole.copy, resumed.copy)
    )
    weights = f"Reallocating the weights for it takes {rough_seconds(moving_s)}"
    return (
        f"The tail of {resumed.call.name} takes {rough_seconds(cost_of(view.costs, resumed).time_s)} at tp "
        f"{resumed.layout.tp}, with its new prefill, and would take {rough_seconds(in_place_s)} if it stayed at tp "
        f"{whole.layout.tp}. {weights if moving_s else 'It shares the weights of a call in that layout'}."
    )
