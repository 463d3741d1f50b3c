"""Makes a step's line of `metrics.jsonl`, under verl's names, and its lines of `rollouts.jsonl`."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import filterfalse
from statistics import fmean
from typing import Any

from realplan.planner.cost.step.events import Event
from realplan.planner.program.instructions import AwaitReallocation, Run, Score, StartReallocation
from realplan.planner.spec.builtin_dataflows import REWARD
from realplan.planner.spec.job import Job
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.samples.ages import tokens_by_age
from realplan.runtime.samples.batch import RolloutBatch, Tally
from realplan.runtime.samples.sample import Sample

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {"mean": fmean, "max": max, "min": min}
VERL_TIMINGS = {
    "actor_generate": "gen",
    "reward_infer": "reward",
    "reference_infer": "ref",
    "critic_infer": "values",
    "actor_train": "update_actor",
    "critic_train": "update_critic",
}


def step_metrics(job: Job, record: PhaseRecord, step_s: float, predicted_s: float) -> dict[str, Any]:
    return {
        "step": record.phase.step,
        "timing_s/step": step_s,
        "predicted_s/step": predicted_s,
        **_timings(record.events),
        **sample_metrics(job, [record], score="critic/score"),
        **_ages(job, record),
        **_groups(job, record.rollouts.tally),
        **record.drafts.metrics(),
        **({"environment/restarts": record.restarts} if job.environment else {}),
        "perf/total_num_tokens": sum(sample.tokens for sample in samples_of(job, record)),
        **dict(sorted((record.metrics | means_of([record])).items())),
    }


def rollout_lines(job: Job, record: PhaseRecord) -> list[dict[str, Any]]:
    if not (generator := job.dataflow.generator):
        return []
    rollouts, lines = record.rollouts, []
    # Another generator's scores are numbered by its own samples.
    keys = [key.name for call in job.dataflow.calls if call.tokens == generator.tokens for key in call.outputs]
    scores = {key: rollouts.scores[key] for key in keys if rollouts.scores.get(key)}
    for place, sample in enumerate(samples_of(job, record)):
        number = sample.id if record.phase.validates else place
        line: dict[str, Any] = {"step": record.phase.step, "sample": number, "row": sample.row}
        line["prompt_tokens"] = sample.prompt_tokens
        if job.dataflow.staleness:
            line["version"] = sample.oldest_version
        line |= rollouts.generated[generator.tokens.name][sample.id]._asdict()
        line["turns"], line["trained_tokens"] = len(sample.turns) or 1, sample.trained_tokens
        if job.environment:
            line["observations"] = [[span.start, span.stop] for span in sample.untrained]
            line["failures"] = [failure for turn in sample.turns for failure in turn.failures]
        line["versions"] = [sample.oldest_version, sample.versions[-1].version] if job.dataflow.trainers else [0, 0]
        for key, by_sample in scores.items():
            line[key] = None if math.isnan(score := by_sample.get(sample.id, math.nan)) else score
        if scored := rollouts.scored.get(sample.id):
            line |= {"ground_truth": scored.ground_truth, "reward_parts": scored.parts}
        lines.append(line)
    return lines


def samples_of(job: Job, record: PhaseRecord) -> list[Sample]:
    return record.rollouts.finished(job.dataflow.generator or job.dataflow.calls[0])


def sample_metrics(job: Job, records: Sequence[PhaseRecord], score: str) -> dict[str, float]:
    """Return the metrics of rewards and lengths. The reward's go under the name `score`."""
    samples = [sample for record in records for sample in samples_of(job, record)]
    lengths, longest = [sample.response_tokens for sample in samples], job.lengths.response.max
    scores: dict[str, list[float]] = defaultdict(list)
    for record in records:
        for key, by_sample in record.rollouts.scores.items():
            scores[score if key == REWARD.name else key] += filterfalse(math.isnan, by_sample.values())
    metrics = {
        f"{name}/{kind}": of(scores[name]) for name in sorted(scores) for kind, of in _SUMMARIES.items() if scores[name]
    }
    metrics |= _of_reward_functions([record.rollouts for record in records]) | {
        "prompt_length/mean": fmean(sample.prompt_tokens for sample in samples),
        "response_length/mean": fmean(lengths),
        "response_length/max": max(lengths),
        "response_length/clip_ratio": fmean(it.truncated or it.response_tokens == longest for it in samples),
    }
    if job.dataflow.generator:
        metrics["response/truncated_ratio"] = fmean(sample.truncated for sample in samples)
    return metrics | (_of_turns(samples) if job.environment else {})


def _of_turns(samples: Sequence[Sample]) -> dict[str, float]:
    turns = [turn for sample in samples for turn in sample.turns]
    failures = Counter(failure for turn in turns for failure in turn.failures)
    spreads: dict[str, list[float]] = {
        "turns": [len(sample.turns) for sample in samples],
        "trained_length": [sample.trained_tokens for sample in samples],
        "observation_length": [turn.observed for sample in samples for turn in sample.turns[:-1]],
        "timing_s/turn": [turn.time_s for turn in turns if turn.time_s is not None],
        "timing_s/wait": [sum(turn.wait_s for turn in sample.turns) for sample in samples],
    }
    return {
        **{f"{name}/{kind}": _SUMMARIES[kind](of) for name, of in spreads.items() for kind in ("mean", "max") if of},
        "environment/tool_calls": sum(turn.tool_calls for turn in turns),
        "environment/errors": failures.total(),
        **{f"environment/errors/{kind}": count for kind, count in sorted(failures.items())},
    }


def _ages(job: Job, record: PhaseRecord) -> dict[str, float]:
    if not (job.training.staleness or job.training.partial_rollout_tokens):
        return {}
    tokens = tokens_by_age(samples_of(job, record), version=record.phase.step - 1)
    return {
        "rollout/stale_token_share": 1 - tokens[0] / tokens.total(),
        "rollout/age/mean": sum(age * count for age, count in tokens.items()) / tokens.total(),
        "rollout/age/max": max(tokens),
    }


def _groups(job: Job, tally: Tally | None) -> dict[str, float]:
    if tally is None:
        return {}
    counts = ("rounds", "generated_tokens", "groups_started", "groups_restarted", "groups_held", "groups_drawn")
    metrics = {f"rollout/{name}": getattr(tally, name) for name in counts}
    if job.algorithm.dynamic_sampling and tally.groups_finished:
        metrics["rollout/kept_share"] = tally.groups_kept / tally.groups_finished
    if tally.mean_reward is not None:
        metrics["rollout/score/mean"] = tally.mean_reward
    return metrics


def _of_reward_functions(batches: Sequence[RolloutBatch]) -> dict[str, float]:
    scored = [verdict for batch in batches for verdict in batch.scored.values()]
    extras: dict[str, list[float]] = defaultdict(list)
    parts: dict[str, list[float]] = defaultdict(list)
    for batch in batches:
        for name, values in batch.reward_extras.items():
            extras[name] += values
    for verdict in scored:
        for name, part in verdict.parts.items():
            if part is not None and name not in extras:
                parts[name].append(part)
    metrics = {f"reward_extra/{name}/mean": fmean(extras[name]) for name in sorted(extras)}
    metrics |= {f"reward_part/{name}/mean": fmean(parts[name]) for name in sorted(parts)}
    if scored:
        rewards = (reward for batch in batches for reward in batch.scores.get(REWARD.name, {}).values())
        metrics["reward/left_out"] = sum(map(math.isnan, rewards))
        metrics["reward/errors"] = sum(verdict.errors for verdict in scored)
        metrics["reward/timeouts"] = sum(verdict.timeouts for verdict in scored)
    return metrics


def means_of(records: Sequence[PhaseRecord]) -> dict[str, float]:
    parts = defaultdict(list)
    for record in records:
        for name, mean in record.means.items():
            parts[name].append(mean)
    return {
        name: sum(mean.total for mean in name_means) / sum(mean.count for mean in name_means)
        for name, name_means in parts.items()
    }


def _timings(events: list[Event]) -> dict[str, float]:
    """Return the time of each call, summed over the rounds of generation.

    An instruction lasts from when its last device reaches it until its last device leaves.
    """
    by_round, rounds = defaultdict(list), Counter[Hashable]()
    for event in events:
        rounds[event.instruction, event.mesh] += 1
        by_round[event.instruction, rounds[event.instruction, event.mesh]].append(event)
    timings: dict[str, float] = defaultdict(float)
    for (instruction, _), instruction_events in by_round.items():
        match instruction:
            case Run():
                names = [VERL_TIMINGS.get(run.call.name, run.call.name) for run in instruction.members]
            case Score():
                names = ["reward"]
            case StartReallocation() | AwaitReallocation():
                names = ["update_weights"]
            case _:
                continue
        for name in names:
            timings[f"timing_s/{name}"] += max(event.end_s for event in instruction_events) - max(
                event.start_s for event in instruction_events
            )
    return timings
