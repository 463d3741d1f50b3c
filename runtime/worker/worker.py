"""Executes each instruction of an open program that names this worker's device."""

import threading
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from realplan.planner.program.instructions import (
    AwaitReallocation,
    Copy,
    Discard,
    Free,
    Instruction,
    Load,
    Move,
    Offload,
    Reload,
    Run,
    Save,
    Score,
    StartReallocation,
)
from realplan.planner.program.lowering import WEIGHTS
from realplan.planner.program.sharding.shard_map import shard_map
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.spec.call_entry import PARTS
from realplan.runtime.checkpoints import storage
from realplan.runtime.checkpoints.instructions import Checkpoint, CheckpointSamples, Restore, RestoreSamples
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.device.device import torch_dtype
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.model.adapter_weights import collect_adapters, load_adapters
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.model.weights import load_weights, part_of, save_weights
from realplan.runtime.output.saved_adapters import write_adapters
from realplan.runtime.protocol import BoundInstruction, Checksums, Phase, Report, Setup
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.supply import Supply
from realplan.runtime.vllm.launch import start_vllm
from realplan.runtime.vllm.settings import VllmSettings
from realplan.runtime.worker.calls import CallRunner
from realplan.runtime.worker.checksums import of_box
from realplan.runtime.worker.context import WorkerContext
from realplan.runtime.worker.generating import RolloutRunner
from realplan.runtime.worker.process import Process
from realplan.runtime.worker.reallocation import Reallocation
from realplan.runtime.worker.sample_store import SampleStore
from realplan.runtime.worker.sample_text import SampleText
from realplan.runtime.worker.trained_state import state_to_save, state_views

if TYPE_CHECKING:
    from realplan.runtime.vllm.model_copy import VllmCopy


class Worker:
    def __init__(self, process: Process, setup: Setup) -> None:
        self.setup, self.job, self.device = setup, setup.job, process.device
        if self.device.index < len(setup.outside_bytes):
            self.device.leave_free(setup.outside_bytes[self.device.index])
        self.exchange = Exchange(self.device, process.groups.transfers)
        self.store, self.kept = SampleStore(self.exchange), process.kept
        self.groups = {copy: process.groups.of_layout(copy.layout) for copy in setup.program.copies}
        self.copies: dict[Copy, ModelCopy] = {}
        self.vllm = self._start_vllm(process)
        self.context = WorkerContext(setup, self.device.index, self.copies, self.store, SampleText(setup), self.vllm)
        self.rollouts = RolloutRunner(self.context, process.groups)
        self.calls = CallRunner(self.context, self.rollouts)
        self.in_flight: dict[Copy, Reallocation] = {}
        # Held while tensors go to host memory or come back, which another thread must not read then.
        self.moving = threading.Lock()
        self.executed: set[Instruction] = set()
        self.transfers = {}
        for item in setup.program.body:
            if isinstance(item, StartReallocation):
                shape, domain = self.job.shapes[item.source.model], self.job.cluster.domain_devices
                self.transfers[item] = transfers_of(
                    shape, item.source.layout, item.target.layout, domain, self.device.index, item.adapters_only
                )
                is_here = self.device.index in item.target.layout.mesh
                if is_here and not item.adapters_only and not self._held(item.target):
                    self.copies[item.target] = ModelCopy(self._build(item.target), self.device)
                    self.copies[item.target].release(WEIGHTS, write_back=False)

    def close(self) -> None:
        """Release all memory by hand, since Megatron's hooks form cycles that the collector cannot see."""
        for held in self.copies.values():
            held.release(PARTS, write_back=False)
        self.copies.clear()
        self.rollouts.close()
        if self.vllm:
            self.vllm.model.close()

    def execute(self, bound: BoundInstruction) -> Report | None:
        phase = bound.phase
        if bound.instruction not in self.executed and not self.in_flight:
            # NCCL allocates for a group or a peer at its first use, and cannot draw on what torch has cached.
            self.device.release_cache()
        self.executed.add(bound.instruction)
        match instruction := bound.instruction:
            case Load(copy) if self.vllm and copy.layout.engine == "vllm":
                self.vllm.restore(WEIGHTS)
                load_weights(self.vllm.model, self.setup.sources[copy.model], self.job.training.seed)
            case Load(copy, trained):
                self._load(copy, trained)
            case Restore():
                self._restore(instruction)
            case Save(copy):
                return self._save(self.copies[copy].model, phase.step)
            case Checkpoint():
                return self._checkpoint(instruction)
            case CheckpointSamples():
                return self._checkpoint_samples(instruction)
            case RestoreSamples(call):
                self._restore_samples(instruction, bound.assignments[call.name])
            case Free(copy) if held := self._held(copy):
                held.release(WEIGHTS, write_back=False)
            case Offload(copy, parts, write_back) if held := self._held(copy):
                with self.moving:
                    held.release(parts, write_back)
            case Reload(copy, parts) if held := self._held(copy):
                with self.moving:
                    held.restore(parts)
                    self.device.synchronize()
            case StartReallocation(source, target):
                if held := self._held(target):
                    held.restore(WEIGHTS)
                old, new = (held.model if held else None for held in map(self._held, (source, target)))
                self.in_flight[target] = Reallocation(self.exchange, self.transfers[instruction], old, new)
            case AwaitReallocation(source, target):
                self.in_flight.pop(target).finish()
                if bound.verifies:
                    return Report(checksums=Checksums(self._checksums(source), self._checksums(target)))
            case Move():
                assert bound.route
                self.store.move(instruction, phase, bound.route)
                if bound.verifies:
                    return Report(checksums=self.store.checksums(instruction, phase, bound.route))
            case Supply():
                self.rollouts.supply(instruction, bound)
            case Discard():
                del self.store.outputs[phase, instruction.label]
            case Run():
                return self.calls.run(instruction, bound)
            case Score():
                return self.rollouts.score(instruction, phase, bound.assignments[instruction.label])
            case _:
                raise NotImplementedError(f"a worker cannot execute '{instruction}'")
        return None

    @property
    def trained(self) -> list[Copy]:
        loads = self.setup.program.loads
        return [load.copy for load in loads if load.trained and self.device.index in load.copy.layout.mesh]

    def is_after(self, step: int) -> bool:
        """Say whether each trained model here has had all updates up to a step, and no part of another."""
        optimizers = [self.copies[copy].optimizer for copy in self.trained]
        return all(it and not it.is_updating and it.updates == self._updates_after(step) for it in optimizers)

    def write_state(self, copy: Copy, folder: Path) -> list[StateFile]:
        return storage.write_files(state_to_save(self.copies[copy]), folder, copy.model, self.device.index)

    def _updates_after(self, step: int) -> int:
        return step * self.job.batch.minibatches * self.job.algorithm.update_epochs

    def _start_vllm(self, process: Process) -> "VllmCopy | None":
        """Start vLLM before any model is loaded, since it takes its weights' and its cache's memory for a moment."""
        program = self.setup.program
        if not (run := next((run for run in program.runs if run.layout.engine == "vllm"), None)):
            return None
        settings = VllmSettings.of(self.job, run, self.setup.sources[run.call.model].numerics)
        return start_vllm(settings, self.device, process.groups, is_refilled=Free(run.copy) in program.body)

    def _held(self, copy: Copy) -> "ModelCopy | VllmCopy | None":
        return self.vllm if copy.layout.engine == "vllm" else self.copies.get(copy)

    def _build(self, copy: Copy) -> ModelShard:
        shape, numerics = self.job.shapes[copy.model], self.setup.sources[copy.model].numerics
        return ModelShard(shape, numerics, copy.layout, self.groups[copy], self.device, torch_dtype(self.job.dtype))

    def _load(self, copy: Copy, trained: bool) -> None:
        model = self._build(copy)
        load = partial(self._read_weights, model, copy)
        if not trained:
            load()
        optimizer = Optimizer(model, self.job.training, load) if trained else None
        self.copies[copy] = ModelCopy(model, self.device, optimizer)

    def _read_weights(self, model: ModelShard, copy: Copy) -> None:
        source, seed = self.setup.sources[copy.model], self.job.training.seed
        load_weights(model, source, seed)
        if model.shape.lora:
            load_adapters(model, source.adapters, seed)

    def _restore(self, restore: Restore) -> None:
        copy, optimizer = restore.copy, None
        if self.device.index in copy.layout.mesh:
            model = self._build(copy)
            # The saved state has only what is trained.
            load = partial(self._read_weights, model, copy) if model.shape.lora else lambda: None
            optimizer = Optimizer(model, self.job.training, load, self._updates_after(restore.step))
            self.copies[copy] = ModelCopy(model, self.device, optimizer)
        wanted = state_views(optimizer) if optimizer else {}
        if restore.folder:
            storage.read_files(wanted, restore.folder, copy.model)
        else:
            storage.hand_over(self.kept.pop(copy.model, {}), wanted, self.exchange)
        if optimizer:
            optimizer.spread_masters()

    def _checkpoint(self, checkpoint: Checkpoint) -> Report | None:
        if checkpoint.folder:
            return Report(state_files=self.write_state(checkpoint.copy, checkpoint.folder))
        state = state_to_save(self.copies[checkpoint.copy])
        self.kept[checkpoint.copy.model] = {chunk: storage.on_host(chunk, views) for chunk, views in state.items()}
        return None

    def _checkpoint_samples(self, item: CheckpointSamples) -> Report | None:
        """Save the samples that a replica's leader holds for a later step."""
        if not self.context.leads(item.layout):
            return None
        columns = self.store.outputs[Phase("body", item.step), item.call.name]
        if item.folder:
            return Report(state_files=storage.write_samples(columns, item, item.folder, self.device.index))
        self.kept[item.name] = columns
        return None

    def _restore_samples(self, item: RestoreSamples, assignment: Assignment) -> None:
        samples = self.context.samples(item.layout, assignment) if self.context.leads(item.layout) else []
        ids = {sample.id for sample in samples}
        if item.folder:
            columns = storage.read_samples(ids, item, item.folder)
        else:
            columns = storage.hand_over_samples(self.kept.pop(item.name, {}), ids, self.exchange)
        if self.device.index in item.layout.mesh:
            self.store.outputs[Phase("body", item.step), item.call.name] = columns

    def _save(self, model: ModelShard, step: int) -> Report:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                storage.check_finite(parameter, f"the actor's {name}")
        if model.shape.lora:
            if adapters := collect_adapters(model, self.exchange):
                write_adapters(self.setup.actor_draft, adapters, self.job, step)
            return Report()
        stored = self.setup.sources["actor"].weights.layout
        return Report(files=save_weights(model, self.exchange, self.setup.actor_draft, stored))

    def _checksums(self, copy: Copy) -> dict[tuple[str, Hashable], int]:
        if not (held := self._held(copy)):
            return {}
        model = held.model
        return {
            (piece.weight, piece.box): of_box(part_of(model, piece.parameter, piece.local_box), piece.box)
            for piece in shard_map(model.shape, copy.layout, self.device.index)
        }
