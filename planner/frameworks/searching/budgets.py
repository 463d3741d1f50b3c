"""Completes a candidate's layouts with offloading and budgets of memory."""

import math
from dataclasses import dataclass, field, replace

from realplan.planner.frameworks.dialects.pools import role_in
from realplan.planner.frameworks.dialects.rollout import GENERATE, EngineMemory
from realplan.planner.frameworks.searching.candidates import Candidate
from realplan.planner.frameworks.searching.trials import NEAR_ENOUGH, Trials, keeps_pins
from realplan.planner.plan import Plan
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.spec.call_entry import PARTS, CallEntry, Part
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options, Placement

_OFFLOADS: tuple[tuple[Part, ...], ...] = ((), ("gradients", "optimizer"), PARTS)
_OPTIONS = ("micro_batch_tokens", "micro_batch_sequences", "recompute", "kv_cache_gib")
_GENEROUS_FRACTION, _LARGEST_FRACTION = 0.8, 0.9


@dataclass
class Budgets:
    """Turns candidates into plans. One that the framework reads like an earlier one is skipped."""

    trials: Trials
    _seen: set[str] = field(default_factory=set)

    def realised(self, candidate: Candidate) -> Plan | None:
        """Return the fastest way to run these layouts. More is offloaded only while memory holds a call back."""
        best: Plan | None = None
        job, alone_s = candidate.job, sum(sum(choice.alone_s.values()) for choice in candidate.picked)
        for offload in _OFFLOADS:
            placements = {
                call.name: _outline(job, call, choice.of_call(call.name, candidate.meshes[role_in(call)]), offload)
                for choice in candidate.picked
                for call in map(job.dataflow.__getitem__, choice.alone_s)
            }
            if plan := self._with_options(job, placements):
                best = plan if not best or plan.predict().step_s < best.predict().step_s else best
                if sum(call.time_s for call in plan.predict().calls.values()) < alone_s * (1 + NEAR_ENOUGH):
                    break
        return best

    def _with_options(self, job: Job, placements: dict[str, Placement]) -> Plan | None:
        """First learn what the framework makes of the layouts, then choose the budgets that fit beside that."""
        outline = self.trials.read_back(job, placements)
        if not outline or (key := repr((outline.entries, outline.job.framework))) in self._seen:
            return None
        self._seen.add(key)
        self.trials.evaluated += 1
        pins = {name: job.pin.get(name) or CallEntry() for name in outline.entries}
        entries = {
            name: entry.model_copy(update={option: getattr(pins[name], option) for option in _OPTIONS})
            for name, entry in outline.entries.items()
        }
        completed = self.trials.plans.alike(Plan(outline.job, entries, None, self.trials.profile, job.origin.label))
        chosen = dict(completed.calls)
        rollout = chosen[GENERATE]
        engine = EngineMemory(outline.job, rollout.to_entry())
        for fraction in _fractions(completed, engine):
            cache_gib = pins[GENERATE].kv_cache_gib or max(engine.cache(fraction), engine.least_cache)
            chosen[GENERATE] = replace(rollout, options=replace(rollout.options, kv_cache_gib=cache_gib))
            reading = self.trials.read_back(outline.job, chosen)
            if not reading or not reading.plan or not keeps_pins(reading.plan):
                return None
            if self.trials.has_room(reading):
                return reading.plan
            if reading.plan.predict().calls["actor_train"].peak_memory_gib > engine.device:
                break
        return None


def _fractions(plan: Plan, engine: EngineMemory) -> list[float]:
    """Return round fractions of the device to try for the rollout engine, the best first.

    Memory that nothing else wants goes to the cache, for unusually long responses.
    """
    needed = min(engine.fraction(plan.calls[GENERATE].options.kv_cache_gib or 0), _LARGEST_FRACTION)
    fullest = min(_LARGEST_FRACTION, 1 - plan.job.cluster.memory_margin)
    spare = fullest - plan.predict().calls[GENERATE].peak_memory_gib / engine.device
    generous = math.floor(10 * min(needed + spare, _GENEROUS_FRACTION)) / 10
    near = dict.fromkeys((math.ceil(100 * needed) / 100, math.floor(100 * needed) / 100))
    return [generous, *near] if generous > needed else list(near)


def _outline(job: Job, call: Call, layout: Layout, offload: tuple[Part, ...]) -> Placement:
    """Return a placement without budgets. `offload` is the trainers'; where it has any part, frozen weights go too."""
    if call.verb == "train":
        return Placement(layout, Options(sequence_parallel=layout.tp > 1), offload)
    options = Options(draft_tokens=pin_of(job, call).draft_tokens or 0)
    return Placement(layout, options, PARTS[:1] if offload and not job.dataflow.trainer(call.model) else ())
