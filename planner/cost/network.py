"""The time of collectives, sends and copies."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.layers import Correction
from realplan.planner.cost.profile import LinkOperation, LinkTable
from realplan.planner.cost.roofline import MEMORY_EFFICIENCY, Values
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.units import GBYTE

# Round assumptions, which a profile replaces inside a node.
LINK_EFFICIENCY = 0.8
INTRA_NODE_LATENCY_S = 10e-6
INTER_NODE_LATENCY_S = 25e-6


class Link(NamedTuple):
    latency_s: float
    byte_s: float

    def time_s(self, size_bytes: Values) -> Values:
        return self.latency_s + size_bytes / self.byte_s


class Network:
    def __init__(self, cluster: Cluster, tables: Iterable[LinkTable]) -> None:
        self.devices_per_node = cluster.devices_per_node
        self._cluster = cluster
        # A bandwidth that the job states asks "what if", so it wins over a measurement.
        overridden = ("all_reduce", "all_gather", "reduce_scatter", "send") if cluster.intra_node_gbyte_s else ()
        self._tables = [t for t in tables if t.points and t.span == "intra_node" and t.operation not in overridden]

    @property
    def basis(self) -> str:
        stated_intra, stated_inter = self._cluster.intra_node_gbyte_s, self._cluster.inter_node_gbyte_s
        intra = "stated" if stated_intra else "profiled" if self._measured("send") else "datasheet"
        inter = "stated" if stated_inter else "datasheet"
        return intra if self._cluster.nodes == 1 or intra == inter else f"{intra} inside nodes, {inter} between them"

    @cached_property
    def intra_node(self) -> Link:
        return self._measured_link("send") or self._nominal_intra_node

    @cached_property
    def inter_node(self) -> Link:
        gbyte_s = self._cluster.inter_node_gbyte_s or self._cluster.datasheet.inter_node_gbyte_s
        return Link(INTER_NODE_LATENCY_S, min(gbyte_s * GBYTE * LINK_EFFICIENCY, self.intra_node.byte_s))

    @cached_property
    def host(self) -> Link:
        nominal = self._cluster.datasheet.host_gbyte_s * GBYTE * LINK_EFFICIENCY
        return self._measured_link("host_copy") or Link(INTRA_NODE_LATENCY_S, nominal)

    @cached_property
    def local(self) -> Link:
        """A copy within a device, which reads and writes each byte."""
        nominal = self._cluster.datasheet.memory_gbyte_s * GBYTE * MEMORY_EFFICIENCY / 2
        return self._measured_link("device_copy") or Link(INTRA_NODE_LATENCY_S, nominal)

    def within_one_node(self, *meshes: range) -> bool:
        return len({end // self.devices_per_node for mesh in meshes for end in (mesh[0], mesh[-1])}) == 1

    def crosses_nodes(self, first: int, devices: Values, block: Values) -> Values:
        """Whether, in a mesh cut into blocks of consecutive devices, some block lies on two nodes."""
        to_border = self.devices_per_node - first % self.devices_per_node
        second_border_cuts = (devices > to_border + self.devices_per_node) & (self.devices_per_node % block != 0)
        return (devices > to_border) & ((to_border % block != 0) | second_border_cuts)

    def send_s(self, size_bytes: Values, crosses: Values) -> Values:
        return np.where(crosses, self.inter_node.time_s(size_bytes), self.intra_node.time_s(size_bytes))

    def collective_s(
        self, operation: LinkOperation, size_bytes: Values, devices: Values, crosses: Values, stride: int = 1
    ) -> Values:
        """A group of `devices` that lie `stride` apart. Its members on one node pool their links to other nodes."""
        inside_s = _ring_s(operation, size_bytes, devices, self._nominal_intra_node)
        inside_s = inside_s * self._correction(operation, size_bytes, devices)
        members = max(1, self.devices_per_node // stride)
        pooled = Link(self.inter_node.latency_s, min(self.inter_node.byte_s * members, self.intra_node.byte_s))
        across_s = np.maximum(inside_s, _ring_s(operation, size_bytes, devices, pooled))
        return np.where(crosses, across_s, inside_s)

    @cached_property
    def _nominal_intra_node(self) -> Link:
        gbyte_s = self._cluster.intra_node_gbyte_s or self._cluster.datasheet.intra_node_gbyte_s
        return Link(INTRA_NODE_LATENCY_S, gbyte_s * GBYTE * LINK_EFFICIENCY)

    def _measured(self, operation: LinkOperation) -> list[LinkTable]:
        return [table for table in self._tables if table.operation == operation]

    def _measured_link(self, operation: LinkOperation) -> Link | None:
        """The smallest message gives the latency, and the one nearest a bucket's size the bandwidth."""
        points = [point for table in self._measured(operation) for point in table.points]
        if not points:
            return None
        size_bytes, time_s = min(points, key=lambda point: abs(point[0] - BUCKET_BYTES))
        return Link(min(points)[1], size_bytes / time_s)

    def _correction(self, operation: LinkOperation, size_bytes: Values, devices: Values) -> Values:
        correction = self._corrections.get(operation)
        return correction(size_bytes, devices) if correction else 1.0

    @cached_property
    def _corrections(self) -> dict[LinkOperation, Correction]:
        corrections: dict[LinkOperation, Correction] = {}
        for operation in ("all_reduce", "all_gather", "reduce_scatter"):
            tables = [table for table in self._measured(operation) if table.devices > 1]
            if tables:
                groups, sizes, times = np.array([(t.devices, *point) for t in tables for point in t.points]).T
                ratios = times / _ring_s(operation, sizes, groups, self._nominal_intra_node)
                corrections[operation] = Correction(sizes, groups, ratios)
        return corrections


def _ring_s(operation: LinkOperation, size_bytes: Values, devices: Values, link: Link) -> Values:
    """Each device passes on all but its own share, twice for an all-reduce. Latency grows as in a tree."""
    passes = 2 if operation == "all_reduce" else 1
    return link.latency_s * np.log2(devices) + passes * size_bytes * (devices - 1) / devices / link.byte_s
