"""The cost of one rank's layers: the preset's curves, bent to pass through a profile's points where it has any."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from realplan.planner.cost.layers.roofline import Roofline
from realplan.planner.cost.profile.file import LayerQuantity, LayerTable
from realplan.planner.cost.values import Values


class Correction:
    """Measured over modelled, interpolated in log size and log context and held constant beyond the grid.

    Correcting a physical curve, and not joining the points, keeps lengths outside the grid reasonable.
    """

    def __init__(self, sizes: Values, contexts: Values, ratios: Values) -> None:
        self._contexts = np.unique(contexts)
        by_size = np.argsort(sizes)
        self._rows = [
            (np.log(sizes[row]), ratios[row])
            for row in (by_size[contexts[by_size] == context] for context in self._contexts)
        ]

    def __call__(self, size: Values, context: Values = 1) -> Values:
        log_size, log_context, knots = np.log(np.maximum(size, 1)), np.log(context), np.log(self._contexts)
        return sum(
            np.interp(log_context, knots, weights) * np.interp(log_size, *row)
            for weights, row in zip(np.eye(len(knots)), self._rows, strict=True)
        )


class LayerCosts:
    """The one interface of presets and profiles. `profiled` models what the tables measured."""

    def __init__(self, roofline: Roofline, profiled: Roofline, tables: Iterable[LayerTable]) -> None:
        self.roofline, self._profiled = roofline, profiled
        self._tables = [table for table in tables if table.points and table.tp == roofline.tp]

    def __call__(self, quantity: LayerQuantity, size: Values, context: Values = 1) -> Values:
        modelled = self.roofline.value(quantity, size, context)
        return modelled * self.correction(quantity, size, context) if self._tables else modelled

    def correction(self, quantity: LayerQuantity, size: Values, context: Values) -> Values:
        correction = self._corrections.get(quantity)
        return correction(size, context) if correction else 1.0

    @property
    def measured(self) -> bool:
        return bool(self._tables)

    @cached_property
    def _corrections(self) -> dict[LayerQuantity, Correction]:
        corrections = {}
        for table in self._tables:
            sizes, contexts, values = np.array(table.points).T
            ratios = values / self._profiled.value(table.quantity, sizes, contexts)
            corrections[table.quantity] = Correction(sizes, contexts, ratios)
        return corrections
