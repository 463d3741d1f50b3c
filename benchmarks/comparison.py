"""Sets predictions beside measurements, in a table and in a figure."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

HEADER = ("Data", "Rows", "Median error", "90th percentile", "Targets", "Also")


@dataclass(frozen=True)
class Comparison:
    title: str
    predicted: list[float]
    measured: list[float]
    median_target: float = np.inf
    p90_target: float = np.inf
    unit: str = "s"
    note: str = ""
    note_holds: bool = True

    def error(self, quantile: float) -> float:
        return float(np.quantile(np.abs(np.divide(self.predicted, self.measured) - 1), quantile))

    @property
    def is_met(self) -> bool:
        return self.error(0.5) <= self.median_target and self.error(0.9) <= self.p90_target and self.note_holds

    def cells(self) -> tuple[object, ...]:
        targets = " / ".join(f"{target:.0%}" for target in (self.median_target, self.p90_target) if target < np.inf)
        verdict = f"{targets}: {'met' if self.is_met else 'MISSED'}" if targets else "none"
        return self.title, len(self.measured), f"{self.error(0.5):.1%}", f"{self.error(0.9):.1%}", verdict, self.note


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def draw(comparisons: list[Comparison], path: Path) -> None:
    rows = -(-len(comparisons) // 4)
    figure = Figure(figsize=(13, 3.2 * rows), layout="constrained")
    for index, comparison in enumerate(comparisons):
        axes, values = figure.add_subplot(rows, 4, index + 1), comparison.predicted + comparison.measured
        ends = np.array([min(values) / 1.3, max(values) * 1.3])
        axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.88", label="within 20%")
        axes.plot(ends, ends, color="0.5", linewidth=0.7)
        axes.loglog(comparison.measured, comparison.predicted, ".", color="#0072b2")
        axes.set(xlabel=f"measured ({comparison.unit})", ylabel=f"predicted ({comparison.unit})", xlim=ends, ylim=ends)
        axes.set_title(textwrap.fill(comparison.title, 36), fontsize=10)
        for axis in (axes.xaxis, axes.yaxis):
            ticks = [float(f"{tick:.2g}") for tick in np.geomspace(min(values), max(values), 4)]
            axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
            axis.set_ticks([], minor=True)
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)
