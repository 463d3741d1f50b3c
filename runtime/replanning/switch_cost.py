"""Works out what a move from one plan to another takes, in time and in memory."""

from collections.abc import Iterable, Sequence

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import nccl_bytes
from realplan.planner.cost.values import Values
from realplan.planner.plan import Plan
from realplan.planner.report.terminal import gibibytes
from realplan.planner.units import GIB
from realplan.runtime.checkpoints.chunks import BYTES_PER_PARAMETER


def state_bytes_by_device(plan: Plan) -> Values:
    """Return each device's bytes of masters and moments.

    Every device of a trainer is charged as much as its fullest stage.
    """
    costs, sizes = CostModel(plan.job, plan.profile), np.zeros(plan.job.cluster.devices)
    for copy in (load.copy for load in plan.program.loads if load.trained):
        parameters = LayoutBatch.of(costs, copy.model, copy.layout).optimized_parameters.item()
        sizes[copy.layout.mesh] += parameters * BYTES_PER_PARAMETER
    return sizes


def state_transfer_s(old: Plan, new: Plan) -> float:
    """Return the time to move state to the host, back to a device and on to its new owner, as if none stayed."""
    network, cluster = CostModel(new.job, new.profile).network, new.job.cluster
    sent, received = (state_bytes_by_device(plan).max() for plan in (old, new))
    link = network.intra_node if cluster.devices == cluster.domain_devices else network.inter_node
    return float(2 * network.host.time_s(sent) + link.time_s(max(sent, received)))


def host_shortage(old: Plan, new: Plan, free_bytes: Sequence[int]) -> str | None:
    """Say why some node cannot hold the state during the move, if so.

    `free_bytes` is what each device's host has now.
    """
    cluster, before, after = new.job.cluster, old.predict(), new.predict()

    def by_node(sizes: Values) -> Values:
        return np.reshape(sizes[: cluster.devices], (cluster.nodes, -1))

    state_gib = by_node(state_bytes_by_device(old)).sum(axis=1) / GIB
    planned_gib = state_gib.max() + max(before.peak_host_memory_gib, after.peak_host_memory_gib)
    if planned_gib > after.host_memory_limit_gib:
        limit = gibibytes(after.host_memory_limit_gib)
        return f"the move needs {gibibytes(planned_gib)} of host memory on one node, which has {limit}"
    # The state is copied while the old plan has its offloading buffers, which it gives back before the new one starts.
    further_gib = state_gib + max(0.0, after.peak_host_memory_gib - before.peak_host_memory_gib)
    if cluster.is_cpu:
        further_gib += by_node(np.maximum(0, _tensor_gib(new) - _tensor_gib(old))).sum(axis=1)
    for node, (needed_gib, free_gib) in enumerate(zip(further_gib, by_node(free_bytes).min(axis=1) / GIB, strict=True)):
        if needed_gib > free_gib:
            return (
                f"the move needs {gibibytes(needed_gib)} of host memory, and node {node} has {gibibytes(free_gib)} free"
            )
    return None


def leftover_gib(earlier: Iterable[Plan]) -> float:
    """Return what earlier plans' process groups keep on the fullest GPU, since they outlive their plan."""
    if not (plans := list(earlier)):
        return 0.0
    return float(nccl_bytes(CostModel(plans[-1].job, plans[-1].profile), [plan.program for plan in plans]).max()) / GIB


def _tensor_gib(plan: Plan) -> Values:
    used = [device for placement in plan.calls.values() for device in placement.layout.mesh]
    return plan.predict().peak_tensor_gib * np.isin(range(plan.job.cluster.devices), used)
