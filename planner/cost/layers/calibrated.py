"""Prices one rank's layers by the preset's curves, bent to pass through a profile's points where it has any."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from realplan.planner.cost.interpolation import Correction
from realplan.planner.cost.layers.roofline import Roofline
from realplan.planner.cost.profile.file import LayerQuantity, LayerTable
from realplan.planner.cost.values import Values


class LayerCosts:
    """Gives a layer's costs, from a preset and a profile alike. `profiled` models what the tables measured."""

    def __init__(self, roofline: Roofline, profiled: Roofline, tables: Iterable[LayerTable]) -> None:
        self.roofline, self._profiled = roofline, profiled
        self._tables = [table for table in tables if table.points and table.tp == roofline.tp]

    def __call__(self, quantity: LayerQuantity, size: Values, context: Values = 1) -> Values:
        modelled = self.roofline.value(quantity, size, context)
        return modelled * self.correction(quantity, size, context) if self._tables else modelled

    def decode_s(self, tokens: Values, context: Values, span: Values) -> Values:
        """Return a block's time in decoding, where each sequence has `span` of the tokens.

        The correction is that of a plain step with as many tokens, which reads as much of the KV cache.
        """
        modelled = self.roofline.block_decode_s(tokens, context, span)
        return modelled * self.correction("block_decode_s", tokens, context / span) if self._tables else modelled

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
            if table.quantity == "block_activation_bytes":
                # Training's memory adds this itself, for the layout's `ep`.
                values = values - self._profiled.routing_kept_bytes(sizes)
            ratios = values / self._profiled.value(table.quantity, sizes, contexts)
            corrections[table.quantity] = Correction(sizes, contexts, ratios)
        return corrections
