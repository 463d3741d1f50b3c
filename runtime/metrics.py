"""A step's line of `metrics.jsonl`, under verl's names, and its lines of `rollouts.jsonl`."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from realplan.planner.cost.timeline import Event
from realplan.planner.program.instructions import AwaitReallocation, Run, Save, Score, StartReallocation
from realplan.planner.spec.dataflows import REWARD
from realplan.planner.spec.job import Job
from realplan.runtime.controller import StepRecord

_VERL_TIMINGS = {
    "actor_generate": "gen",
    "reward_infer": "reward",
    "reference_infer": "ref",
    "critic_infer": "values",
    "actor_train": "update_actor",
    "critic_train": "update_critic",
}


def end_of_step_s(record: StepRecord) -> float:
    return max(event.end_s for event in record.events if not isinstance(event.instruction, Save))


def step_metrics(job: Job, record: StepRecord, step_s: float, predicted_s: float) -> dict[str, Any]:
    facts = record.samples.values()
    rewards, lengths = [fact[REWARD.name] for fact in facts], [fact["response_tokens"] for fact in facts]
    assignment = next(iter(record.assignments.values()))
    prompts = [
        s.prompt_tokens for replica in range(len(assignment.minibatches[0])) for s in assignment.samples(replica)
    ]
    extras = defaultdict(list)
    for fact in facts:
        for name, value in fact.get("reward_extra", {}).items():
            extras[name].append(value)
    return {
        "step": record.step,
        "timing_s/step": step_s,
        "predicted_s/step": predicted_s,
        **_timings(record.events),
        "critic/score/mean": fmean(rewards),
        "critic/score/max": max(rewards),
        "critic/score/min": min(rewards),
        **{f"reward_extra/{name}/mean": fmean(values) for name, values in extras.items()},
        "prompt_length/mean": fmean(prompts),
        "response_length/mean": fmean(lengths),
        "response_length/max": max(lengths),
        "response_length/clip_ratio": lengths.count(job.lengths.response.max) / len(lengths),
        "perf/total_num_tokens": sum(prompts) + sum(lengths),
        **dict(sorted(record.metrics.items())),
    }


def _timings(events: list[Event]) -> dict[str, float]:
    """An instruction lasts from when its last device reaches it until its last device leaves."""
    by_instruction = defaultdict(list)
    for event in events:
        by_instruction[event.instruction].append(event)
    timings: dict[str, float] = defaultdict(float)
    for instruction, own in by_instruction.items():
        match instruction:
            case Run(call):
                name = _VERL_TIMINGS.get(call.name, call.name)
            case Score():
                name = "reward"
            case StartReallocation() | AwaitReallocation():
                name = "update_weights"
            case _:
                continue
        timings[f"timing_s/{name}"] += max(event.end_s for event in own) - max(event.start_s for event in own)
    return timings


def rollout_lines(record: StepRecord) -> list[dict[str, Any]]:
    keys = ("prompt", "response", "response_tokens", REWARD.name)
    return [
        {"step": record.step, "sample": index, **{key: facts[key] for key in keys}}
        for index, facts in sorted(record.samples.items())
    ]
