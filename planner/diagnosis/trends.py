"""Finds what is abnormal across a run's steps: pauses, drift and stalls. It needs no prediction."""

from collections.abc import Iterator, Sequence
from statistics import median

from realplan.planner.diagnosis.evidence import NOTABLE_SHARE, Finding
from realplan.planner.diagnosis.logs.history import Step
from realplan.planner.diagnosis.measurements import Measurements
from realplan.planner.report.terminal import seconds

# A quarter of fewer steps than this shows no trend.
_ENOUGH_STEPS = 8
_DRIFT = 1.25
# A step has stalled if it takes this many times the median of the steps around it.
_STALL, _AROUND = 2.0, 5

_PAUSES = {"testing": "Validation", "save_checkpoint": "Saving checkpoints"}


def trends(measurements: Measurements) -> Iterator[Finding]:
    yield from _pauses(measurements)
    if len(measurements.steady) >= _ENOUGH_STEPS:
        yield from _drift(measurements)
        yield from _stalls(measurements)
    elif max(times_s := measurements.series("step")) >= _DRIFT * min(times_s):
        spread = f"from {seconds(min(times_s))} to {seconds(max(times_s))}"
        yield Finding(f"These few steps take {spread}, so the run may still be warming up. Try a longer log.", 0.0)


def _pauses(measurements: Measurements) -> Iterator[Finding]:
    """Leave the first step out here too, since it may hold a validation before training."""
    steps, training_s = len(measurements.steady), sum(measurements.series("step"))
    for pause, title in _PAUSES.items():
        if (total_s := sum(measurements.series(pause))) >= NOTABLE_SHARE * training_s:
            added = f"{total_s / training_s:.0%} to the run, or {seconds(total_s / steps)} a step"
            yield Finding(f"{title} adds {added}. The times above leave it out.", total_s / steps)


def _drift(measurements: Measurements) -> Iterator[Finding]:
    quarter = len(measurements.steady) // 4
    ends = measurements.steady[:quarter], measurements.steady[-quarter:]
    early_s, late_s = (_median(steps, "step") for steps in ends)
    if max(early_s, late_s) < _DRIFT * min(early_s, late_s):
        return
    early, late = (_median(steps, "response_length/mean") for steps in ends)
    lengths = f", while the mean response went from {early:,.0f} to {late:,.0f} tokens" if early and late else ""
    stage = _most_changed(measurements, *ends)
    yield Finding(
        f"Steps have {'slowed' if late_s > early_s else 'sped up'} from {seconds(early_s)} in the run's first quarter "
        f"to {seconds(late_s)} in its last, most of all {stage}{lengths}.",
        max(0.0, late_s - early_s),
    )


def _stalls(measurements: Measurements) -> Iterator[Finding]:
    steps, times_s, lost_s = measurements.steady, measurements.series("step"), {}
    for index, time_s in enumerate(times_s):
        if time_s >= _STALL * (usual_s := median(times_s[max(0, index - _AROUND) : index + _AROUND + 1])):
            lost_s[index] = time_s - usual_s
    if not lost_s:
        return
    index = max(lost_s, key=lost_s.__getitem__)
    stage = _most_changed(measurements, steps[max(0, index - _AROUND) : index + _AROUND + 1], [steps[index]])
    yield Finding(
        f"{len(lost_s):,} of {len(steps):,} steps stalled, for {sum(lost_s.values()) / sum(times_s):.0%} of the run's "
        f"time. The worst is step {steps[index].number}, at {seconds(times_s[index])}, most of all {stage}.",
        sum(lost_s.values()) / len(steps),
    )


def _most_changed(measurements: Measurements, before: Sequence[Step], after: Sequence[Step]) -> str:
    """Say where most of the difference between two groups of steps lies."""
    changes_s = {f"in {stage}": _median(after, stage) - _median(before, stage) for stage in measurements.stages_s}
    whole_s = changes_s.pop("in step")
    changes_s["between the stages"] = whole_s - sum(changes_s.values())
    return max(changes_s, key=lambda place: changes_s[place] * whole_s)


def _median(steps: Sequence[Step], name: str) -> float:
    return median(step.metrics.get(name, 0.0) for step in steps)
