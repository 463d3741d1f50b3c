"""Words what a plan with LoRA trains, and what it does with the frozen base."""

from collections.abc import Iterator

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.cost.step.transfers import filled_bytes, reallocation_s
from realplan.planner.program.instructions import Copy, StartReallocation
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.terminal import listed, short_bytes, short_count


def describe_lora(view: PlanView) -> str:
    """Say which adapters the actor has, if any."""
    if not (lora := view.job.training.lora):
        return ""
    targets = listed(list(lora.targets)) if lora.targets else "all linear layers"
    shape = view.job.shapes["actor"]
    experts = f", and {'also' if shape.expert_targets else 'none'} on routed experts" if shape.experts else ""
    return f"The actor is frozen, with LoRA adapters of rank {lora.rank} on {targets}{experts}."


def explain_lora(view: PlanView) -> Iterator[str]:
    """Yield a paragraph on what LoRA spares this plan, if it trains adapters."""
    size = view.prediction.models["actor"]
    if not (view.job.training.lora and size.trained_parameters):
        return
    trained = f"{short_count(size.trained_parameters)} parameters beside the actor's {short_count(size.parameters)}"
    fills = (item for item in view.program.body if isinstance(item, StartReallocation) and item.target.model == "actor")
    yield " ".join(
        [
            f"LoRA trains {trained}, and only those have gradients and optimizer state.",
            *_references(view),
            *(_fill(view, item) for item in fills if view.job.dataflow.keeps_bases),
        ]
    )


def _references(view: PlanView) -> Iterator[str]:
    for run in (run for run in view.runs.values() if run.call.adapters_off):
        sharers = [name for name in _users(view, run.copy) if name != run.call.name]
        weights = f"the weights of {listed(sharers)}" if sharers else "a copy of its own"
        yield f"{run.call.name} is the actor with its adapters off, on {weights}."


def _fill(view: PlanView, fill: StartReallocation) -> str:
    users = listed(_users(view, fill.target)) or "the tail"
    whole = StartReallocation(fill.source, fill.target)
    all_weights = short_bytes(round(filled_bytes(view.costs, whole)))
    if not fill.adapters_only:
        return f"The copy for {users} is freed after use, so each step fills all its {all_weights} a device."
    adapters = short_bytes(round(filled_bytes(view.costs, fill)))
    saved_s = reallocation_s(view.costs, whole) - reallocation_s(view.costs, fill)
    return (
        f"The copy for {users} keeps its base, so each step fills only {adapters} of its {all_weights} a device, "
        f"which takes {rough_seconds(saved_s)} less."
    )


def _users(view: PlanView, copy: Copy) -> list[str]:
    return [name for name, run in view.runs.items() if run.copy == copy]
