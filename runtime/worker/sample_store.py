"""A worker's data, which waits in host memory and goes straight to the workers that need it."""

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
    """Both tables go by phase, and by the label of the run."""

    exchange: Exchange
    inputs: dict[tuple[Phase, str], SampleTensors] = field(default_factory=dict)
    outputs: dict[tuple[Phase, str], SampleTensors] = field(default_factory=dict)

    def move(self, move: Move, phase: Phase, made: Assignment, needed: Assignment) -> None:
        me, fan_out = self.exchange.device.index, move.fan_out
        holders = {
            s.id: move.source.leader(replica) for replica in range(move.source.dp) for s in made.samples(replica)
        }
        sends: dict[int, list[Tensor]] = {}
        arriving: dict[int, list[Sample]] = defaultdict(list)
        for replica in range(move.target.dp):
            samples = [sample for sample in needed.samples(replica) if sample.id // fan_out in holders]
            devices = move.target.replica_devices(replica)
            if held := [sample for sample in samples if holders[sample.id // fan_out] == me]:
                columns = self.outputs[phase, move.labels[0]]
                joined = (torch.cat([columns[key.name][sample.id // fan_out] for sample in held]) for key in move.keys)
                parcel = [values for values in joined if len(values)]
                sends |= dict.fromkeys(devices, parcel)
            for sample in samples if me in devices else ():
                arriving[holders[sample.id // fan_out]].append(sample)
        receives = {holder: self._make_room(move, phase, samples) for holder, samples in arriving.items()}
        self.exchange.complete(sends, receives)

    def checksums(self, move: Move, phase: Phase, made: Assignment, needed: Assignment) -> Checksums:
        """After the move."""
        me, fan_out = self.exchange.device.index, move.fan_out
        held = {s.id for r in range(move.source.dp) if move.source.leader(r) == me for s in made.samples(r)}
        moved = {sample.id for sample in made.everyone()}
        own = needed.samples(move.target.position(me).replica) if me in move.target.mesh else []
        arrived = [sample for sample in own if sample.id // fan_out in moved]

        def of(columns: SampleTensors, ids: dict[int, int]) -> dict[tuple[str, Hashable], int]:
            return {
                (f"{key.name} of sample {sample}", None): of_sample(columns[key.name][own])
                for key in move.keys
                for sample, own in ids.items()
            }

        sources = {sample.id: sample.id // fan_out for sample in needed.everyone() if sample.id // fan_out in held}
        return Checksums(
            sent=of(self.outputs.get((phase, move.labels[0]), {}), sources),
            received=of(self.inputs.get((phase, move.labels[1]), {}), {s.id: s.id for s in arrived}),
        )

    def _make_room(self, move: Move, phase: Phase, samples: list[Sample]) -> list[Tensor]:
        """A buffer for each key, whose slices are these samples' inputs. A paused response may be empty still."""
        columns, buffers = self.inputs.setdefault((phase, move.labels[1]), {}), []
        for key in move.keys:
            sizes = [sample.values_of(key) for sample in samples]
            buffers.append(torch.empty(sum(sizes), dtype=dtype_of(key)))
            slices = zip(samples, buffers[-1].split(sizes), strict=True)
            columns.setdefault(key.name, {}).update({sample.id: values for sample, values in slices})
        return [buffer for buffer in buffers if len(buffer)]
