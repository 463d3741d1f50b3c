"""Lets the many readings of an adviser or a search share their prices."""

from dataclasses import dataclass, field, replace

from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.plan import Plan, entries_of, variant_of


@dataclass
class PlanCache:
    """Remembers plans with one profile. A change to a config mostly leaves the job and most of its calls alone."""

    _by_job: list[list[Plan]] = field(default_factory=list)

    def shared(self, reading: Reading) -> Reading:
        return replace(reading, plan=self.alike(reading.plan)) if reading.plan else reading

    def alike(self, plan: Plan) -> Plan:
        """Return an equal plan, which reuses what earlier ones for the same job have priced."""
        entries = entries_of(plan)
        earlier = next((plans for plans in reversed(self._by_job) if plans[0].job == plan.job), None)
        if not earlier:
            self._by_job.append([plan])
            return plan
        if not (same := next((other for other in earlier if entries_of(other) == entries), None)):
            earlier.append(same := variant_of(earlier[0], entries))
        return same
