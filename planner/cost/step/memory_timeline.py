"""Follows a program's memory on every device and host, instruction by instruction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import summoned_bytes
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import overhead_bytes, reserved_host_bytes
from realplan.planner.cost.step.transfers import held_bytes, sleeping_base
from realplan.planner.program.instructions import (
    Copy,
    Instruction,
    Load,
    Offload,
    Program,
    Reload,
    Run,
    StartReallocation,
)
from realplan.planner.program.weight_state import WeightState
from realplan.planner.rules import device_bytes

# A label, the mesh that holds them, and their bytes on each of its devices.
_Tensors = tuple[str, range, float]


@dataclass(frozen=True)
class Peak:
    """Describes the fullest device at one instruction."""

    instruction: Instruction
    device: int
    tensors: dict[str, float]
    overhead_bytes: float

    @property
    def tensor_bytes(self) -> float:
        return sum(self.tensors.values())

    @property
    def total_bytes(self) -> float:
        return float(device_bytes(self.tensor_bytes, self.overhead_bytes))


class MemoryTimeline:
    """Follows a program, and says what a mesh's fullest device holds at any point of it."""

    def __init__(self, costs: CostModel, program: Program, working_bytes: Callable[[Run], float]) -> None:
        self._working_bytes, self._overhead = working_bytes, overhead_bytes(costs, program)
        self._held_bytes = cache(partial(held_bytes, costs))
        # Of such a copy only the blocks in use are on the device, and those count as its call's working memory.
        self._is_streamed = cache(lambda copy: LayoutBatch.of(costs, copy.model, copy.layout).streams_weights)
        self._weights = WeightState()
        # A rollout engine that is never put to sleep keeps its memory all the time, and some keep their weights.
        self._awake = {
            run.copy: ("rollout engine", run.layout.mesh, self._held_bytes(run.copy, "weights") + working_bytes(run))
            for run in program.runs
            if run.call.verb == "generate" and not costs.engines[run.layout.engine].sleeps
        }
        self._awake |= {
            copy: ("rollout weights", copy.layout.mesh, self._held_bytes(copy, "weights"))
            for copy in _bases_sleeping_on("device", costs, program)
        }
        self._summoned_bytes = cache(lambda copy: summoned_bytes(LayoutBatch.of(costs, copy.model, copy.layout)).item())

    def apply(self, instruction: Instruction) -> Peak | None:
        """Go past an instruction, and return the peak during it if it takes memory."""
        self._weights.apply(instruction)
        match instruction:
            case StartReallocation(source, target) if size := self._summoned_bytes(source):
                gathered = f"gathered {source.model} weights", source.layout.mesh, size
                return self._peak(instruction, source.layout.mesh, self._tensors(target, gathered))
            case Load(copy) | Reload(copy) | StartReallocation(target=copy):
                return self._peak(instruction, copy.layout.mesh, self._tensors(in_use=copy))
            case Run(call, layout):
                label = "KV cache and activations" if call.verb == "generate" else "activations"
                working = label, layout.mesh, self._working_bytes(instruction)
                return self._peak(instruction, layout.mesh, self._tensors(instruction.copy, working))
        return None

    def held_after(self, instruction: Instruction, device: int) -> Peak:
        """Return what one device holds between the instruction that was just applied and the next."""
        return self._peak(instruction, range(device, device + 1), self._tensors(in_use=None))

    def _tensors(self, in_use: Copy | None, *working: _Tensors) -> list[_Tensors]:
        resident = [
            (f"{copy.model} {part}", copy.layout.mesh, self._held_bytes(copy, part))
            for copy, part in self._weights.on_device
            if not self._is_streamed(copy)
        ]
        return [*resident, *working, *(tensors for copy, tensors in self._awake.items() if copy != in_use)]

    def _peak(self, instruction: Instruction, mesh: range, tensors: list[_Tensors]) -> Peak:
        totals = self._overhead.copy()
        for _, held_mesh, size in tensors:
            totals[_slice(held_mesh)] += device_bytes(size)
        device = mesh[int(np.argmax(totals[_slice(mesh)]))]
        on_device: dict[str, float] = {}
        for label, held_mesh, size in tensors:
            if device in held_mesh:
                on_device[label] = on_device.get(label, 0.0) + size
        return Peak(instruction, device, on_device, float(self._overhead[device]))


def peaks_of(costs: CostModel, program: Program, working_bytes: Callable[[Run], float]) -> list[Peak]:
    """Return a peak for each instruction that takes memory."""
    timeline = MemoryTimeline(costs, program, working_bytes)
    return list(filter(None, map(timeline.apply, (*program.prologue, *program.body, *program.saving))))


def peak_host_bytes(costs: CostModel, program: Program) -> float:
    """Return the host memory that the fullest node needs. A part that is ever offloaded keeps its host buffer."""
    cluster = costs.job.cluster
    offloads = [instruction for instruction in program.body if isinstance(instruction, Offload)]
    buffers = {(item.copy, part) for item in offloads for part in item.parts if part != "gradients"}
    buffers |= {(copy, "weights") for copy in _bases_sleeping_on("host", costs, program)}
    sizes = [(copy, held_bytes(costs, copy, part)) for copy, part in buffers]
    for run in program.runs:
        if run.call.verb == "train" and (parameter_bytes := costs.engines[run.layout.engine].host_optimizer_bytes):
            parameters = LayoutBatch.of(costs, run.call.model, run.layout).optimized_parameters.item()
            sizes.append((run.copy, parameters * parameter_bytes))
    held, on_every_node = np.zeros(cluster.devices), reserved_host_bytes(costs, program.runs)
    for copy, size in sizes:
        if nodes := LayoutBatch.of(costs, copy.model, copy.layout).spread_nodes:
            on_every_node += size * len(copy.layout.mesh) / nodes
        else:
            held[_slice(copy.layout.mesh)] += size
    return float(held.reshape(cluster.nodes, -1).sum(axis=1).max()) + on_every_node


def _bases_sleeping_on(place: str, costs: CostModel, program: Program) -> list[Copy]:
    """Return the copies of a framework's rollout engines that keep their frozen base there while they sleep."""
    syncs = (each for each in program.body if isinstance(each, StartReallocation))
    return [sync.target for sync in syncs if sleeping_base(costs, sync.source, sync.target) == place]


def _slice(mesh: range) -> slice:
    return slice(mesh.start, mesh.stop)
