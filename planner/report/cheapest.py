"""Chooses the cheapest point of a sweep, within a deadline if there is one, and says how safe that choice is."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from realplan.planner.cost.step.rounding import rough
from realplan.planner.report.headline import with_range
from realplan.planner.report.sweep_point import Point
from realplan.planner.report.terminal import listed
from realplan.planner.spec.cluster import Cluster


@dataclass(frozen=True)
class Choice:
    """Compares the runs of a sweep's points: by cost where all have a price, and otherwise by device-hours."""

    points: Sequence[Point]
    deadline_hours: float | None

    @cached_property
    def runs(self) -> list[Point]:
        """Return the points that fit and have a number of steps."""
        return [point for point in self.points if point.run_hours]

    def meets(self, point: Point) -> bool:
        """Say whether the point's predicted hours are within the deadline."""
        return self._is_in_time(point.run_hours)

    def safely_meets(self, point: Point) -> bool:
        """Say whether the slow end of the point's range is within the deadline too."""
        return self._is_in_time(point.run_hours and point.run_hours * point.prediction.uncertainty.high)

    def verdict(self, point: Point) -> str:
        """Say in a word how the point's range lies to the deadline."""
        if self.meets(point):
            return "yes" if self.safely_meets(point) else "at risk"
        may_meet = self._is_in_time(point.run_hours and point.run_hours * point.prediction.uncertainty.low)
        return "unlikely" if may_meet else "no"

    def hours(self, point: Point) -> str:
        """Write a run's hours and their range, with the digits that show on which side of the deadline each lies."""
        return with_range(point.run_hours or 0, point.prediction.uncertainty, "h", limit=self.deadline_hours)

    @property
    def cheapest(self) -> Point | None:
        return self._cheapest_of(filter(self.meets, self.runs))

    @property
    def cheapest_safe(self) -> Point | None:
        return self._cheapest_of(filter(self.safely_meets, self.runs))

    def findings(self) -> list[str]:
        if not self.runs:
            has_price = any(point.view and point.prediction.step_cost for point in self.points)
            return ["For each run's hours and cost, set training.steps."] if has_price else []
        if not (self.deadline_hours or self._is_priced):
            return []
        deadline = f"the deadline of {self.deadline_hours:g} h" if self.deadline_hours else ""
        if not self.cheapest:
            fastest = min(self.runs, key=lambda point: point.run_hours or 0)
            return [f"No cluster of this sweep meets {deadline}. The fastest is {self._describe(fastest)}."]
        findings = [f"The cheapest{deadline and f' that meets {deadline}'} is {self._describe(self.cheapest)}."]
        if self.cheapest_safe is not self.cheapest:
            other = "None meets it over its whole range. 'realplan search' on that point says what else would help."
            if self.cheapest_safe:
                other = f"The cheapest that meets it over its whole range is {self._describe(self.cheapest_safe)}."
            findings.append(f"The slow end of its range misses the deadline. {other}")
        return findings + self._near_ties(self.cheapest) + self._caveats() + self._other_work()

    @property
    def _is_priced(self) -> bool:
        return all(point.run_cost for point in self.runs)

    def _is_in_time(self, hours: float | None) -> bool:
        return hours is not None and (self.deadline_hours is None or hours <= self.deadline_hours)

    def _cheapest_of(self, points: Iterable[Point]) -> Point | None:
        def spending(point: Point) -> float:
            return (point.run_cost if self._is_priced else point.devices * (point.run_hours or 0)) or 0

        return min(points, key=spending, default=None)

    def _describe(self, point: Point) -> str:
        """Write a point's cluster, the swept keys that the cluster does not show, and its run."""
        shown = ("cluster.device", "cluster.nodes", "cluster.devices_per_node")
        others = ", ".join(f"{key}={value}" for key, value in point.setting.items() if key not in shown)
        cost = f", costing {with_range(point.run_cost, point.prediction.uncertainty)}" if point.run_cost else ""
        return f"{_cluster(point)}{others and f' with {others}'}: {self.hours(point)}{cost}"

    def _near_ties(self, cheapest: Point) -> list[str]:
        """Say by how much the costs differ that are rounded to the cheapest's."""
        ties, least = [], cheapest.run_cost
        for point in self.runs:
            if least and (cost := point.run_cost) and cost != least and rough(cost) == rough(least):
                ties.append(
                    f"{rough(100 * abs(cost / least - 1))}% {'more' if cost > least else 'less'} at {point.label}"
                )
        return [f"Nearly the same cost: {'; '.join(ties)}."] if ties else []

    def _other_work(self) -> list[str]:
        keys = [key for key in self.runs[0].setting if not key.startswith(("cluster.", "framework.", "pin."))]
        varied = [key for key in keys if len({repr(point.setting[key]) for point in self.runs}) > 1]
        return [f"These runs differ in {listed(varied)}, so they may not learn alike."] if varied else []

    def _caveats(self) -> list[str]:
        prices = defaultdict(set)
        for cluster in map(_cluster, self.runs):
            prices[cluster.device_name].add(cluster.device_price if self._is_priced else None)
        has_own_prices = all(isinstance(_cluster(point).price_per_device_hour, dict) for point in self.runs)
        if not has_own_prices and any(one & other for one, other in combinations(prices.values(), 2)):
            example = ", ".join(f"{name}: PRICE" for name in prices)
            return [
                "That takes an hour of each type of device to cost the same. "
                f"Give each its price: --set 'cluster.price_per_device_hour={{{example}}}'."
            ]
        return [] if self._is_priced else ["Without cluster.price_per_device_hour, that is in device-hours."]


def _cluster(point: Point) -> Cluster:
    assert point.view, "only a point that fits is chosen"
    return point.view.job.cluster
