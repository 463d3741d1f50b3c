"""Prices plans as the framework would run them. Each is written as settings and read back, so it can be exported."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.errors import DoesNotFitError, InputError, NoMarginError
from realplan.planner.frameworks.dialects.base import Dialect, Placements
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.environment import shrinks_uncounted_rollout
from realplan.planner.frameworks.reading.plan_cache import PlanCache
from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.frameworks.round_trip import changed_experiment, read_back, written
from realplan.planner.plan import Plan
from realplan.planner.search.margin import describe_tight_fit
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engines

# A smaller gain is not worth a further step of the search.
NEAR_ENOUGH = 0.005


@dataclass
class Trials:
    """Counts the plans that were tried, and remembers what was wrong with those that failed."""

    dialect: Dialect
    profile: Profile | None
    evaluated: int = 0
    violation: str | None = None
    shortfall: str | None = None
    # The smallest plan that fits, of those that do not leave the margin.
    tight_fit: Prediction | None = None
    # The side effects that the start has too.
    tolerated: Sequence[str] = ()
    # The plan whose rollout keeps its GPUs while its turns are not counted.
    start: Plan | None = None
    plans: PlanCache = field(default_factory=PlanCache)

    def read_back(self, job: Job, placements: Placements) -> Reading | None:
        """Return what the framework makes of some placements, unless that is invalid."""
        reading = self.as_exported(job, placements)
        return reading if self.accepts(reading) else None

    def as_exported(self, job: Job, placements: Placements) -> Reading:
        reading = read_back(self.dialect, job, written(self.dialect, job, placements), self.profile)
        if change := changed_experiment(job, reading.job):
            raise InputError(f"{job.origin.label}: {self.dialect.title} cannot run this job: {change}")
        return self.plans.shared(reading)

    def accepts(self, reading: Reading) -> bool:
        """Say whether nothing speaks against a reading. What does is remembered, for a refusal."""
        self.violation = (objection := self.objection(reading)) or self.violation
        return not objection

    def objection(self, reading: Reading) -> str | None:
        """Return a broken rule, or a way in which the layout changes the experiment or risks a slower step."""
        if shrinks_uncounted_rollout(self.start, reading.plan):
            return "the rollout would have fewer GPUs than in the config, which needs --set lengths.turns=N"
        side_effects = (each.removesuffix(".") for each in reading.notes.side_effects if each not in self.tolerated)
        return next(iter([*reading.notes.violations, *side_effects]), None)

    def has_room(self, reading: Reading) -> bool:
        """Say whether a plan fits, and leaves the margin free."""
        assert reading.plan, "only a violation leaves no plan"
        predicted = reading.plan.predict()
        if reading.notes.starved or not predicted.fits:
            self.shortfall = reading.notes.starved or predicted.shortfall()
        elif predicted.leaves_margin:
            return True
        elif not self.tight_fit or predicted.peak_memory_gib < self.tight_fit.peak_memory_gib:
            self.tight_fit = predicted
        return False

    def failure(self, job: Job) -> InputError:
        opening = f"{job.origin.label}: no plan that {self.dialect.title} can express"
        more = f"--set cluster.nodes={2 * job.cluster.nodes}"
        if self.tight_fit:
            return NoMarginError(
                f"{job.origin.label}: for {self.dialect.title} on {job.cluster}, "
                f"{describe_tight_fit(self.tight_fit)}. To keep the margin, try more devices: {more}"
            )
        if self.violation and not self.shortfall:
            return InputError(f"{opening} is valid on {job.cluster}; in the last, {self.violation}")
        detail = f" In the last one tried, {self.shortfall}." if self.shortfall else ""
        pins = " and keeps the pins" if job.pin else ""
        return DoesNotFitError(f"{opening} fits on {job.cluster}{pins}.{detail} Try more: {more}")


def engines_of(plan: Plan) -> Engines:
    return Engines(plan.calls["actor_train"].layout.engine, plan.calls[GENERATE].layout.engine)


def keeps_pins(plan: Plan) -> bool:
    for name, pin in plan.job.pin.items():
        if name in plan.calls:
            placement = plan.calls[name]
            found = dict(placement.to_entry()) | {"engine": placement.layout.engine, "offload": placement.offload}
            found |= {
                "ep": placement.layout.ep,
                "cp": placement.layout.cp,
                "draft_tokens": placement.options.draft_tokens or 0,
            }
            wanted = dict(pin) | {"offload": None if pin.offload is None else pin.offloaded(plan.job.dataflow[name])}
            if any(value is not None and found[key] not in (value, None) for key, value in wanted.items()):
                return False
    return True
