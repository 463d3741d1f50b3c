"""Plays ranks one after another, as a program. It reads a script and ranks, and writes each one's `Played`."""

import gc
import os
import pickle
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from realplan.planner.program.instructions import Move, Run
from realplan.planner.spec.dataflow import Key
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.groups import Groups
from realplan.runtime.protocol import BoundInstruction
from realplan.runtime.rehearsal.recording import Recording
from realplan.runtime.rehearsal.script import STEP, Played, RehearsalScript
from realplan.runtime.rehearsal.stand_ins import MetaDevice, standing_in
from realplan.runtime.rehearsal.tensors import MetaTensors
from realplan.runtime.samples.routes import Routes
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import SampleTensors, dtype_of
from realplan.runtime.worker.process import Process
from realplan.runtime.worker.sample_store import SampleStore
from realplan.runtime.worker.worker import Worker

_FRAMES_TO_SHOW = 5


def main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    script, ranks = pickle.load(sys.stdin.buffer)
    prepare_process()
    for rank in ranks:
        pickle.dump(play(script, rank), results)
        results.flush()


def prepare_process() -> None:
    """Patch this process, which can then run Megatron on nothing but meta tensors."""
    warnings.filterwarnings("ignore")
    torch.set_num_threads(1)
    megatron_compat.prepare_megatron(is_cpu=False)
    megatron_compat.let_stand_for_cuda("meta")
    gc.freeze()


def play(script: RehearsalScript, rank: int) -> Played:
    """Play the prologue and a step. If that ends with more tensors than it began with, a second one shows a leak."""
    recording, played = Recording(), Played()
    tensors = MetaTensors(recording.collective)

    def held_after(instructions: Sequence[BoundInstruction]) -> int:
        for bound in (bound for bound in instructions if rank in bound.instruction.devices):
            recording.instruction, tensors.peak_bytes = str(bound.instruction), tensors.live_bytes
            perform(worker, bound)
            played.peak_bytes[bound.instruction] = max(tensors.peak_bytes, played.peak_bytes.get(bound.instruction, 0))
        gc.collect()
        return tensors.live_bytes

    try:
        with opened(script, rank, tensors, recording) as worker:
            loaded, stepped = held_after(script.prologue), held_after(script.body)
            played.trace = list(recording.trace)
            if stepped > loaded:
                played.leaked_bytes = held_after(script.body) - stepped
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-_FRAMES_TO_SHOW)).rstrip()
        played.failure = f"in '{recording.instruction}': {type(error).__name__}: {error}\n{frames}"
    return played


@contextmanager
def opened(script: RehearsalScript, rank: int, tensors: MetaTensors, recording: Recording) -> Iterator[Worker]:
    """Open the script's program on one rank of a world whose other ranks do not exist."""
    job, devices = script.setup.job, script.setup.program.device_count
    dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=devices)
    try:
        with standing_in(job, tensors, recording), tensors:
            device = MetaDevice(rank, devices, job.cluster.is_cpu)
            yield Worker(Process(device, Groups(device)), script.setup)
    finally:
        dist.destroy_process_group()


def perform(worker: Worker, bound: BoundInstruction) -> None:
    """Execute an instruction on made-up data, since each has samples of its own."""
    if isinstance(move := bound.instruction, Move):
        routes = Routes(move, *(bound.assignments[label] for label in move.labels))
        bound = replace(bound, route=routes.of(worker.device.index))
    _supply(worker.store, bound)
    worker.execute(bound)
    worker.store.inputs.clear()
    worker.store.outputs.clear()


def _supply(store: SampleStore, bound: BoundInstruction) -> None:
    item = bound.instruction
    if isinstance(item, Move) and (route := bound.route):
        # Only the consumer's assignment knows how long generated responses are.
        by_slot = {sample.slot: sample for sample in bound.assignments[item.labels[1]].everyone()}
        sent = [by_slot[held.slot]._replace(id=held.id) for parcel in route.sends().values() for held in parcel]
        store.outputs[STEP, item.labels[0]] = _columns(item.keys, sent)
    if isinstance(item, Run):
        for run in item.members:
            keys = run.call.drawn if run.resumes else run.call.inputs
            store.inputs[STEP, run.label] = _columns(keys, bound.assignments[run.label].samples(0))


def _columns(keys: Sequence[Key], samples: Sequence[Sample]) -> SampleTensors:
    return {
        key.name: {sample.id: torch.full([sample.values_of(key)], sample.id, dtype=dtype_of(key)) for sample in samples}
        for key in keys
    }


if __name__ == "__main__":
    main()
