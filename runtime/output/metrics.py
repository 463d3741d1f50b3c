"""Makes a step's line of `metrics.jsonl`, under verl's names, and its lines of `rollouts.jsonl`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from realplan.planner.cost.step.events import Event
from realplan.planner.program.instructions import AwaitReallocation, Run, Score, StartReallocation
from realplan.planner.report.measured import Stint, call_times_s
from realplan.planner.spec.builtin_dataflows import REWARD
from realplan.planner.spec.job import Job
from realplan.runtime.phase_record import PhaseRecord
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
        **_of_samples(job, [record], score="critic/score"),
        "perf/total_num_tokens": sum(sample.tokens for sample in samples_of(job, record)),
        **dict(sorted((record.metrics | _means([record])).items())),
    }


def validation_metrics(job: Job, records: Sequence[PhaseRecord]) -> dict[str, float]:
    """Return the metrics over all the held-out data, of which each record has a batch."""
    return {f"val/{name}": value for name, value in (_of_samples(job, records, "score") | _means(records)).items()}


def rollout_lines(job: Job, record: PhaseRecord) -> list[dict[str, Any]]:
    if not (generator := job.dataflow.generator):
        return []
    # Another generator's scores are numbered by its own samples.
    keys = [key.name for call in job.dataflow.calls if call.tokens == generator.tokens for key in call.outputs]
    first, rollouts = record.phase.batch * job.batch.prompts, record.rollouts
    return [
        {
            "step": record.phase.step,
            "sample": first + sample.slot,
            "row": sample.row,
            "prompt_tokens": sample.prompt_tokens,
        }
        | ({"version": sample.oldest_version} if job.dataflow.staleness else {})
        | rollouts.generated[generator.tokens.name][sample.id]._asdict()
        | {key: rollouts.scores[key][sample.id] for key in keys if key in rollouts.scores}
        for sample in samples_of(job, record)
    ]


def calls_s_of(record: PhaseRecord) -> dict[str, float]:
    runs = [(run, event) for event in record.events if isinstance(run := event.instruction, Run)]
    return call_times_s(Stint(run.label, event.start_s, event.end_s) for run, event in runs)


def samples_of(job: Job, record: PhaseRecord) -> list[Sample]:
    return record.rollouts.finished(job.dataflow.generator or job.dataflow.calls[0])


def _of_samples(job: Job, records: Sequence[PhaseRecord], score: str) -> dict[str, float]:
    samples = [sample for record in records for sample in samples_of(job, record)]
    lengths = [sample.response_tokens for sample in samples]
    scores: dict[str, list[float]] = defaultdict(list)
    extras: dict[str, list[float]] = defaultdict(list)
    for record in records:
        for key, by_sample in record.rollouts.scores.items():
            scores[score if key == REWARD.name else key] += by_sample.values()
        for name, values in record.rollouts.reward_extras.items():
            extras[name] += values
    return {
        **{f"{name}/{kind}": of(scores[name]) for name in sorted(scores) for kind, of in _SUMMARIES.items()},
        **{f"reward_extra/{name}/mean": fmean(extras[name]) for name in sorted(extras)},
        "prompt_length/mean": fmean(sample.prompt_tokens for sample in samples),
        "response_length/mean": fmean(lengths),
        "response_length/max": max(lengths),
        "response_length/clip_ratio": lengths.count(job.lengths.response.max) / len(lengths),
    }


def _means(records: Sequence[PhaseRecord]) -> dict[str, float]:
    parts = defaultdict(list)
    for record in records:
        for name, mean in record.means.items():
            parts[name].append(mean)
    return {
        name: sum(mean.total for mean in name_means) / sum(mean.count for mean in name_means)
        for name, name_means in parts.items()
    }


def _timings(events: list[Event]) -> dict[str, float]:
    """Return the time of each call.

    An instruction lasts from when its last device reaches it until its last device leaves.
    """
    by_instruction = defaultdict(list)
    for event in events:
        by_instruction[event.instruction].append(event)
    timings: dict[str, float] = defaultdict(float)
    for instruction, instruction_events in by_instruction.items():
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
