"""Follows a program's memory on every device and host, instruction by instruction."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import ALLOCATOR_FACTOR
from realplan.planner.cost.habits import HOST_OPTIMIZER_BYTES
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import overhead_bytes
from realplan.planner.cost.step.transfers import held_bytes
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import (
    Copy,
    Free,
    Instruction,
    Load,
    Offload,
    Program,
    Reload,
    Run,
    StartReallocation,
)
from realplan.planner.spec.call_entry import PARTS, Part


@dataclass(frozen=True)
class Peak:
    """The fullest device at one instruction."""

    instruction: Instruction
    device: int
    tensors: dict[str, float]
    overhead_bytes: float

    @property
    def tensor_bytes(self) -> float:
        return sum(self.tensors.values())

    @property
    def total_bytes(self) -> float:
        return self.tensor_bytes * ALLOCATOR_FACTOR + self.overhead_bytes


def peaks_of(costs: CostModel, program: Program, working_bytes: Callable[[Run], float]) -> list[Peak]:
    """A peak for each instruction that takes memory."""
    overhead, awake = overhead_bytes(costs, program), _awake_engines(costs, program, working_bytes)
    resident: dict[tuple[Copy, Part], float] = {}
    peaks = []
    for instruction in (*program.prologue, *program.body, *program.saving):
        if isinstance(instruction, Offload | Free):
            for part in instruction.parts if isinstance(instruction, Offload) else PARTS[:1]:
                del resident[instruction.copy, part]
        elif taking := _takes(instruction):
            copy, parts = taking
            resident |= {(copy, part): held_bytes(costs, copy, part) for part in parts}
            mesh = instruction.layout.mesh if isinstance(instruction, Run) else copy.layout.mesh
            tensors = [(f"{held.model} {part}", held.layout.mesh, size) for (held, part), size in resident.items()]
            if isinstance(instruction, Run):
                label = "KV cache and activations" if instruction.call.verb == "generate" else "activations"
                tensors.append((label, mesh, working_bytes(instruction)))
            tensors += [pool for engine, pool in awake.items() if engine != copy]
            peaks.append(_peak(instruction, mesh, tensors, overhead))
    return peaks


def _awake_engines(
    costs: CostModel, program: Program, working_bytes: Callable[[Run], float]
) -> dict[Copy, tuple[str, range, float]]:
    """A framework's rollout engine keeps its memory all the time, unless it is put to sleep."""
    if not costs.job.framework or costs.job.framework.rollout_sleeps:
        return {}
    return {
        run.copy: ("rollout engine", run.layout.mesh, held_bytes(costs, run.copy, "weights") + working_bytes(run))
        for run in program.runs
        if run.call.verb == "generate"
    }


def _takes(instruction: Instruction) -> tuple[Copy, tuple[Part, ...]] | None:
    match instruction:
        case Load(copy, trained):
            return copy, PARTS if trained else PARTS[:1]
        case Reload(copy, parts):
            return copy, parts
        case StartReallocation(_, target):
            return target, PARTS[:1]
        case Run():
            return instruction.copy, ()
    return None


def _peak(instruction: Instruction, mesh: range, tensors: list[tuple[str, range, float]], overhead: Values) -> Peak:
    totals = overhead.copy()
    for _, held_mesh, size in tensors:
        totals[_slice(held_mesh)] += size * ALLOCATOR_FACTOR
    device = mesh[int(np.argmax(totals[_slice(mesh)]))]
    on_device: dict[str, float] = {}
    for label, held_mesh, size in tensors:
        if device in held_mesh:
            on_device[label] = on_device.get(label, 0.0) + size
    return Peak(instruction, device, on_device, float(overhead[device]))


def peak_host_bytes(costs: CostModel, program: Program) -> float:
    """On the fullest node. A part that is ever offloaded keeps its host buffer."""
    cluster = costs.job.cluster
    offloads = [instruction for instruction in program.body if isinstance(instruction, Offload)]
    buffers = {(item.copy, part) for item in offloads for part in item.parts if part != "gradients"}
    sizes = [(copy, held_bytes(costs, copy, part)) for copy, part in buffers]
    if costs.job.framework and costs.job.framework.host_optimizer:
        for run in (run for run in program.runs if run.call.verb == "train"):
            parameters = LayoutBatch.of(costs, run.call.model, run.layout).optimized_parameters.item()
            sizes.append((run.copy, parameters * HOST_OPTIMIZER_BYTES))
    held, on_every_node = np.zeros(cluster.devices), 0.0
    for copy, size in sizes:
        if nodes := LayoutBatch.of(costs, copy.model, copy.layout).spread_nodes:
            on_every_node += size * len(copy.layout.mesh) / nodes
        else:
            held[_slice(copy.layout.mesh)] += size
    return float(held.reshape(cluster.nodes, -1).sum(axis=1).max()) + on_every_node


def _slice(mesh: range) -> slice:
    return slice(mesh.start, mesh.stop)
