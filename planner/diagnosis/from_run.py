"""Prices one of our own runs from its folder. Only `metrics.jsonl` is read, so the run may still be going."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from realplan.planner.correction import corrected_profile, repriced
from realplan.planner.diagnosis.changes import faster_plans
from realplan.planner.diagnosis.evidence import Change, Evidence, Lever
from realplan.planner.diagnosis.logs.history import History, LoggedConfig, Metrics, Step
from realplan.planner.diagnosis.logs.scanning import Scanner, opened
from realplan.planner.diagnosis.measurements import Measurements
from realplan.planner.diagnosis.stages import TIMED_STAGES, stage_of
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Notes
from realplan.planner.plan import Plan, load_plan
from realplan.planner.report.measured_rollouts import LEVER_PREFIXES, MeasuredRollouts
from realplan.planner.report.rollout_cells import describe_ages
from realplan.planner.report.terminal import seconds
from realplan.planner.search.offers import TRIAL_ACCEPTANCE, with_a_limit, with_drafts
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
    steps = history.steps
    rollouts = MeasuredRollouts.of(({**step.metrics, "step": step.number} for step in steps), steps[0].number)
    measurements = Measurements(_settled(steps, rollouts), list(dict.fromkeys((*TIMED_STAGES, *stages.values()))))
    if untimed := [name for name, stage in stages.items() if not measurements.stages_s.get(stage)]:
        raise InputError(f"{folder / 'metrics.jsonl'}: has no time for {untimed[0]}, so it is not from this plan.yaml")

    calls_s = {name: measurements.stages_s[stage] for name, stage in stages.items()}
    if rollouts.rounds_vary:
        calls_s = {name: fmean(measurements.series(stage)) for name, stage in stages.items()}
    correction = corrected_profile(plan, plan.profile, measurements.fitted_lengths(job), calls_s, rollouts)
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
        events=[*_of_rollouts(plan, rollouts), *_of_switches(history)],
        notes=Notes(),
        levers=tuple(_levers(repriced(plan, correction))),
    )
    return evidence, faster_plans(plan, correction)


def _settled(steps: list[Step], rollouts: MeasuredRollouts) -> list[Step]:
    """Count the steps in which responses begin to pile up as warming up."""
    return [replace(step, warms_up=True) if step.number < rollouts.settled_step else step for step in steps]


def _of_rollouts(plan: Plan, rollouts: MeasuredRollouts) -> Iterator[str]:
    """Say what the run measured of each lever that it uses, beside what was assumed."""
    job, seen, assumed = plan.job, rollouts.figures, plan.predict().rollouts
    if "acceptance" in seen:
        yield f"{seen['acceptance']:.0%} of drafted tokens are accepted, against {assumed.acceptance or 0:.0%} assumed."
    if assumed.kept_share and "kept_share" in seen:
        rounds = f" A step takes {seen['rounds']:.2g} rounds of generation on average." if "rounds" in seen else ""
        yield f"{seen['kept_share']:.0%} of the groups are kept, against {assumed.kept_share:.0%} assumed.{rounds}"
    if job.training.partial_rollout_tokens and seen.keys() >= {"stale_token_share", "mean_age", "max_age"}:
        yield f"{describe_ages(seen['stale_token_share'], seen['mean_age'], int(seen['max_age']))}."
    if job.environment and seen.keys() >= {"turns", "wait_s"}:
        yield (
            f"A sample has {seen['turns']:.3g} turns and waits {seconds(seen['wait_s'])} for the environment and for "
            f"the engine's next step, against {assumed.turns or 1:.3g} and {seconds(assumed.wait_s or 0)} assumed."
        )
    if rollouts.rounds_vary:
        yield "Some steps generate in more rounds than others, so the correction takes mean times, and not medians."
    if caveat := rollouts.start_up_caveat(job):
        yield caveat


def _levers(corrected: Plan) -> Iterator[Lever]:
    """Yield the levers that the job has not asked for, where they would gain under the run's correction."""

    def lever(key: str, value: object, offered: Plan, proviso: str) -> Lever:
        text = f"search again with --set {key}={value}"
        return Lever(Change(text, {key: value}, offered.predict(), corrected.predict().step_s), proviso)

    if limited := with_a_limit(corrected):
        figures, tokens = limited.predict().rollouts, limited.job.training.partial_rollout_tokens
        ages = describe_ages(figures.stale_token_share or 0, figures.mean_age or 0, figures.max_age)
        yield lever("training.partial_rollout_tokens", tokens, limited, f"it changes learning: {ages}")
    if drafting := with_drafts(corrected):
        guess = "that acceptance is a guess, until a run with drafts has measured it"
        yield lever("speculation.acceptance", TRIAL_ACCEPTANCE, drafting, guess)


def _of_switches(history: History) -> list[str]:
    return ["The run changed its plan, so the steps before that are left out."] if history.changed else []


def _stage(call: Call) -> str:
    """Return verl's name for a call that has one. Any other keeps its own, as in `metrics.jsonl`."""
    return stage_of(call) if call.name == f"{call.role}_{call.verb}" and "_" not in call.role else call.name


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
        metrics = {key: value for key, value in line.items() if "_length/" in key or key.startswith(LEVER_PREFIXES)}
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
