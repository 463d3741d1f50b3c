"""Checks the keys that make calls work together: which layouts they allow, and what they change in them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from realplan.planner import rules
from realplan.planner.spec.call_entry import CallEntry, Tail
from realplan.planner.spec.dataflow import Call, Dataflow
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout, contains, describe_mesh
from realplan.planner.spec.placement import Placement, layout_of


def placements_of(job: Job, entries: Mapping[str, CallEntry], order: Sequence[str]) -> dict[str, Placement]:
    """Return each call's placement, without its options.

    Raises ValueError, which names the call, where the entries describe no plan.
    """
    placements = {}
    for name, entry in entries.items():
        try:
            layout = layout_of(job, name, entry)
        except ValueError as error:
            raise ValueError(f"calls.{name}: {error}") from None
        offload = entry.offloaded(job.dataflow[name])
        placements[name] = Placement(
            layout, offload=offload, tail=entry.tail or None, fuse_with=entry.fuse_with or None
        )
    for name, placement in placements.items():
        if placement.tail and (obstacle := tail_obstacle(placement.layout, placement.tail)):
            raise ValueError(f"calls.{name}: {obstacle}")
        if placement.fuse_with and (obstacle := _partner_obstacle(name, placement.fuse_with, placements, order)):
            raise ValueError(f"calls.{name}: {obstacle}")
    # A call with the trainer's layout turns round with it, and so goes on sharing its weights.
    turned = {
        (job.dataflow[name].model, placement.layout) for name, placement in placements.items() if placement.fuse_with
    }
    for name, placement in placements.items():
        if (job.dataflow[name].model, placement.layout) in turned:
            placements[name] = replace(placement, layout=replace(placement.layout, reversed=True))
    return placements


def tail_obstacle(layout: Layout, tail: Tail) -> str | None:
    if layout.engine == "vllm":
        return "engine vllm does not run with a tail"
    if obstacle := layout.runtime_obstacle():
        return f"tail applies only to what 'realplan run' executes: {obstacle}"
    if layout.pp > 1:
        return "tail needs pp 1, because a pipelined replica's devices are not consecutive"
    block, mesh = layout.tp * layout.ep, layout.mesh
    if not contains(mesh, tail.devices):
        return f"tail.devices must be among the call's devices {describe_mesh(mesh)}"
    if tail.tp not in (None, layout.tp):
        return None
    if tail.devices == mesh:
        return (
            f"tail.devices must be some, but not all, of the call's devices {describe_mesh(mesh)}, "
            f"unless tail.tp differs from its tp {layout.tp}"
        )
    if (tail.devices.start - mesh.start) % block or len(tail.devices) % block:
        return f"tail.devices must be whole replicas, such as {describe_mesh(mesh[:block])}"
    return None


def pair_obstacle(first: Layout, second: Layout) -> str | None:
    """Say why two trainers in these layouts cannot run in each other's bubbles, if they cannot."""
    if obstacle := first.runtime_obstacle() or second.runtime_obstacle():
        return f"fuse_with applies only to what 'realplan run' executes: {obstacle}"
    if first.mesh != second.mesh:
        meshes = " and ".join(describe_mesh(layout.mesh) for layout in (first, second))
        return f"fuse_with needs both on the same devices, not on {meshes}"
    if not rules.can_fuse_pipelines(first.pp, second.pp):
        return (
            f"fuse_with needs two pipelines, of which one's pp divides the other's, not pp {first.pp} and {second.pp}"
        )
    lane_devices = len(first.mesh) // max(first.pp, second.pp)
    if not all(rules.fills_lane(lane_devices, layout.tp, layout.ep, layout.cp) for layout in (first, second)):
        groups = "tp x ep" if first.cp == second.cp == 1 else "tp x ep and tp x cp"
        return f"fuse_with needs each call's {groups} to divide the {lane_devices} devices of the deeper one's stage"
    return None


def _partner_obstacle(name: str, other: str, placements: Mapping[str, Placement], order: Sequence[str]) -> str | None:
    rivals = [
        rival for rival, placement in placements.items() if placement.fuse_with in (name, other) and rival != name
    ]
    if rivals:
        return f"a trainer is in one pair at most, which only one of the two names; remove fuse_with from {rivals[0]}"
    if placements[other].fuse_with:
        return f"{other} is fused with {placements[other].fuse_with} already"
    if abs(order.index(name) - order.index(other)) > 1:
        return f"fuse_with needs {name} and {other} next to each other in the order"
    return pair_obstacle(placements[name].layout, placements[other].layout)


def followers_of(dataflow: Dataflow, generator: Call) -> list[Call]:
    """Return the calls that can start on the samples that are finished."""
    return [call for call in dataflow.calls if call.verb == "infer" and dataflow.author(call) == generator]
