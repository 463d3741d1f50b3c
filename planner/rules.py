"""States once each rule that lowering, the checker, the simulator and the searches must agree on.

They are plain functions of numbers, and import no other part of the planner. The search's compiled scorer,
`search/mcmc/kernel.py`, repeats them under a test. What pins may fuse is in `spec/fusion_rules.py`.
"""

from typing import Any, NamedTuple, TypeAlias

# A number, or an array with one for each candidate.
Numbers: TypeAlias = Any

# A round assumption, for blocks that the caching allocator cannot reuse.
ALLOCATOR_FACTOR = 1.08


def device_bytes(tensor_bytes: Numbers, overhead_bytes: Numbers = 0.0) -> Numbers:
    """Return the device memory that tensors take, with the allocator's waste and with what is not a tensor."""
    return tensor_bytes * ALLOCATOR_FACTOR + overhead_bytes


def fits(tensor_bytes: Numbers, overhead_bytes: Numbers, memory_bytes: float) -> Numbers:
    """Say whether a device has room for these tensors beside its overhead."""
    return device_bytes(tensor_bytes, overhead_bytes) <= memory_bytes


def tensor_room_bytes(memory_bytes: float, used_bytes: Numbers = 0.0) -> Numbers:
    """Return the bytes of tensors that still fit, where `used_bytes` of device memory are taken."""
    return (memory_bytes - used_bytes) / ALLOCATOR_FACTOR


class Link(NamedTuple):
    """Describes a path for bytes: between two devices, between a device and its host, or within a device."""

    latency_s: float
    byte_s: float

    def time_s(self, size_bytes: Numbers) -> Numbers:
        """Return the time of one message."""
        return self.latency_s + size_bytes / self.byte_s


def host_copy_s(host: Link, size_bytes: Numbers, copies: int) -> Numbers:
    """Return the time to offload or reload `size_bytes` in all, in so many copies."""
    return size_bytes / host.byte_s + host.latency_s * copies


def move_s(link: Link, host: Link, size_bytes: float, source_dp: int, target_dp: int, target_devices: int) -> float:
    """Return the time to move data from one call to another, which is that of the busiest sender or receiver.

    A replica's leader sends its samples to every device of the replicas that need them. Data waits in host memory, so
    it crosses the host link at both ends.
    """
    busiest_bytes = size_bytes * max(target_devices / target_dp / source_dp, 1 / target_dp)
    return float(link.time_s(busiest_bytes) + 2 * host.time_s(busiest_bytes))


def local_share(has_layers: bool, is_cut_alike: bool, old_span: int, new_span: int) -> float:
    """Return the share of its new shard that the worst-placed device holds before a reallocation.

    `has_layers` says that each receiver holds a part of every layer that it needs, and `is_cut_alike` that this is the
    very part. A span is the number of devices over which a layer is cut.
    """
    if not has_layers:
        return 0.0
    if old_span == 1 or is_cut_alike:
        return 1.0
    return 1 / old_span if new_span == 1 else 0.0


def reallocation_s(link: Link, local: Link, shard_bytes: float, kept: float, receivers_per_sender: float) -> float:
    """Return the time to fill a copy of the weights, of which each device needs `shard_bytes` and has the share `kept`.

    The rest crosses `link` at the pace of the busier of a receiver and a sender. Every byte is also copied into place.
    """
    time_s: float = local.time_s(shard_bytes)
    remote_bytes = shard_bytes * (1 - kept)
    if remote_bytes > 0:
        time_s += link.time_s(remote_bytes * max(1.0, receivers_per_sender))
    return time_s


def can_overlap_transfer(model_parallel_degree: int, syncs_replicas: bool) -> bool:
    """Say whether a call may run beside a transfer in flight, which NCCL allows only if it uses no process group.

    `model_parallel_degree` is tp x pp x cp x ep. Replicas talk to each other in training, under FSDP, and in generation
    that pauses for its tail.
    """
    return model_parallel_degree == 1 and not syncs_replicas


def can_fuse_pipelines(pp: Numbers, other_pp: Numbers) -> Numbers:
    """Say whether two trainers can fill each other's bubbles: both are pipelines, and one depth divides the other."""
    return (pp > 1) & (other_pp > 1) & ((pp % other_pp == 0) | (other_pp % pp == 0))


def fills_lane(lane_devices: Numbers, tp: Numbers, ep: Numbers, cp: Numbers) -> Numbers:
    """Say whether a fused trainer's groups tile a lane, which is one stage of the deeper of the two pipelines."""
    return (lane_devices % (tp * ep) == 0) & (lane_devices % (tp * cp) == 0)
