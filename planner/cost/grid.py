"""Layouts that differ only in their number of replicas, so that numpy can price them together."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from realplan.planner.cost.layers import LayerCosts
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile import LinkOperation
from realplan.planner.cost.roofline import Values
from realplan.planner.program.shards import stage_parameters
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.shape import Shape


@dataclass(frozen=True)
class Grid:
    """`dp` is a column, one row for each layout. Options broadcast against it along the second axis."""

    costs: CostModel
    model: str
    tp: int
    stage_layers: tuple[int, ...]
    dp: Values
    first_device: int = 0

    @classmethod
    def of(cls, costs: CostModel, model: str, layout: Layout) -> "Grid":
        return cls(costs, model, layout.tp, layout.stage_layers, np.array([[layout.dp]]), layout.mesh.start)

    @property
    def pp(self) -> int:
        return len(self.stage_layers)

    @property
    def shape(self) -> Shape:
        return self.costs.job.shapes[self.model]

    @property
    def layers(self) -> LayerCosts:
        return self.costs.layers(self.model, self.tp)

    @cached_property
    def stage_parameters(self) -> list[int]:
        borders = pairwise(accumulate(self.stage_layers, initial=0))
        return [stage_parameters(self.shape, range(*border), self.tp) for border in borders]

    @property
    def parameters(self) -> int:
        """On a device of the fullest stage."""
        return max(self.stage_parameters)

    def hidden_bytes(self, tokens: Values) -> Values:
        return tokens * self.shape.hidden * self.costs.job.value_bytes

    def tp_collective_s(self, operation: LinkOperation, size_bytes: Values) -> Values:
        if self.tp == 1:
            return 0.0
        return self.costs.network.collective_s(operation, size_bytes, self.tp, self._crosses(self.tp))

    def dp_collective_s(self, operation: LinkOperation, size_bytes: Values) -> Values:
        crosses = self._crosses(self.tp * self.dp)
        return self.costs.network.collective_s(operation, size_bytes, self.dp, crosses, stride=self.tp)

    def stage_send_s(self, size_bytes: Values) -> Values:
        if self.pp == 1:
            return 0.0
        return self.costs.network.send_s(size_bytes, self._crosses(self.tp * self.dp * self.pp))

    def _crosses(self, block: Values) -> Values:
        return self.costs.network.crosses_nodes(self.first_device, self.tp * self.dp * self.pp, block)
