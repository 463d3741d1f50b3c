"""Defines meshes and layouts: which devices a call has, and how a model is cut over them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

Engine = Literal["megatron", "fsdp", "vllm", "sglang"]
# `ep` and `expert_dp` cut `dp` x `cp` anew: runs of `ep` share one set of experts, of which there are `expert_dp`.
Dimension = Literal["pp", "dp", "expert_dp", "ep", "cp", "tp"]


def describe_mesh(mesh: range) -> str:
    return str(mesh.start) if len(mesh) == 1 else f"{mesh.start}-{mesh[-1]}"


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


class _Axis(NamedTuple):
    size: int
    # How many devices lie between two neighbours along it.
    stride: int


class Position(NamedTuple):
    stage: int
    replica: int
    tp_rank: int


@dataclass(frozen=True)
class Layout:
    """Arranges a mesh as a grid of ranks, numbered as in Megatron: tp varies fastest, then cp, dp and pp.

    With pp 2, dp 2 and tp 2 on devices 0-7, device 6 is in the groups tp [6, 7], dp [4, 6] and pp [2, 6].
    A `reversed` layout has its first stage on its last devices.
    """

    mesh: range
    tp: int
    stage_layers: tuple[int, ...]
    ep: int = 1
    cp: int = 1
    engine: Engine = "megatron"
    reversed: bool = False

    @property
    def pp(self) -> int:
        return len(self.stage_layers)

    @property
    def dp(self) -> int:
        return len(self.mesh) // (self.tp * self.pp * self.cp)

    def runtime_obstacle(self) -> str | None:
        """Say why only another framework can execute this layout, if so."""
        if self.engine != "megatron":
            return f"engine {self.engine} is priced, but another framework runs it; use engine: megatron"
        if self.dp * self.cp % self.ep:
            return f"to run, ep {self.ep} must divide dp {self.dp}" + (f" x cp {self.cp}" if self.cp > 1 else "")
        return None

    @cached_property
    def _axes(self) -> dict[Dimension, _Axis]:
        replica = self.tp * self.cp
        return {
            "pp": _Axis(self.pp, replica * self.dp),
            "dp": _Axis(self.dp, replica),
            "expert_dp": _Axis(self.dp * self.cp // self.ep, self.tp * self.ep),
            "ep": _Axis(self.ep, self.tp),
            "cp": _Axis(self.cp, self.tp),
            "tp": _Axis(self.tp, 1),
        }

    def rank(self, device: int, dimension: Dimension) -> int:
        """Return a device's coordinate along one dimension. In a reversed layout, the rank in pp is not the stage."""
        size, stride = self._axes[dimension]
        return self.mesh.index(device) // stride % size

    def group(self, device: int, *dimensions: Dimension) -> list[int]:
        """Return the devices whose coordinates differ from this one's only along these dimensions, in order."""
        members = [device]
        for dimension in dimensions:
            (size, stride), rank = self._axes[dimension], self.rank(device, dimension)
            members = [member + (other - rank) * stride for member in members for other in range(size)]
        return sorted(members)

    def groups(self, *dimensions: Dimension) -> list[list[int]]:
        """Divide the mesh into its groups along these dimensions."""
        firsts = (device for device in self.mesh if not any(self.rank(device, along) for along in dimensions))
        return [self.group(first, *dimensions) for first in firsts]

    def device(self, stage: int, replica: int, tp_rank: int) -> int:
        """Return the device at a position, in the first of the context-parallel ranks."""
        return self.mesh[self._mirrored(stage) * self._axes["pp"].stride + replica * self._axes["dp"].stride + tp_rank]

    def first_holder(self, stage: int, ep_rank: int, tp_rank: int) -> int:
        """Return the first of the devices that hold one part of the weights."""
        return self.device(stage, 0, tp_rank) + ep_rank * self._axes["ep"].stride

    def position(self, device: int) -> Position:
        return Position(self._mirrored(self.rank(device, "pp")), self.rank(device, "dp"), self.rank(device, "tp"))

    def peer_at_stage(self, device: int, stage: int) -> int:
        """Return the device that has this one's place in another stage."""
        return device + (self._mirrored(stage) - self.rank(device, "pp")) * self._axes["pp"].stride

    def _mirrored(self, stage: int) -> int:
        return self.pp - 1 - stage if self.reversed else stage

    def layers(self, stage: int) -> range:
        return range(sum(self.stage_layers[:stage]), sum(self.stage_layers[: stage + 1]))

    def replica_devices(self, replica: int) -> list[int]:
        """List a replica's devices, stage by stage."""
        firsts = [self.device(stage, replica, 0) for stage in range(self.pp)]
        return [device for first in firsts for device in self.group(first, "cp", "tp")]

    def leader(self, replica: int) -> int:
        """Return the device that keeps a replica's outputs."""
        return self.device(self.pp - 1, replica, 0)

    def __str__(self) -> str:
        rare = [f"{name}{degree}" for name, degree in (("ep", self.ep), ("cp", self.cp)) if degree > 1]
        engine = [] if self.engine == "megatron" else [self.engine]
        degrees = f"{describe_mesh(self.mesh)} dp{self.dp} tp{self.tp} pp{self.pp}"
        return " ".join([degrees, *rare, *engine]) + (" reversed" if self.reversed else "")


class Engines(NamedTuple):
    """Names the engines that train the actor and generate with it."""

    training: Engine
    rollout: Engine
