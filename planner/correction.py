"""Corrects a profile with what a plan's run measured: the lengths that it saw, and what its calls took."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

from realplan.planner.cost.calls.turns import deviation_for_s, turns_of
from realplan.planner.cost.profile.file import (
    PROFILE_FORMAT,
    KeptShare,
    ModelTables,
    Observed,
    Profile,
    Slowdown,
    TurnTime,
)
from realplan.planner.plan import Plan
from realplan.planner.report.measured_rollouts import MeasuredRollouts
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Lengths, percentiles_of


def corrected_profile(
    plan: Plan,
    base: Profile | None,
    lengths: Lengths,
    calls_s: Mapping[str, float],
    rollouts: MeasuredRollouts | None = None,
) -> Profile:
    """Return a profile that has learned what a run measured.

    `base`'s tables are kept, and what it had learned before is replaced. Without one, the preset is corrected.
    """
    job, base = plan.job, base or profile_of_the_preset(plan.job)
    figures = rollouts.figures if rollouts else {}
    shares = _shares(job, base.observed, figures)
    if job.environment:
        lengths = lengths.with_turns(
            figures.get("turns", job.lengths.turns), figures.get("observation", job.lengths.observation)
        )
        shares["turn_time"] = _turn_time(job.model_copy(update={"lengths": lengths}), figures)
    observed = Observed(assumed_lengths=job.lengths, lengths=lengths, slowdowns=(), **shares)
    # The times are compared with a prediction for the lengths and shares that the run had, or those would count twice.
    predicted = repriced(plan, base.model_copy(update={"observed": observed})).predict().calls
    alike = defaultdict(list)
    for call in job.dataflow.calls:
        ratio = calls_s[call.name] / predicted[call.name].time_s
        alike[job.shapes[call.model], call.verb, plan.calls[call.name].layout.engine].append(ratio)
    slowdowns = tuple(
        Slowdown(shape=shape, scalar_head=shape.scalar_head, verb=verb, factor=fmean(ratios), engine=engine)
        for (shape, verb, engine), ratios in alike.items()
    )
    return base.model_copy(update={"observed": observed.model_copy(update={"slowdowns": slowdowns})})


def _shares(job: Job, earlier: Observed | None, figures: Mapping[str, float]) -> dict[str, Any]:
    """Return the acceptance, and the kept share if the job filters. Where this run has none, the earlier one stays."""
    acceptance, kept = (earlier.acceptance, earlier.kept_share) if earlier else (None, None)
    if "acceptance" in figures:
        acceptance = min(1.0, figures["acceptance"])
    if (sampling := job.algorithm.dynamic_sampling) and figures.get("kept_share"):
        kept = KeptShare(assumed=sampling.kept_share, measured=min(1.0, figures["kept_share"]))
    return {"acceptance": acceptance, "kept_share": kept if sampling else None}


def _turn_time(job: Job, figures: Mapping[str, float]) -> TurnTime | None:
    """Return the mean time of an answer, and the deviation that explains the longest wait of a step's samples.

    A run's waits include queueing, which is priced apart, and its mean over turns includes a tool's last.
    """
    assert job.environment
    turns = turns_of(job.model_copy(update={"environment": job.environment.timed(1.0, None)}))
    if not (turns and figures.keys() >= {"turn_s", "longest_wait_s"} and figures.get("wait_s")):
        return None
    turns = turns._replace(time_s=min(figures["turn_s"] * turns.mean_count, figures["wait_s"]) / turns.answers)
    longest_s = figures["longest_wait_s"] * turns.wait_s / figures["wait_s"]
    deviation_s = deviation_for_s(turns, job.batch.samples, longest_s)
    return TurnTime(assumed_s=job.environment.time_per_turn_s, mean_s=turns.time_s, deviation_s=deviation_s)


def repriced(plan: Plan, profile: Profile) -> Plan:
    """Return the plan with every choice as it is, priced with another profile."""
    entries = {name: placement.to_entry() for name, placement in plan.calls.items()}
    return Plan(plan.job, entries, plan.order, profile, plan.origin)


def lengths_of(job: Job, seen: Mapping[str, Iterable[int] | Counter[int]]) -> Lengths:
    """Return lengths with the tokens seen of each "prompt" and "response". The job's caps stay, to bound memory."""
    keys = {}
    for part, length in job.lengths.parts.items():
        counts = Counter(seen[part])
        keys[part] = {"percentiles": percentiles_of(list(counts), list(counts.values())), "max": length.max}
    return Lengths.parse(keys, "the run's lengths")


def profile_of_the_preset(job: Job) -> Profile:
    """Return a profile that has measured nothing, for corrections to be added to."""
    models = tuple(ModelTables(shape=shape, tables=()) for shape in dict.fromkeys(job.shapes.values()))
    device = job.cluster.device_name
    return Profile(format=PROFILE_FORMAT, device=device, dtype=job.dtype, hardware=device, models=models, links=())
