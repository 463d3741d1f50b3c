"""Divides a predicted step into the stages that logs time. They go by verl's names."""

from collections.abc import Collection, Mapping

from realplan.planner.plan import Plan
from realplan.planner.program.instructions import Instruction, Offload, Reload, Run, Score, StartReallocation
from realplan.planner.spec.dataflow import Call

# The timers that follow one another in a step, unless it is asynchronous.
TIMED_STAGES = (
    *("gen", "update_weights", "sleep_and_wake", "reward", "old_log_prob", "ref", "values", "adv"),
    *("update_critic", "update_actor"),
)

_INFERENCE = {"actor": "old_log_prob", "reference": "ref", "critic": "values", "reward": "reward"}


def stage_of(call: Call) -> str:
    """Return the stage that a call is timed in. A further model, such as `reward_safety`, goes with its role."""
    role = call.role.partition("_")[0]
    if call.verb == "generate":
        return "gen"
    return f"update_{role}" if call.verb == "train" else _INFERENCE[role]


def predicted_stages(plan: Plan) -> dict[str, float]:
    """Return the predicted seconds of each stage that the plan has, and of the step, which they need not add up to."""
    prediction, framework = plan.predict(), plan.job.framework
    # slime and AReaL time their sleeping and waking apart. The others load and offload inside the timer of the call.
    times_offloading = not (framework and framework.name in ("slime", "areal"))
    events = list({id(event.instruction): event for event in prediction.timeline}.values())
    body, stages_s = [event.instruction for event in events], dict[str, float]()
    for index, event in enumerate(events):
        owner = _served(body, index) if times_offloading else event.instruction
        if stage := _stage(owner):
            stages_s[stage] = stages_s.get(stage, 0.0) + event.end_s - event.start_s
    return {stage: stages_s[stage] for stage in sorted(stages_s, key=_position)} | {"step": prediction.step_s}


def comparable(predicted: Mapping[str, float], measured: Collection[str]) -> dict[str, float]:
    """Return the predictions as a log with these stages has them. Without a timer of its own, the sync is in `gen`."""
    stages_s = dict(predicted)
    if "update_weights" not in measured and "gen" in stages_s:
        stages_s["gen"] += stages_s.pop("update_weights", 0.0)
    return stages_s


def _position(stage: str) -> int:
    return TIMED_STAGES.index(stage if stage in TIMED_STAGES else "update_actor")


def _stage(instruction: Instruction) -> str | None:
    match instruction:
        case Run(call):
            return stage_of(call)
        case Score():
            return "reward"
        case StartReallocation():
            return "update_weights"
        case Offload() | Reload():
            return "sleep_and_wake"
    return None


def _served(body: list[Instruction], index: int) -> Instruction:
    """Return the run or the reallocation that a reload comes before, or an offload after. Others serve themselves."""
    item = body[index]
    if not isinstance(item, Reload | Offload):
        return item
    around = body[index:] + body[:index]
    others = around if isinstance(item, Reload) else reversed(around)
    return next((use for use in others if isinstance(use, Run | StartReallocation) and item.copy in use.copies), item)
