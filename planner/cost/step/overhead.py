"""Prices the device memory that a plan holds from its first step to its last, beside its tensors."""

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import decoding_bytes
from realplan.planner.cost.calls.workload import replica_sequences
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Program
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.planner.spec.dataflow import Call
from realplan.planner.units import GIB

# Round assumptions: the CUDA context, and the buffers of one NCCL communicator's collectives.
CONTEXT_BYTES = 1.0 * GIB
COMMUNICATOR_BYTES = 0.25 * GIB
# For each device that one sends to and receives from over NVLink, as NVIDIA/nccl#1685 measured on 8 H100s.
NVLINK_PEER_BYTES = 0.44 * GIB
# NCCL gives every peer as many channels as the communicator's slowest link deserves. This is for PCIe or a network.
SLOW_LINK_SHARE = 1 / 8
_LEAST_NVLINK_GBYTE_S = 100


def overhead_bytes(costs: CostModel, program: Program, with_torch: bool = True) -> Values:
    """Return it for each device. Without `with_torch`, it is only what torch's allocator does not manage."""
    sizes = np.full(program.device_count, reserved_bytes(costs) - (0 if with_torch else 2 * BUCKET_BYTES))
    for run in (run for run in program.runs if run.samples != "tail"):
        layouts, mesh = LayoutBatch.of(costs, run.call.model, run.layout), run.layout.mesh
        of_call = call_overhead_bytes if with_torch else communicator_bytes
        sizes[mesh.start : mesh.stop] += of_call(layouts, run.call, run.pauses)[0]
    return sizes


def reserved_bytes(costs: CostModel) -> float:
    """Return what every device holds whatever the plan: two transfer buckets, a GPU's context, the transfer group."""
    if costs.job.cluster.is_cpu:
        return 2.0 * BUCKET_BYTES
    peers_bytes = _transfer_peers_bytes(costs) if len(costs.job.dataflow.calls) > 1 else 0
    return 2 * BUCKET_BYTES + CONTEXT_BYTES + _communicator_bytes(costs) + peers_bytes


def call_overhead_bytes(layouts: LayoutBatch, call: Call, pauses: bool = False) -> Values:
    """Return what a call's communicators and its CUDA graphs keep. A tail has graphs of its own."""
    graphs = (1 + pauses) * decoding_bytes(layouts, replica_sequences(layouts, call)) if call.verb == "generate" else 0
    return communicator_bytes(layouts, call, pauses) + graphs


def communicator_bytes(layouts: LayoutBatch, call: Call, pauses: bool = False) -> Values:
    """Return what NCCL keeps for a call's communicators.

    It has one for each degree above 1. A trainer has two more, for its replicas and mesh, and one for tied embeddings.

    Generation that pauses has one for its replicas. Stages and holders of experts also send to each other directly.
    """
    costs = layouts.costs
    if costs.job.cluster.is_cpu:
        return np.zeros(layouts.dp.shape)
    count = sum(degree > 1 for degree in (layouts.tp, layouts.pp, layouts.ep, layouts.cp)) + pauses
    if call.verb == "train":
        count += 2 + (layouts.ep > 1) + (layouts.pp > 1 and layouts.shape.tied_embeddings)
    elif layouts.engine.always_has_replica_group:
        count += 1
    stages = _group_peers_bytes(layouts, layouts.pp, layouts.size // layouts.pp, most_peers=2)
    experts = _group_peers_bytes(layouts, layouts.ep, layouts.expert_tp, most_peers=layouts.ep)
    # A job of one call moves nothing between calls, and transfers only when our runtime saves the model.
    saves = layouts.engine.has_peer_buffers and call.verb == "train" and len(costs.job.dataflow.calls) == 1
    saving = _transfer_peers_bytes(costs) if saves else 0
    return np.full(layouts.dp.shape, count * _communicator_bytes(costs) + saving) + stages + experts


def _transfer_peers_bytes(costs: CostModel) -> float:
    """Return NCCL's buffers for the peers in the transfer group.

    Assignments follow the lengths, so any two devices of a node may come to meet in the transfer group.
    """
    cluster = costs.job.cluster
    return float(_peers_bytes(costs, cluster.devices_per_node - 1, crosses_nodes=cluster.nodes > 1))


def _group_peers_bytes(layouts: LayoutBatch, members: int, stride: Values, most_peers: int) -> Values:
    """Return NCCL's buffers for the peers in one group.

    Only peers on the same node count, since those behind the network share their buffers.
    """
    if members == 1 or not layouts.engine.has_peer_buffers:
        return 0.0
    on_node = np.minimum(members, -(-layouts.costs.job.cluster.devices_per_node // stride))
    # Judged by size alone: a mesh that lies astride two nodes needs less, and the search prices a layout only once.
    crosses_nodes = members * stride > layouts.costs.job.cluster.devices_per_node
    return _peers_bytes(layouts.costs, np.minimum(on_node - 1, most_peers), crosses_nodes)


def _communicator_bytes(costs: CostModel) -> float:
    measured_gib = costs.profile.communicator_memory_gib if costs.profile else None
    return measured_gib * GIB if measured_gib else COMMUNICATOR_BYTES


def _peers_bytes(costs: CostModel, peers: Values, crosses_nodes: Values) -> Values:
    if not costs.has_transfer_group:
        return 0.0
    has_nvlink = costs.job.cluster.datasheet.intra_node_gbyte_s >= _LEAST_NVLINK_GBYTE_S
    slow_bytes = NVLINK_PEER_BYTES * SLOW_LINK_SHARE
    measured_gib = costs.profile.peer_memory_gib if costs.profile else None
    within_node_bytes = measured_gib * GIB if measured_gib else NVLINK_PEER_BYTES if has_nvlink else slow_bytes
    return peers * np.where(crosses_nodes, slow_bytes, within_node_bytes)
