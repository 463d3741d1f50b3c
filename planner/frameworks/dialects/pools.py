"""Says which devices a framework gives to a group of roles, and where in the cluster such a pool lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job

USUAL_NODE_DEVICES = 8
MODELS = ("actor", "critic", "reference", "reward")
ROLES = ("rollout", *MODELS)


@dataclass(frozen=True)
class Pool:
    """Gives some roles their devices. Without `nodes`, its devices simply follow those of the pool before it."""

    roles: tuple[str, ...]
    devices: int
    nodes: int | None = None

    def is_spread(self, node_devices: int) -> bool:
        return self.nodes is not None and self.nodes > 1 and self.devices < self.nodes * node_devices


def role_in(call: Call) -> str:
    return "rollout" if call.verb == "generate" else call.model


def meshes_of(pools: Sequence[Pool], node_devices: int) -> dict[str, range]:
    """Return each role's devices.

    Pools of whole nodes, or within one, go first and largest first, and lie across no border that they need not.
    """
    meshes: dict[str, range] = {}
    free = 0
    for pool in sorted(pools, key=lambda p: (0, -p.devices) if p.nodes and not p.is_spread(node_devices) else (1, 0)):
        if pool.nodes and not pool.is_spread(node_devices) and free % node_devices + pool.devices > node_devices:
            free += -free % node_devices
        meshes |= dict.fromkeys(pool.roles, range(free, free + pool.devices))
        free += pool.devices
    return meshes


def node_devices_for(pools: Sequence[Pool]) -> int:
    """Guess the devices of a node, where a config does not say."""
    widest = max((pool.devices // pool.nodes for pool in pools if pool.nodes), default=1)
    if len(pools) == 1 and pools[0].nodes:
        return widest
    return max(widest, min(USUAL_NODE_DEVICES, sum(pool.devices for pool in pools)))


def nodes_and_devices(job: Job, model: str, mesh: range) -> tuple[int, int]:
    """Return a mesh as frameworks count it: its nodes, and its devices on each."""
    spread = job.framework.pool_nodes.get(model) if job.framework else None
    nodes = spread or math.ceil(len(mesh) / job.cluster.devices_per_node)
    return nodes, math.ceil(len(mesh) / nodes)
