"""Prices one of our own runs from its folder. Only `metrics.jsonl` is read, so the run may still be going."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from realplan.planner.correction import corrected_profile, repriced
from realplan.planner.diagnosis.changes import faster_plans
from realplan.planner.diagnosis.evidence import Change, Evidence
from realplan.planner.diagnosis.logs.history import History, LoggedConfig, Metrics
from realplan.planner.diagnosis.logs.scanning import Scanner, opened
from realplan.planner.diagnosis.measurements import TIMED_STAGES, Measurements
from realplan.planner.diagnosis.stages import stage_of
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Notes
from realplan.planner.plan import Plan, load_plan
from realplan.planner.spec.dataflow import Call

_STEP_TIMER, _PREDICTED = "timing_s/step", "predicted_s/step"


def diagnose_run(folder: Path, device: str | None) -> tuple[Evidence, list[Change]]:
    if not (folder / "plan.yaml").is_file():
        raise InputError(f"{folder}: is a folder, but no run's, which holds plan.yaml; give the log's file")
    plan = load_plan(folder / "plan.yaml")
    job = plan.job
    if device and device.strip().lower() != job.cluster.device_name.lower():
        raise InputError(
            f"--device {device}: {folder} ran on {job.cluster.device_name}; a run's folder needs no --device"
        )
    stages = {call.name: _stage(call) for call in job.dataflow.calls}
    history = _history(folder / "metrics.jsonl")
    if not history.has_steps:
        raise InputError(f"{folder}: has no finished step")
    measurements = Measurements(history.steps, list(dict.fromkeys((*TIMED_STAGES, *stages.values()))))
    if untimed := [name for name, stage in stages.items() if not measurements.stages_s.get(stage)]:
        raise InputError(f"{folder / 'metrics.jsonl'}: has no time for {untimed[0]}, so it is not from this plan.yaml")

    calls_s = {name: measurements.stages_s[stage] for name, stage in stages.items()}
    correction = corrected_profile(plan, plan.profile, measurements.fitted_lengths(job), calls_s)
    assert correction.observed
    earlier = plan.profile.observed.slowdowns if plan.profile and plan.profile.observed else ()
    with_lengths = correction.observed.model_copy(update={"slowdowns": earlier})
    as_run = repriced(plan, correction.model_copy(update={"observed": with_lengths}))
    evidence = Evidence(
        framework="realplan",
        title="realplan",
        measurements=measurements,
        steps=len(measurements.steps) + history.forgotten,
        plan=as_run,
        predicted_s=_predicted(as_run, stages),
        gen_is_wait=False,
        correction=correction,
        events=["The run changed its plan, so the steps before that are left out."] if history.changed else [],
        notes=Notes(),
    )
    return evidence, faster_plans(plan, correction)


def _stage(call: Call) -> str:
    """Return verl's name for a call that has one. Any other keeps its own, as in `metrics.jsonl`."""
    return stage_of(call) if call.name == f"{call.model}_{call.verb}" and "_" not in call.model else call.name


def _predicted(plan: Plan, stages: dict[str, str]) -> dict[str, float]:
    prediction = plan.predict()
    stages_s = {stage: prediction.calls[name].time_s for name, stage in stages.items()}
    if prediction.reallocation_s:
        stages_s["update_weights"] = prediction.reallocation_s
    return stages_s | {"step": prediction.step_s}


def _history(path: Path) -> History:
    """Collect the steps under the last plan. A plan is known by the step that it was predicted to take."""
    history, predicted_s = History(), None
    for line in _lines(path):
        if line.get(_PREDICTED) != predicted_s:
            predicted_s = line.get(_PREDICTED)
            history.configure(LoggedConfig({_PREDICTED: predicted_s}))
        metrics = {key: value for key, value in line.items() if "_length/" in key}
        timers = {key.removeprefix("timing_s/"): value for key, value in line.items() if key.startswith("timing_s/")}
        if "actor_infer" in timers:
            timers["old_log_prob"] = timers.pop("actor_infer")
        history.add(int(line["step"]), metrics | timers)
    return history


def _lines(path: Path) -> Iterator[Metrics]:
    """Yield the numbers of each whole line. A kill may have cut the last."""
    if not path.exists():
        return
    with opened(path) as file:
        for hit in Scanner(file, lambda: (_STEP_TIMER,)):
            try:
                items = json.loads(hit.line).items()
            except (ValueError, AttributeError, RecursionError):
                continue
            line = {key: value for key, value in items if isinstance(value, int | float) and 0 <= value < math.inf}
            if "step" in line and _STEP_TIMER in line:
                yield line
