"""Shows what a sweep's points gain from partial rollouts and drafts, against the age that this brings."""

from collections.abc import Sequence

from realplan.planner.cost.step.rounding import rough
from realplan.planner.report.blocks import Block, Row, Table
from realplan.planner.report.rollout_cells import rollout_cells
from realplan.planner.report.sweep_point import Point

# The point that is named has this share of the best gain.
_MOST_OF_GAIN = 0.9


def rollouts_table(title: str, points: Sequence[Point]) -> list[Block]:
    """Return a table of the figures that differ between the points, or of all where they have a gain."""
    fitting = [point for point in points if point.view]
    rows = [_cells(point) for point in fitting]
    first = rows[0] if rows else {}
    titles = [name for name in first if (first["gain"] and first[name]) or len({row[name] for row in rows}) > 1]
    if not titles:
        return []
    cells = ([point.label, *(row[name] for name in titles)] for point, row in zip(fitting, rows, strict=True))
    return [Table([title, *(name.replace(" ", "\n", 1) for name in titles)], list(map(Row, cells)))]


def on_ages(points: Sequence[Point]) -> list[str]:
    """Name the point with the youngest tokens among those that are nearly the fastest."""
    aged = [point for point in points if point.gain and point.rollouts.mean_age]
    if not aged or len({point.plain_s for point in aged}) > 1:
        return []
    best = max(aged, key=lambda point: point.gain or 0)
    if (most := best.gain or 0) <= 1:
        return ["Stale tokens gain nothing at any point."]
    near = (point for point in aged if (point.gain or 0) - 1 >= _MOST_OF_GAIN * (most - 1))
    young = min(near, key=lambda point: point.rollouts.mean_age or 0)
    also = f" At {young.label} it is {_gain_and_age(young)}." if young is not best else ""
    return [f"The gain is highest at {best.label}: {_gain_and_age(best)}.{also} Stale tokens change learning."]


def _gain_and_age(point: Point) -> str:
    return f"{point.gain:.2f}x, for a mean age of {rough(point.rollouts.mean_age or 0)} versions"


def _cells(point: Point) -> dict[str, str]:
    assert point.view
    drafts = max(placement.options.draft_tokens for placement in point.view.placements.values())
    own = {"gain": f"{point.gain:.2f}x" if point.gain else "", "draft tokens": str(drafts or "")}
    return own | rollout_cells(point.rollouts._asdict())
