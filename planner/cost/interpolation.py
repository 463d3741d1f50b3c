"""Bends a modelled curve so that it passes through measured points."""

import numpy as np

from realplan.planner.cost.values import Values


class Correction:
    """Interpolates measured over modelled in log size and log context, and holds it constant beyond the points.

    Correcting a physical curve, and not joining the points, keeps sizes that were not measured reasonable.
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
