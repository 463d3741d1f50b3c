"""Keeps a worker's data, which waits in host memory and goes straight to the workers that need it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from realplan.planner.program.instructions import Move
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.protocol import Checksums, Phase
from realplan.runtime.samples.routes import Item, Route
from realplan.runtime.samples.tensors import SampleTensors, dtype_of
from realplan.runtime.worker.checksums import of_sample


@dataclass
class SampleStore:
    """Holds the inputs and the outputs of runs, each by phase and by the run's label."""

    exchange: Exchange
    inputs: dict[tuple[Phase, str], SampleTensors] = field(default_factory=dict)
    outputs: dict[tuple[Phase, str], SampleTensors] = field(default_factory=dict)

    def move(self, move: Move, phase: Phase, route: Route) -> None:
        """Send what this device made to those that need it, and receive what it needs."""
        sends: dict[int, list[Tensor]] = {}
        for replica, items in route.sends().items():
            outputs = self.outputs[phase, move.labels[0]]
            joined = (torch.cat([outputs[key.name][item.id] for item in items]) for key in move.keys)
            parcel = [values for values in joined if len(values)]
            sends |= dict.fromkeys(move.target.replica_devices(replica), parcel)
        receives = {holder: self._make_room(move, phase, items) for holder, items in route.receives().items()}
        self.exchange.complete(sends, receives)

    def checksums(self, move: Move, phase: Phase, route: Route) -> Checksums:
        """Return the checksums of what this device has sent and received in a move."""

        def of(tensors: SampleTensors, parcels: Mapping[int, list[Item]]) -> dict[tuple[str, Hashable], int]:
            return {
                (f"{key.name} of sample {item.slot}", item.id): of_sample(tensors[key.name][item.id])
                for key in move.keys
                for items in parcels.values()
                for item in items
            }

        return Checksums(
            sent=of(self.outputs.get((phase, move.labels[0]), {}), route.sends()),
            received=of(self.inputs.get((phase, move.labels[1]), {}), route.receives()),
        )

    def _make_room(self, move: Move, phase: Phase, items: list[Item]) -> list[Tensor]:
        """Return a buffer for each key, whose slices are these samples' inputs.

        A paused response may be empty still.
        """
        columns, buffers = self.inputs.setdefault((phase, move.labels[1]), {}), []
        for index, key in enumerate(move.keys):
            sizes = [item.sizes[index] for item in items]
            buffers.append(torch.empty(sum(sizes), dtype=dtype_of(key)))
            slices = zip(items, buffers[-1].split(sizes), strict=True)
            columns.setdefault(key.name, {}).update({item.id: values for item, values in slices})
        return [buffer for buffer in buffers if len(buffer)]
