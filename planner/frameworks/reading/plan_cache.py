"""Lets the many readings of an adviser or a search share their prices."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.plan import Plan, entries_of, variant_of


@dataclass
class PlanCache:
    """Remembers plans with one profile. A change to a config mostly leaves the job and most of its calls alone."""

    # The first plan of each job, and all of its plans by their entries.
    _by_job: list[tuple[Plan, dict[Hashable, Plan]]] = field(default_factory=list)

    def shared(self, reading: Reading) -> Reading:
        return replace(reading, plan=self.alike(reading.plan)) if reading.plan else reading

    def alike(self, plan: Plan) -> Plan:
        """Return an equal plan, which reuses what earlier ones for the same job have priced."""
        entries = entries_of(plan)
        key = tuple(entries.items())
        for first, plans in reversed(self._by_job):
            if first.job == plan.job:
                if key not in plans:
                    plans[key] = variant_of(first, entries)
                return plans[key]
        self._by_job.append((plan, {key: plan}))
        return plan
