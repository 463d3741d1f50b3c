"""Decides between two steps whether a run goes on under another plan, and says why."""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from realplan.planner.correction import corrected_profile, lengths_of, repriced
from realplan.planner.errors import RealplanError
from realplan.planner.plan import Plan
from realplan.planner.program.admission import Admission
from realplan.planner.report.measured_rollouts import MeasuredRollouts
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.terminal import gibibytes, seconds
from realplan.planner.rules import fits
from realplan.planner.spec.generation_engine import with_engines_of
from realplan.planner.units import GIB
from realplan.runtime.preflight import check_gpu_memory, check_plan
from realplan.runtime.replanning.drift import Drift, DriftDetector, StepMeasurement, TypicalStep
from realplan.runtime.replanning.policy import ReplanningPolicy, StepEstimates, SwitchDecision, weigh
from realplan.runtime.replanning.subprocess_search import SearchRequest, search_in_subprocess
from realplan.runtime.replanning.switch_cost import host_shortage, leftover_gib, state_transfer_s

logger = logging.getLogger("realplan")


class AvailableMemory(NamedTuple):
    """Holds each device's memory, as its worker finds it now."""

    free_host_bytes: list[int]
    gpu_bytes: list[int | None]


class Switch(NamedTuple):
    plan: Plan
    move_s: float
    # What the communicators of earlier plans keep on a device.
    leftover_gib: float = 0.0


class _EarlierPlan(NamedTuple):
    """Holds a plan that the run has left, priced with what was then measured."""

    plan: Plan
    typical: TypicalStep


class Replanner:
    def __init__(self, plan: Plan, policy: ReplanningPolicy, steps: range, status: Status = no_status) -> None:
        self._plan, self._policy, self._last_step, self._status = plan, policy, steps[-1], status
        # Under partial rollouts, a run's first steps train on its short responses alone.
        filling_steps = admission.most_steps_waited if (admission := Admission.of(plan.job)) else 0
        # Batches in flight were generated before a pause, perhaps under another plan.
        self._detector = DriftDetector(
            TypicalStep.predicted(plan), policy, max(steps[0] - 1, filling_steps), 1 + plan.job.dataflow.staleness
        )
        self._lines: deque[Mapping[str, Any]] = deque(maxlen=policy.window_steps)
        self._earlier: list[_EarlierPlan] = []
        self._loading_s = 0.0
        # Whether the plan has yet to be measured, and whether the run may still go back to the one before.
        self._is_new = self._may_return = False
        self._cause: Drift | None = None
        self._has_declined = False

    def see_loading(self, loading_s: float) -> None:
        """Note how long loading took, which is about the same for every later plan."""
        self._loading_s = self._loading_s or loading_s

    def see(self, measurement: StepMeasurement) -> None:
        self._detector.see(measurement)

    def see_metrics(self, line: Mapping[str, Any]) -> None:
        """Note a step's acceptance and kept share, lest a wrong guess at either pass for a slow call."""
        self._lines.append(line)

    def has_cause(self, step: int) -> bool:
        """Say whether to pause after this step, which may not have ended yet, and `reconsider`."""
        if step == self._last_step or not self._detector.is_full:
            return False
        if self._is_new:
            self._judge_new_plan()
        if self._may_return:
            self._cause = Drift(False, "the new plan has proved slower")
        else:
            drift = self._detector.drift()
            self._cause = drift if drift and self._can_afford_a_search(step, drift) else None
        return self._cause is not None

    def reconsider(self, step: int, memory: AvailableMemory, must_stop: Callable[[], bool]) -> Switch | None:
        """Search, and return a switch if one pays.

        Whatever goes wrong in here, the run goes on under the plan that it has.
        """
        assert self._cause
        logger.info("After step %d, %s.", step, self._cause.description)
        try:
            decision, switch = self._decide(self._last_step - step, memory, must_stop)
        except Exception as error:
            cause = error if isinstance(error, RealplanError) else f"{type(error).__name__}: {error}"
            logger.warning("Keeping the plan, because the search ended early: %s.", cause)
            switch = None
        else:
            logger.info("%s: %s.", "Switching plans" if decision.switches else "Keeping the plan", decision.reason)
        self._detector.settle(self._cause)
        self._detector.start_afresh(step)
        self._is_new, self._may_return = switch is not None, switch is not None and not self._may_return
        return switch

    def _judge_new_plan(self) -> None:
        self._is_new = False
        self._detector.expect_recent_times()
        (now_s, allowed_s), before_s = self._times_s(), self._earlier[-1].typical.step_s
        logger.info("Under the new plan a step takes %s, against %s before.", seconds(now_s), seconds(before_s))
        self._may_return &= allowed_s <= now_s * (1 - self._policy.least_gain)

    def _can_afford_a_search(self, step: int, drift: Drift) -> bool:
        """Say whether the steps left could pay for a search. If not, that is logged once, since it mostly stays so."""
        left_s = TypicalStep.measured(self._detector.recent).step_s * (self._last_step - step)
        if self._policy.search_s(left_s) >= self._policy.shortest_search_s:
            return True
        if not self._has_declined:
            self._has_declined = True
            reason = f"{drift.description}, but the {seconds(left_s)} that are left would not pay for a search"
            logger.info("Keeping the plan: %s.", reason)
        return False

    def _decide(
        self, steps_left: int, memory: AvailableMemory, must_stop: Callable[[], bool]
    ) -> tuple[SwitchDecision, Switch | None]:
        typical, policy = TypicalStep.measured(self._detector.recent), self._policy
        present = self._as_measured(typical)
        if self._may_return:
            other, (present_s, other_s) = self._earlier[-1].plan, self._times_s()
        else:
            other = self._search(present, steps_left, must_stop)
            # Time that the prediction does not explain would not go away, and none is gained that is not spent.
            scale = min(1.0, typical.step_s / present.predict().step_s)
            present_s, other_s = (scale * plan.predict().step_s for plan in (present, other))
        move_s = self._loading_s + state_transfer_s(present, other)
        decision = weigh(StepEstimates(present_s, other_s, steps_left, move_s), policy)
        if not decision.switches:
            return decision, None
        if obstacle := self._obstacle(present, other, typical, memory):
            return SwitchDecision(False, f"{decision.reason}, but {obstacle}"), None
        switch = Switch(other, move_s, self._leftover_gib(present, other))
        self._earlier.append(_EarlierPlan(present, typical))
        self._plan = other
        return decision, switch

    def _times_s(self) -> tuple[float, float]:
        """Return a step's time under this plan and under the one before, allowing for samples that have grown since."""
        now, before = TypicalStep.measured(self._detector.recent), self._earlier[-1].typical
        return now.step_s, before.step_s * max(1.0, *now.growth_since(before))

    def _as_measured(self, typical: TypicalStep) -> Plan:
        plan, recent = self._plan, self._detector.recent
        seen = {kind: [length for step in recent for length in step.lengths[kind]] for kind in typical.mean_lengths}
        lengths, rollouts = lengths_of(plan.job, seen), MeasuredRollouts.of(self._lines)
        return repriced(plan, corrected_profile(plan, plan.profile, lengths, typical.calls_s, rollouts))

    def _search(self, present: Plan, steps_left: int, must_stop: Callable[[], bool]) -> Plan:
        self._status("Searching for a better plan")
        job, searched = present.job, with_engines_of(present.job, present.calls)
        if lost_gib := self._leftover_gib(present):
            cluster = job.cluster.model_copy(update={"memory_gib": present.predict().memory_limit_gib - lost_gib})
            searched = searched.model_copy(update={"cluster": cluster})
        request = SearchRequest(searched, present.profile, present.predict().step_s, steps_left, self._policy)
        answer = search_in_subprocess(request, must_stop)
        return Plan(job, *answer, present.profile, "the new plan") if answer else present

    def _obstacle(self, present: Plan, other: Plan, typical: TypicalStep, memory: AvailableMemory) -> str | None:
        if not self._may_return and any(self._is_like(earlier, other, typical) for earlier in self._earlier):
            return "the run has already left that plan, at such lengths"
        try:
            check_plan(other)
            check_gpu_memory(other, memory.gpu_bytes)
        except RealplanError as error:
            return str(error)
        prediction, lost_gib = other.predict(), self._leftover_gib(present, other)
        peak, limit_bytes = prediction.peak, (prediction.memory_limit_gib - lost_gib) * GIB
        if not fits(peak.tensor_bytes, peak.overhead_bytes, limit_bytes):
            return f"it does not fit beside the {gibibytes(lost_gib)} that earlier plans' communicators keep"
        return host_shortage(present, other, memory.free_host_bytes)

    def _leftover_gib(self, present: Plan, other: Plan | None = None) -> float:
        """Return what the communicators of all plans so far would keep beside those of the `other`."""
        return leftover_gib(plan for plan in (*(it.plan for it in self._earlier), present) if plan is not other)

    def _is_like(self, earlier: _EarlierPlan, other: Plan, typical: TypicalStep) -> bool:
        tolerance = self._policy.tolerance
        is_same = _outline(earlier.plan) == _outline(other)
        return is_same and all(1 / tolerance < factor < tolerance for factor in typical.growth_since(earlier.typical))


def _outline(plan: Plan) -> object:
    """Return a plan without its options, which follow every small change of lengths."""
    return {
        name: (placement.layout, bool(placement.tail), placement.fuse_with) for name, placement in plan.calls.items()
    }
