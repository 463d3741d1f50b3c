"""Explains why a plan's step takes as long as it does, in a few sentences."""

from realplan.planner.cost.calls.cache import kv_bytes_per_token, state_tokens
from realplan.planner.cost.calls.flow_work import flow_of
from realplan.planner.cost.calls.generation import running_and_cached
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.step.rounding import rough_gib, rough_seconds
from realplan.planner.program.instructions import Run, Score
from realplan.planner.report.analysis.breakdown import WAITING, limits_of_decoding
from realplan.planner.report.blocks import Block, Heading, Paragraph
from realplan.planner.report.levers import explain_levers
from realplan.planner.report.lora import explain_lora
from realplan.planner.report.plan_view import USE_LABELS, PlanView
from realplan.planner.report.terminal import listed, short_bytes
from realplan.planner.report.turns import explain_turns
from realplan.planner.units import GIB

# A cause is named as a call's limit from this share of its time.
_NOTABLE = 0.1
_VISIBLE = 0.005


def why(view: PlanView) -> list[Block]:
    sentences = [_critical_path(view), _device_time(view), " ".join(_limits(view))]
    sentences += [*_states(view), *explain_turns(view), *explain_levers(view), *explain_lora(view), _memory(view)]
    return [Heading("Why this plan"), *map(Paragraph, sentences)]


def _critical_path(view: PlanView) -> str:
    spans, steps = view.critical_path
    links, moving_s = [], 0.0
    named = {run.call for span in spans if isinstance(span.instruction, Run) for run in span.instruction.members}
    for span in spans:
        if isinstance(span.instruction, Run | Score) and span.time_s > 0:
            name = span.instruction.label if isinstance(span.instruction, Run) else USE_LABELS["reward function"]
            links.append(f"{name} ({rough_seconds(span.time_s)})")
        else:
            moving_s += span.time_s
    chain = ", then ".join(links) or "no call"
    moving = f", with {rough_seconds(moving_s)} of moving weights and data" if moving_s else ""
    others = " Speeding up another call gains nothing." if len(named) < len(view.runs) else ""
    if (flow := flow_of(view.costs)) and flow.streamed_parts and view.job.dataflow.generator in named:
        others = " The rollout's time includes any waits for its trainer."
    return f"The critical path{f', over {steps} steps,' if steps > 1 else ''} is {chain}{moving}.{others}"


def _device_time(view: PlanView) -> str:
    generating_s = sum(
        view.breakdowns[span.instruction.call.name].shares["compute"] * span.device_s
        for span in view.spans
        if isinstance(span.instruction, Run) and span.instruction.call.verb == "generate"
    )
    generating = generating_s / (view.prediction.step_s * view.job.cluster.devices)
    uses = view.device_time | {"compute": view.device_time["compute"] - generating, "prefill and decoding": generating}
    shares = sorted(uses.items(), key=lambda item: -item[1])
    parts = [f"{share:.0%} {USE_LABELS.get(use, use)}" for use, share in shares if share >= _VISIBLE]
    return f"The devices' time is {listed(parts)}."


def _limits(view: PlanView) -> list[str]:
    sentences, computing = [], []
    for name, breakdown in view.breakdowns.items():
        run, losses = view.runs[name], {**breakdown.shares, "compute": 0.0, "memory": breakdown.for_memory}
        if (pair := view.pairs.get(name)) and pair.call != run.call:
            continue
        generates, label = run.call.verb == "generate", (pair or run).label
        stages = " and ".join(dict.fromkeys(str(member.layout.pp) for member in (pair or run).members))
        reasons = {
            "communication": "to communication",
            "bubbles": f"to bubbles in its {stages} stages",
            "tail": _to_long_responses(view) if generates else "waiting for its busiest replica",
            WAITING: USE_LABELS[WAITING],
            "memory": "to a full KV cache" if generates else "to recomputation",
        }
        notable = sorted((cause for cause in losses if losses[cause] >= _NOTABLE), key=lambda cause: -losses[cause])
        if generates and (limit := _decoding(view, run)):
            sentences.append(limit)
        if notable:
            sentences.append(f"{label} loses {listed([f'{losses[cause]:.0%} {reasons[cause]}' for cause in notable])}.")
        elif not generates:
            computing.append(label)
    return [f"Compute limits {listed(computing)}.", *sentences] if computing else sentences


def _to_long_responses(view: PlanView) -> str:
    flow = flow_of(view.costs)
    if view.job.training.partial_rollout_tokens or (flow and flow.unfinished == "resumed"):
        return "to long responses, with their larger caches and new prefills"
    return "waiting for its longest responses"


def _decoding(view: PlanView, run: Run) -> str:
    shares = limits_of_decoding(view.costs, run)
    limits = sorted((limit for limit in shares if shares[limit] >= _NOTABLE), key=lambda limit: -shares[limit])
    if not limits:
        return ""
    names = ["the host" if limit == "host" else limit for limit in limits]
    if len(limits) > 1:
        names = [f"{name} ({shares[limit]:.0%})" for name, limit in zip(names, limits, strict=True)]
    communicates = view.breakdowns[run.call.name].shares["communication"] >= _NOTABLE
    return (
        f"{'Communication aside, decoding' if communicates else 'Decoding'} in {run.label} is bound by {listed(names)}."
    )


def _states(view: PlanView) -> list[str]:
    """Say what a recurrent state takes of each generating call's cache, and how many sequences that lets start."""
    sentences = []
    for run in (run for run in view.runs.values() if run.call.verb == "generate"):
        layouts, drafts = LayoutBatch.of(view.costs, run.call.model, run.layout), run.options.draft_tokens
        running, cached = (values[:1] for values in running_and_cached(layouts, run.call, drafts))
        if not (layouts.cache.state_bytes and running.size):
            continue
        tokens, token_bytes = state_tokens(layouts, drafts), kv_bytes_per_token(layouts)
        worth = f", as much as {tokens:,.0f} tokens of KV cache" if layouts.cache.token_bytes else ""
        share = min(1, (run.options.kv_cache_gib or 0) * GIB / token_bytes / cached.item())
        count = round(running.item())
        room = f"all {count:,}" if share == 1 else f"about {max(1, int(share * count)):,} of the {count:,}"
        sentences.append(
            f"In {run.label} each running sequence keeps {short_bytes(round(tokens * token_bytes))} of recurrent state "
            f"on a device{worth}. The cache has room for {room} that a replica starts with."
        )
    return sentences


def _memory(view: PlanView) -> str:
    peak = view.prediction.peak
    moment = f"in {peak.instruction.label}" if isinstance(peak.instruction, Run) else "between calls"
    largest = sorted(peak.tensors.items(), key=lambda item: -item[1])[:3]
    parts = [f"{label} ({rough_gib(size / GIB)} GiB)" for label, size in largest]
    return f"Memory peaks {moment} on device {peak.device}, where the most goes to {listed(parts)}."
