"""Prices the memory that a plan holds from its first step to its last, beside its tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.drafts import drafts_to_try
from realplan.planner.cost.calls.generation import most_sequences
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import decoding_bytes
from realplan.planner.cost.calls.rollouts import steady_state_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import Program, Run
from realplan.planner.program.limits import BUCKET_BYTES, DRAFT_HISTORY_BYTES, DRAFT_TABLE_BYTES
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.dataflow import Call
from realplan.planner.units import GIB

# Round assumptions: the CUDA context, and the buffers of one NCCL communicator's collectives.
CONTEXT_BYTES = 1.0 * GIB
COMMUNICATOR_BYTES = 0.25 * GIB
# For each device that one sends to and receives from over NVLink, as NVIDIA/nccl#1685 measured on 8 H100s.
NVLINK_PEER_BYTES = 0.44 * GIB
# NCCL gives every peer as many channels as the communicator's slowest link deserves. This is for PCIe or a network.
SLOW_LINK_SHARE = 1 / 8
# The buffer has a token's id, log-probability and text, and a response's Python objects.
_BUFFERED_TOKEN_BYTES, _BUFFERED_RESPONSE_BYTES = 12, 1024


class Communicators(NamedTuple):
    """Divides the bytes that NCCL keeps for a call by who else uses them."""

    # All calls with the same mesh and degrees share these, and all such trainers the next.
    of_layout: Values
    of_trainers: Values
    unshared: Values


def overhead_bytes(costs: CostModel, program: Program, with_torch: bool = True) -> Values:
    """Return each device's memory beside its tensors, or without `with_torch` the part outside torch's allocator."""
    sizes = reserved_bytes(costs) - (0 if with_torch else 2 * BUCKET_BYTES) + nccl_bytes(costs, [program])
    for run in program.runs:
        if with_torch:
            layouts = LayoutBatch.of(costs, run.call.model, run.layout)
            call = replace(run.call, sequences=run.tail.samples) if run.resumes and run.tail else run.call
            sizes[run.layout.mesh] += np.ravel(graphs_bytes(layouts, call, run.options.draft_tokens))
    return sizes


def nccl_bytes(costs: CostModel, programs: Sequence[Program]) -> Values:
    """Return what the communicators of these programs' calls keep on each device, counting each one once."""
    sizes, counted = np.zeros(max(program.device_count for program in programs)), set()
    for run in (run for program in programs for run in program.runs if run.samples != "tail" or run.paused_in):
        layout = run.layout
        degrees = layout.mesh, layout.tp, layout.pp, layout.ep, layout.cp, layout.engine
        users = [("layout",), ("trainers", run.call.verb), ("call", run.call.name, run.pauses)]
        parts = communicators_of(LayoutBatch.of(costs, run.call.model, layout), run.call, run.pauses)
        for user, size in zip(users, parts, strict=True):
            if (degrees, user) not in counted:
                counted.add((degrees, user))
                sizes[layout.mesh] += size.item()
    return sizes


def reserved_bytes(costs: CostModel) -> float:
    """Return what every device holds whatever the plan: two transfer buckets, a GPU's context, the transfer group."""
    if costs.job.cluster.is_cpu:
        return 2.0 * BUCKET_BYTES
    peers_bytes = _transfer_peers_bytes(costs) if len(costs.job.dataflow.calls) > 1 else 0
    return 2 * BUCKET_BYTES + CONTEXT_BYTES + _communicator_bytes(costs) + peers_bytes


def graphs_bytes(layouts: LayoutBatch, call: Call, draft_tokens: int = 0) -> Values:
    """Return what the CUDA graphs of one run keep. A tail has graphs of its own."""
    if call.verb != "generate":
        return 0
    drafts = _planned_drafts(layouts.costs, call, draft_tokens)
    return layouts.engine.graphs_bytes + decoding_bytes(layouts, most_sequences(layouts, call), drafts)


def reserved_host_bytes(costs: CostModel, runs: Sequence[Run] = ()) -> float:
    """Return what each node keeps free for its devices' drafters, and for the buffer, in case it has the controller."""
    job = costs.job
    if not costs.has_native_rollouts:
        return 0.0
    stated = {run.call.name: run.options.draft_tokens for run in runs}
    generators = (call for call in job.dataflow.calls if call.verb == "generate")
    drafters = sum(_planned_drafts(costs, call, stated.get(call.name, 0)) > 0 for call in generators)
    drafters += sum(run.resumes and run.options.draft_tokens > 0 for run in runs)
    return drafters * job.cluster.devices_per_node * (DRAFT_TABLE_BYTES + DRAFT_HISTORY_BYTES) + _buffer_bytes(costs)


def _buffer_bytes(costs: CostModel) -> float:
    """Return the memory of the groups in flight, of the reserve and of batches made ahead. A round works on a copy."""
    job = costs.job
    if not Admission.of(job):
        return 0.0
    state, response_bytes = (
        steady_state_of(job),
        _BUFFERED_RESPONSE_BYTES + _BUFFERED_TOKEN_BYTES * job.lengths.mean,
    )
    groups = state.groups_in_flight + (1 + job.training.staleness) * job.batch.prompts
    carried_bytes = _BUFFERED_TOKEN_BYTES * state.prefilled_again_tokens
    return 2 * (groups * job.batch.samples_per_prompt * response_bytes + carried_bytes)


def _planned_drafts(costs: CostModel, call: Call, draft_tokens: int) -> int:
    """Return the draft that lasting memory has room for. That is little, so it allows for any that a search tries."""
    return max(draft_tokens, int(drafts_to_try(costs, costs.job.pin.get(call.name) or CallEntry()).max()))


def communicators_of(layouts: LayoutBatch, call: Call, pauses: bool = False) -> Communicators:
    """Return what NCCL keeps for a call, which has a communicator for each degree above 1.

    Stages, holders of experts and context-parallel ranks also send to each other directly. A trainer has
    communicators for its replicas, its mesh, its experts' replicas and tied embeddings, and generation that pauses has
    one for its replicas.
    """
    costs, engine, none = layouts.costs, layouts.engine, np.zeros(layouts.dp.shape)
    if costs.job.cluster.is_cpu:
        return Communicators(none, none, none)
    each, trains = none + _communicator_bytes(costs), call.verb == "train"
    stages = _group_peers_bytes(layouts, layouts.pp, layouts.size // layouts.pp, most_peers=2)
    experts = _group_peers_bytes(layouts, layouts.ep, layouts.expert_tp, most_peers=layouts.ep)
    peers = stages + experts + _group_peers_bytes(layouts, layouts.cp, layouts.tp, most_peers=layouts.cp)
    of_layout = each * sum(degree > 1 for degree in (layouts.tp, layouts.pp, layouts.ep, layouts.cp)) + peers
    if trains:
        of_trainers, unshared = each * (2 + (layouts.ep > 1)), each * (layouts.pp > 1 and layouts.shape.tied_embeddings)
        if engine.trades_heads and layouts.cp > 1:
            # A loss sums over the replicas alone, and gradients over the context-parallel ranks too.
            of_trainers = of_trainers + each * (layouts.dp > 1)
    else:
        of_trainers, unshared = none, each * (pauses + engine.always_has_replica_group)
    # A job of one call moves nothing between calls, and transfers only a tail or the model that it saves.
    if engine.has_peer_buffers and (trains or pauses) and len(costs.job.dataflow.calls) == 1:
        unshared = unshared + _transfer_peers_bytes(costs)
    if engine.shares_communicators:
        return Communicators(of_layout, of_trainers, unshared)
    return Communicators(none, none, of_layout + of_trainers + unshared)


def _transfer_peers_bytes(costs: CostModel) -> float:
    """Return NCCL's buffers for the peers in the transfer group.

    Assignments follow the lengths, so any two devices of an NVLink domain may come to meet in the transfer group.
    """
    cluster = costs.job.cluster
    return float(_peers_bytes(costs, cluster.domain_devices - 1, cluster.devices > cluster.domain_devices))


def _group_peers_bytes(layouts: LayoutBatch, members: int, stride: Values, most_peers: int) -> Values:
    """Return NCCL's buffers for the peers in one group.

    Only peers in the same NVLink domain count, since those behind the network share their buffers.
    """
    if members == 1 or not layouts.engine.has_peer_buffers:
        return 0.0
    domain = layouts.costs.network.domain_devices
    near = np.minimum(members, -(-domain // stride))
    # Judged by size alone: a mesh that lies astride two domains needs less, and the search prices a layout only once.
    return _peers_bytes(layouts.costs, np.minimum(near - 1, most_peers), members * stride > domain)


def _communicator_bytes(costs: CostModel) -> float:
    measured_gib = costs.profile.communicator_memory_gib if costs.profile else None
    return measured_gib * GIB if measured_gib else COMMUNICATOR_BYTES


def _peers_bytes(costs: CostModel, peers: Values, crosses_domains: Values) -> Values:
    if not costs.has_transfer_group:
        return 0.0
    has_nvlink = not costs.job.cluster.datasheet.has_only_pcie
    slow_bytes = NVLINK_PEER_BYTES * SLOW_LINK_SHARE
    measured_gib = costs.profile.peer_memory_gib if costs.profile else None
    near_bytes = measured_gib * GIB if measured_gib else NVLINK_PEER_BYTES if has_nvlink else slow_bytes
    return peers * np.where(crosses_domains, slow_bytes, near_bytes)
