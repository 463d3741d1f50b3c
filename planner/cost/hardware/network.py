"""Prices collectives, sends and copies.

A domain is the devices that the `intra_node` link joins: one node, or a rack where NVLink spans it. The `inter_node`
link lies between domains.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import product
from typing import Literal, get_args

import numpy as np

from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.constants import Preset
from realplan.planner.cost.hardware.presets import preset_basis, preset_of
from realplan.planner.cost.interpolation import Correction
from realplan.planner.cost.profile.file import PROFILED_COLLECTIVES, LinkOperation, LinkTable, Reach
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.planner.rules import Link
from realplan.planner.spec.cluster import Cluster
from realplan.planner.units import GBYTE

Collective = Literal["all_reduce", "one_shot_all_reduce", "all_gather", "reduce_scatter", "all_to_all"]

# An assumption, which a profile replaces: no public table times copies to pinned host memory.
HOST_LINK_SHARE = 0.8

# The profiled collective that stands for one that a profile lacks. Early ones have no all-to-all.
_STAND_INS: dict[str, LinkOperation] = {"one_shot_all_reduce": "all_reduce", "all_to_all": "all_gather"}


def intra_node_s(preset: Preset, byte_s: Values, operation: Collective, size_bytes: Values, devices: Values) -> Values:
    """Return the time of a collective inside a domain.

    Each device passes on all but its own share, twice for an all-reduce. `byte_s` is the datasheet's.
    """
    latency_s = preset.link_latency_s + preset.link_hop_s * (devices - 1)
    rate = byte_s * preset.link_share
    if operation == "all_reduce":
        latency_s, rate = latency_s + preset.link_hop_s * (devices - 1), byte_s * preset.all_reduce_share / 2
    elif operation == "one_shot_all_reduce":
        latency_s, rate = preset.one_shot_latency_s, rate / 2
    moving_s = size_bytes * ((devices - 1) / devices / rate)
    # Messages of middling size reach neither limit.
    return (devices > 1) * (latency_s + moving_s + np.sqrt(latency_s * moving_s) / 2)


class Network:
    def __init__(self, cluster: Cluster, tables: Iterable[LinkTable]) -> None:
        self.domain_devices = cluster.domain_devices
        self._spans_nodes = cluster.domain_devices > cluster.devices_per_node
        self._cluster, self._preset, self._common = cluster, preset_of(cluster), fitted.COMMON
        # A bandwidth that the job states asks "what if", so it wins over a measurement.
        # The two nodes of a profile may share a rack, and then say nothing of the network between racks.
        unused = {
            "intra_node": cluster.intra_node_gbyte_s,
            "inter_node": cluster.inter_node_gbyte_s or self._spans_nodes,
        }
        self._tables = [t for t in tables if t.points and (t.operation.endswith("_copy") or not unused[t.span])]

    @property
    def basis(self) -> str:
        stated_intra, stated_inter = self._cluster.intra_node_gbyte_s, self._cluster.inter_node_gbyte_s
        intra = "stated" if stated_intra else "profiled" if self._measured("send") else preset_basis(self._cluster)
        inter = "stated" if stated_inter else "profiled" if self._measured("send", "inter_node") else "datasheet"
        if self._cluster.devices == self.domain_devices or intra == inter:
            return intra
        return f"{intra} inside {'NVLink domains' if self._spans_nodes else 'nodes'}, {inter} between them"

    @property
    def knows_intra_node(self) -> bool:
        """Say whether the job or a profile gives the link inside a domain."""
        return bool(self._cluster.intra_node_gbyte_s or self._measured("send"))

    @cached_property
    def intra_node(self) -> Link:
        nominal = Link(self._preset.link_latency_s, float(self._intra_byte_s(2)) * self._preset.link_share)
        return self._measured_link("send") or nominal

    @cached_property
    def inter_node(self) -> Link:
        """Return the link between domains, which is never better than the one inside a domain."""
        gbyte_s = self._cluster.inter_node_gbyte_s or self._cluster.datasheet.inter_node_gbyte_s
        nominal = Link(self._common.inter_node_latency_s, gbyte_s * GBYTE * self._common.inter_node_share)
        link = self._measured_link("send", "inter_node") or nominal
        return Link(max(link.latency_s, self.intra_node.latency_s), min(link.byte_s, self.intra_node.byte_s))

    @cached_property
    def host(self) -> Link:
        nominal = self._cluster.datasheet.host_gbyte_s * GBYTE * HOST_LINK_SHARE
        return self._measured_link("host_copy") or Link(self._preset.link_latency_s, nominal)

    @cached_property
    def local(self) -> Link:
        """Return the speed of a copy within a device, which reads and writes each byte."""
        nominal = self._cluster.datasheet.memory_gbyte_s * GBYTE * self._preset.memory_share / 2
        return self._measured_link("device_copy") or Link(self._preset.kernel_s, nominal)

    def within_one_domain(self, *meshes: range) -> bool:
        return len({end // self.domain_devices for mesh in meshes for end in (mesh[0], mesh[-1])}) == 1

    def crosses_domains(self, first: int, devices: Values, block: Values) -> Values:
        """Say whether, in a mesh cut into blocks of consecutive devices, some block lies in two domains."""
        to_border = self.domain_devices - first % self.domain_devices
        second_border_cuts = (devices > to_border + self.domain_devices) & (self.domain_devices % block != 0)
        return (devices > to_border) & ((to_border % block != 0) | second_border_cuts)

    def send_s(self, size_bytes: Values, crosses: Values) -> Values:
        return np.where(crosses, self.inter_node.time_s(size_bytes), self.intra_node.time_s(size_bytes))

    def collective_s(
        self, operation: Collective, size_bytes: Values, devices: Values, crosses: Values, stride: int = 1
    ) -> Values:
        """Return the time of a collective among `devices` that lie `stride` apart.

        `size_bytes` is the whole buffer of one of them.
        """
        if (
            operation == "one_shot_all_reduce"
            and self._spans_nodes
            and np.max(devices) > self._cluster.devices_per_node
        ):
            # It maps its peers' memory, which only those on its node can offer.
            operation = "all_reduce"
        inside_s = intra_node_s(self._preset, self._intra_byte_s(devices), operation, size_bytes, devices)
        if correction := self._correction(operation, "intra_node"):
            inside_s = inside_s * correction(size_bytes, devices)
        if crosses is False:
            return inside_s
        # However many a domain could hold, at most half of the group is on the narrower side of a border.
        members = np.clip(devices // 2, 1, max(1, self.domain_devices // stride))
        across_s = self._across_domains_s(operation, size_bytes, devices, members)
        if correction := self._correction(operation, "inter_node"):
            across_s = across_s * correction(size_bytes, devices)
        return np.where(crosses, np.maximum(inside_s, across_s), inside_s)

    def congestion(self, domains: Values) -> Values:
        """Return how much longer a collective takes when so many domains load the fabric at once.

        A profile's tables have the congestion of the nodes that it ran on in them already.
        """
        profiled = max((table.devices for table in self._measured("all_gather", "inter_node")), default=1)
        return np.maximum(1, domains / profiled) ** self._common.congestion_exponent

    def _intra_byte_s(self, devices: Values) -> Values:
        """Return the datasheet's rate of one device in a group of so many, or else the job's."""
        stated, sheet = self._cluster.intra_node_gbyte_s, self._cluster.datasheet
        if sheet.peer_gbyte_s and not stated:
            return GBYTE * np.clip((devices - 1) * sheet.peer_gbyte_s, sheet.peer_gbyte_s, sheet.intra_node_gbyte_s)
        return GBYTE * (stated or sheet.intra_node_gbyte_s)

    def _across_domains_s(self, operation: Collective, size_bytes: Values, devices: Values, members: Values) -> Values:
        """Return the time of a collective that spans domains.

        In a ring, a domain's `members` pool their links. In an all-to-all each sends its own data.
        """
        link = self.inter_node
        if operation == "all_to_all":
            return link.time_s(size_bytes * np.maximum(1, devices - members) / devices)
        ring_s = self._common.inter_node_hop_s * (devices - 1) + link.time_s(size_bytes * (1 - 1 / devices) / members)
        if operation.endswith("all_reduce"):
            return (devices > 1) * np.minimum(2 * ring_s, self._tree_s(size_bytes, devices, members))
        return (devices > 1) * ring_s

    def _tree_s(self, size_bytes: Values, devices: Values, members: Values) -> Values:
        """Return the time of an all-reduce that sums inside each node, and then up a tree of nodes and down again.

        NCCL takes it for small buffers, such as decoding's, since its hops grow only with the logarithm of the nodes.
        """
        link, levels = self.inter_node, np.ceil(np.log2(np.maximum(2, devices / members)))
        near = np.minimum(devices, members)
        inside_s = intra_node_s(self._preset, self._intra_byte_s(near), "all_reduce", size_bytes, near)
        return inside_s + 2 * (levels * link.latency_s + size_bytes / members / link.byte_s)

    def _measured(self, operation: LinkOperation, span: Reach = "intra_node") -> list[LinkTable]:
        return [table for table in self._tables if (table.operation, table.span) == (operation, span)]

    def _measured_link(self, operation: LinkOperation, span: Reach = "intra_node") -> Link | None:
        """Return a link as the profile measured it.

        The smallest message gives the latency, and the one nearest a bucket's size the bandwidth.
        """
        points = [point for table in self._measured(operation, span) for point in table.points]
        if not points:
            return None
        size_bytes, time_s = min(points, key=lambda point: abs(point[0] - BUCKET_BYTES))
        return Link(min(points)[1], size_bytes / time_s)

    def _correction(self, operation: Collective, span: Reach) -> Correction | None:
        profiled = operation if (operation, span) in self._corrections else _STAND_INS.get(operation, operation)
        return self._corrections.get((profiled, span))

    @cached_property
    def _corrections(self) -> dict[tuple[str, str], Correction]:
        """Return the profile's correction of each collective.

        Between nodes, a profile's groups have one member on each.
        """
        corrections: dict[tuple[str, str], Correction] = {}
        for operation, span in product(PROFILED_COLLECTIVES, get_args(Reach)):
            if tables := [table for table in self._measured(operation, span) if table.devices > 1]:
                groups, sizes, times = np.array([(t.devices, *point) for t in tables for point in t.points]).T
                if span == "inter_node":
                    modelled_s = self._across_domains_s(operation, sizes, groups, members=1)
                else:
                    modelled_s = intra_node_s(self._preset, self._intra_byte_s(groups), operation, sizes, groups)
                corrections[operation, span] = Correction(sizes, groups, times / modelled_s)
        return corrections
