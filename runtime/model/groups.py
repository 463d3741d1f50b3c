"""Process groups for any number of layouts in one world."""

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
    """Every worker must ask for the same groups in the same order, whether or not it is in them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._by_ranks: dict[tuple[int, ...], dist.ProcessGroup] = {}
        self.transfers: dist.ProcessGroup = dist.new_group(timeout=TIMEOUT)
        self._warm_up(self.transfers)

    def own(self, partition: Iterable[Sequence[int]]) -> dist.ProcessGroup | None:
        """Make a group of each set of ranks, and return the one that this device is in."""
        own = None
        for ranks in map(tuple, partition):
            if ranks not in self._by_ranks:
                self._by_ranks[ranks] = dist.new_group(list(ranks), timeout=TIMEOUT)
            if self._device.index in ranks:
                own = self._by_ranks[ranks]
        return own

    def of_layout(self, layout: Layout) -> ProcessGroupCollection | None:
        """None on a device outside the layout's mesh.

        A layout and its reverse share their groups, so a rank in the pp group is not a stage.
        """
        grid = torch.tensor(layout.mesh).view(layout.pp, layout.dp, layout.tp)
        pipelines = grid.flatten(1).T
        tp = self.own(grid.flatten(0, 1).tolist())
        dp = self.own(grid.transpose(1, 2).flatten(0, 1).tolist())
        pp = self.own(pipelines.tolist())
        ends = self.own(pipelines[:, sorted({0, layout.pp - 1})].tolist())
        replica = self.own(grid.transpose(0, 1).flatten(1).tolist())
        by_experts = grid.view(layout.pp, -1, layout.ep, layout.tp)
        ep = self.own(by_experts.transpose(2, 3).flatten(0, 2).tolist())
        same_experts = self.own(by_experts.movedim(1, 3).flatten(0, 2).tolist())
        all_experts = self.own(by_experts.transpose(0, 1).flatten(1).tolist())
        alone = self.own([device] for device in layout.mesh)
        mesh = self.own([layout.mesh])
        if pp is None:
            return None
        if layout.pp > 1:
            self._warm_up(pp)
        groups = ProcessGroupCollection()
        groups.tp = groups.tp_cp = groups.expt_tp = tp
        groups.dp = groups.dp_cp = dp
        groups.pp, groups.embd, groups.pos_embd = pp, ends, None
        groups.mp, groups.cp = replica, alone
        groups.ep, groups.expt_dp, groups.tp_ep_pp = ep, same_experts, all_experts
        groups.intra_dist_opt = mesh
        return groups

    def _warm_up(self, group: dist.ProcessGroup) -> None:
        """NCCL needs every member in a group's first operation, which a send between two of them would not have."""
        dist.all_reduce(torch.zeros(1, device=self._device.place), group=group)
