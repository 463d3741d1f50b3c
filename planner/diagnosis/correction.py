"""Turns the stage times of another framework's log into a profile, which corrects later predictions for it."""

import math
from collections import defaultdict
from collections.abc import Mapping

from realplan.planner.correction import profile_of_the_preset, repriced
from realplan.planner.cost.calls.flow_work import flow_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Logged, Observed, Profile
from realplan.planner.diagnosis.stages import comparable, predicted_stages, stage_of
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.plan import Plan
from realplan.planner.spec.lengths import Lengths

# A call keeps at least this share of its stage, however long offloading is predicted to take.
_LEAST_SHARE = 0.25
_MOST_FACTOR = 4


def with_lengths(plan: Plan, lengths: Lengths, logged: Logged | None = None) -> Plan:
    """Return the plan with every choice as it is, priced for the lengths that its run had."""
    return repriced(plan, _profile(plan, lengths, logged))


def correction_of(plan: Plan, lengths: Lengths, measured_s: Mapping[str, float]) -> Profile:
    """Return the profile under which a framework's plan has these lengths, and its stages take what they took.

    A stage that the log lacks stays as it is predicted.
    """
    job, as_run = plan.job, with_lengths(plan, lengths)
    assert job.framework, "realplan's own runs are timed by calls"
    stages_s, calls_s = predicted_stages(as_run), defaultdict[str, float](float)
    for call in job.dataflow.calls:
        calls_s[stage_of(call)] += as_run.predict().calls[call.name].time_s
    measured_s = {stage: time_s for stage, time_s in measured_s.items() if time_s > 0}
    predicted_s, factors = comparable(stages_s, measured_s), {}
    for call in (call for call in job.dataflow.calls if stage_of(call) in measured_s):
        stage = stage_of(call)
        own_s = measured_s[stage] - (predicted_s[stage] - calls_s[stage])
        factors[call.name] = max(own_s, _LEAST_SHARE * measured_s[stage]) / calls_s[stage]
    logged = Logged(framework=job.framework.name, calls=factors)
    if "gen" in measured_s and (flow := flow_of(CostModel(job))) and flow.streamed_parts:
        logged = _with_waits(plan, lengths, logged, factors[GENERATE] * calls_s["gen"])

    if "update_weights" in measured_s and (sync_s := as_run.predict().reallocation_s):
        own_s = measured_s["update_weights"] - (stages_s["update_weights"] - sync_s)
        factor = max(own_s, _LEAST_SHARE * measured_s["update_weights"]) / sync_s
        logged = logged.model_copy(update={"weight_sync": factor})
    # Where stages overlap, the step does not show what lies between them.
    if "step" in measured_s and not job.training.staleness:
        rest_s = measured_s["step"] - with_lengths(plan, lengths, logged).predict().step_s
        logged = logged.model_copy(update={"between_calls_s": max(0.0, rest_s)})
    return _profile(plan, lengths, logged)


def _with_waits(plan: Plan, lengths: Lengths, logged: Logged, generation_s: float) -> Logged:
    """Find the factor at which generation takes so long. Its waits for a trainer do not grow in proportion."""

    def at(factor: float) -> Logged:
        return logged.model_copy(update={"calls": logged.calls | {GENERATE: factor}})

    low, high = logged.calls[GENERATE] / _MOST_FACTOR, logged.calls[GENERATE] * _MOST_FACTOR
    for _ in range(9):
        factor = math.sqrt(low * high)
        time_s = with_lengths(plan, lengths, at(factor)).predict().calls[GENERATE].time_s
        if math.isclose(time_s, generation_s, rel_tol=0.005):
            break
        low, high = (factor, high) if time_s < generation_s else (low, factor)
    return at(factor)


def _profile(plan: Plan, lengths: Lengths, logged: Logged | None) -> Profile:
    observed = Observed(assumed_lengths=plan.job.lengths, lengths=lengths, slowdowns=(), logged=logged)
    return profile_of_the_preset(plan.job).model_copy(update={"observed": observed})
