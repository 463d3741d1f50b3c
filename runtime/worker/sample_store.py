"""Keeps a worker's data, which waits in host memory and goes straight to the workers that need it."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from realplan.planner.program.instructions import Move
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.protocol import Checksums, Phase
from realplan.runtime.samples.packing import Assignment
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import SampleTensors, dtype_of
from realplan.runtime.worker.checksums import of_sample


@dataclass
class SampleStore:
    """Holds the inputs and the outputs of runs, each by phase and by the run's label."""

    exchange: Exchange
    inputs: dict[tuple[Phase, str], SampleTensors] = field(default_factory=dict)
    outputs: dict[tuple[Phase, str], SampleTensors] = field(default_factory=dict)

    def move(self, move: Move, phase: Phase, made: Assignment, needed: Assignment) -> None:
        """Send what this device made to those that need it, and receive what it needs."""
        me, holders = self.exchange.device.index, _holders(move, made)
        sends: dict[int, list[Tensor]] = {}
        arriving: dict[int, list[Sample]] = defaultdict(list)
        for replica in range(move.target.dp):
            samples = [sample for sample in needed.samples(replica) if source_id(move, sample) in holders]
            devices = move.target.replica_devices(replica)
            if held := [source for sample in samples if holders[source := source_id(move, sample)] == me]:
                outputs = self.outputs[phase, move.labels[0]]
                joined = (torch.cat([outputs[key.name][source] for source in held]) for key in move.keys)
                parcel = [values for values in joined if len(values)]
                sends |= dict.fromkeys(devices, parcel)
            if me in devices:
                for sample in samples:
                    arriving[holders[source_id(move, sample)]].append(sample)
        receives = {holder: self._make_room(move, phase, samples) for holder, samples in arriving.items()}
        self.exchange.complete(sends, receives)

    def checksums(self, move: Move, phase: Phase, made: Assignment, needed: Assignment) -> Checksums:
        """Return the checksums of what this device has sent and received in a move."""
        me, holders = self.exchange.device.index, _holders(move, made)
        here = needed.samples(move.target.position(me).replica) if me in move.target.mesh else []

        def of(tensors: SampleTensors, ids: dict[Sample, int]) -> dict[tuple[str, Hashable], int]:
            return {
                (f"{key.name} of sample {sample.slot}", None): of_sample(tensors[key.name][id_])
                for key in move.keys
                for sample, id_ in ids.items()
            }

        sent = {sample: source for sample in needed.everyone() if holders.get(source := source_id(move, sample)) == me}
        received = {sample: sample.id for sample in here if source_id(move, sample) in holders}
        return Checksums(
            sent=of(self.outputs.get((phase, move.labels[0]), {}), sent),
            received=of(self.inputs.get((phase, move.labels[1]), {}), received),
        )

    def _make_room(self, move: Move, phase: Phase, samples: list[Sample]) -> list[Tensor]:
        """Return a buffer for each key, whose slices are these samples' inputs.

        A paused response may be empty still.
        """
        columns, buffers = self.inputs.setdefault((phase, move.labels[1]), {}), []
        for key in move.keys:
            sizes = [sample.values_of(key) for sample in samples]
            buffers.append(torch.empty(sum(sizes), dtype=dtype_of(key)))
            slices = zip(samples, buffers[-1].split(sizes), strict=True)
            columns.setdefault(key.name, {}).update({sample.id: values for sample, values in slices})
        return [buffer for buffer in buffers if len(buffer)]


def source_id(move: Move, sample: Sample) -> int:
    """Return the id under which the producer holds a sample's keys. What is made once for a prompt has its group's."""
    return sample.group if move.fan_out > 1 else sample.id


def _holders(move: Move, made: Assignment) -> dict[int, int]:
    """Return the device that holds each of the producer's samples."""
    return {
        sample.id: move.source.leader(replica) for replica in range(move.source.dp) for sample in made.samples(replica)
    }
