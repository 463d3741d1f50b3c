"""Sums up a validation: over all the held-out data, for each of its sources, and as one figure of merit."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from realplan.planner.spec.builtin_dataflows import REWARD
from realplan.planner.spec.job import Job
from realplan.runtime.checkpoints.manifest import digest
from realplan.runtime.output.metrics import means_of, sample_metrics, samples_of
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.prepared import Prepared
from realplan.runtime.samples.sample import Sample

# The first of these that a validation has says which actor is best. The sign makes more better.
_MERITS = {"val/score/mean": 1, "val/actor/loss": -1}


def validation_metrics(job: Job, records: Sequence[PhaseRecord], sources: Mapping[int, str]) -> dict[str, float]:
    """Return the metrics of a validation, of which each record has a batch. `sources` goes by row."""
    samples = [sample for record in records for sample in samples_of(job, record)]
    rewards = {id_: score for record in records for id_, score in record.rollouts.scores[REWARD.name].items()}
    metrics = sample_metrics(job, records, "score") | means_of(records) | _of_groups(job, samples, rewards)
    by_source = defaultdict(list)
    for sample in samples:
        if sample.row in sources:
            by_source[sources[sample.row]].append(sample)
    for source, its_samples in sorted(by_source.items()):
        own = {"response_length/mean": fmean(sample.response_tokens for sample in its_samples)}
        if scores := [reward for sample in its_samples if not math.isnan(reward := rewards.get(sample.id, math.nan))]:
            own["score/mean"] = fmean(scores)
        metrics |= {f"{source}/{name}": value for name, value in (own | _of_groups(job, its_samples, rewards)).items()}
    return {f"val/{name}": value for name, value in metrics.items()}


def merit_of(line: Mapping[str, Any], prepared: Prepared) -> dict[str, Any] | None:
    """Return how good a step's validation was, with a digest of how it was measured."""
    name, job = next((name for name in _MERITS if name in line), None), prepared.setup.job
    if name is None or job.validation is None:
        return None
    rewards = [(function.label, function.weight, function.kwargs) for function in job.reward_functions]
    drawing = job.validation.greedy, job.validation.samples_per_prompt, job.lengths.response.max
    sampling = job.sampling.model_dump(mode="json", exclude_defaults=True)
    measure = digest([name, rewards, drawing, sampling, prepared.held_out_rows])[:16]
    return {"step": line["step"], name: line[name], "merit": _MERITS[name] * line[name], "measure": measure}


def expected_best(scores: Sequence[float], k: int) -> float:
    """Return the mean, over all ways to choose k of the scores, of the highest. For 0 and 1 that is pass@k."""
    ways = math.comb(len(scores), k)
    return sum(math.comb(below, k - 1) / ways * score for below, score in enumerate(sorted(scores)))


def _of_groups(job: Job, samples: Sequence[Sample], rewards: Mapping[int, float]) -> dict[str, float]:
    """Return pass@k and best@k, for the powers of two below a prompt's samples, and for all of them.

    A sample that its reward leaves out does not pass, and counts as the worst of its prompt's. A prompt with no reward
    at all cannot be judged, and is left out.
    """
    assert job.validation
    size, enough = job.validation.samples_per_prompt, job.validation.pass_reward
    groups = defaultdict(list)
    for sample in samples:
        if not math.isnan(reward := rewards.get(sample.id, math.nan)):
            groups[sample.group].append(reward)
    if size == 1 or not groups:
        return {}
    filled = [scores + [min(scores)] * (size - len(scores)) for scores in groups.values()]
    passes = [[score >= enough for score in scores] + [False] * (size - len(scores)) for scores in groups.values()]
    return {
        f"{name}@{k}": fmean(expected_best(group, k) for group in by_group)
        for name, by_group in (("pass", passes), ("best", filled))
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }
