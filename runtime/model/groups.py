"""Creates process groups for any number of layouts in one world."""

from collections.abc import Iterable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from realplan.planner.spec.layout import Layout
from realplan.runtime.device.device import Device

# A device may wait in a transfer for as long as the longest call takes elsewhere.
TIMEOUT = timedelta(days=1)


class Groups:
    """Creates each group once.

    Every worker must ask for the same groups in the same order, whether or not it is in them.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_ranks: dict[tuple[tuple[int, ...], str | None], dist.ProcessGroup] = {}
        self.transfers: dist.ProcessGroup = dist.new_group(timeout=TIMEOUT)
        self._warm_up(self.transfers)

    def create(self, partition: Iterable[Sequence[int]], backend: str | None = None) -> dist.ProcessGroup | None:
        """Make a group of each set of ranks, and return the one that this device is in."""
        mine = None
        for ranks in map(tuple, partition):
            if (ranks, backend) not in self._by_ranks:
                self._by_ranks[ranks, backend] = dist.new_group(list(ranks), timeout=TIMEOUT, backend=backend)
            if self._device.index in ranks:
                mine = self._by_ranks[ranks, backend]
        return mine

    def replicas_on_host(self, layout: Layout) -> dist.ProcessGroup | None:
        """Return a group of this rank's counterparts in other replicas, which takes no device memory."""
        return self.create(layout.groups("dp"), "gloo") if layout.dp > 1 else None

    def replica_on_host(self, layout: Layout) -> dist.ProcessGroup | None:
        """Return a group of the ranks of this rank's replica, which takes no device memory."""
        replicas = [layout.replica_devices(replica) for replica in range(layout.dp)]
        return self.create(replicas, "gloo") if len(replicas[0]) > 1 else None

    def of_layout(self, layout: Layout) -> ProcessGroupCollection | None:
        """Create a layout's groups, and return this device's, or None outside the mesh.

        A layout and its reverse share their groups, so a rank in the pp group is not a stage.
        """
        tp, dp, cp, pp, ep, same_experts = (
            self.create(layout.groups(dimension)) for dimension in ("tp", "dp", "cp", "pp", "ep", "expert_dp")
        )
        same_weights = self.create(layout.groups("dp", "cp"))
        ends = self.create(sorted({pipeline[0], pipeline[-1]}) for pipeline in layout.groups("pp"))
        replica, all_experts = self.create(layout.groups("pp", "tp")), self.create(layout.groups("pp", "ep", "tp"))
        mesh = self.create([layout.mesh])
        if pp is None:
            return None
        if layout.pp > 1:
            self._warm_up(pp)
        groups = ProcessGroupCollection()
        groups.tp = groups.tp_cp = groups.expt_tp = tp
        groups.dp, groups.dp_cp = dp, same_weights
        groups.pp, groups.embd, groups.pos_embd = pp, ends, None
        groups.mp, groups.cp = replica, cp
        groups.ep, groups.expt_dp, groups.tp_ep_pp = ep, same_experts, all_experts
        groups.intra_dist_opt = mesh
        return groups

    def _warm_up(self, group: dist.ProcessGroup) -> None:
        """Use a group once.

        NCCL needs every member in a group's first operation, which a send between two of them would not have.
        """
        dist.all_reduce(torch.zeros(1, device=self._device.place), group=group)
