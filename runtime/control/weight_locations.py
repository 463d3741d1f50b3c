"""Where each model's weights are, from the instructions that each device has finished."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from realplan.planner.program.instructions import (
    AwaitReallocation,
    Copy,
    Free,
    Instruction,
    Load,
    Offload,
    Reload,
    Run,
    StartReallocation,
)
from realplan.planner.spec.dataflow import Dataflow
from realplan.runtime.checkpoints.instructions import Restore
from realplan.runtime.launch.diagnosis import describe_devices


class _Held(NamedTuple):
    # Steps of training.
    version: int
    place: str = "on"


class WeightLocations:
    def __init__(self, dataflow: Dataflow) -> None:
        self._dataflow = dataflow
        self._held: dict[Copy, dict[int, _Held]] = defaultdict(dict)

    def note(self, instruction: Instruction, device: int, step: int, trains: bool) -> None:
        """`trains` is false in a validation, which leaves the weights of its step as they are."""
        match instruction:
            case Load(copy):
                self._held[copy][device] = _Held(0)
            case Restore(copy, step=saved) if device in copy.layout.mesh:
                self._held[copy][device] = _Held(saved)
            case Run(call) if call.verb == "train" and trains:
                for run in instruction.members:
                    self._held[run.copy][device] = _Held(step)
            case Offload(copy, parts) | Reload(copy, parts) if "weights" in parts:
                place = "in the host memory of" if isinstance(instruction, Offload) else "on"
                self._held[copy][device] = self._held[copy][device]._replace(place=place)
            case StartReallocation(_, target) | AwaitReallocation(_, target) if device in target.layout.mesh:
                place = "arriving on" if isinstance(instruction, StartReallocation) else "on"
                self._held[target][device] = _Held(step - trains, place)
            case Free(copy):
                del self._held[copy][device]

    def describe(self, training: Mapping[int, Run]) -> Iterator[str]:
        """`training` has the devices that are in the middle of a train call."""
        for model in self._dataflow.models:
            groups = defaultdict(list)
            for copy in (copy for copy in self._held if copy.model == model):
                for device, (version, place) in self._held[copy].items():
                    age = f"after step {version}" if version and self._dataflow.trainer(model) else "as loaded"
                    if device in training and any(run.copy == copy for run in training[device].members):
                        place = "being updated on"
                    groups[copy.layout, f"{age}, {place}"].append(device)
            places = [f"{state} {describe_devices(own)} [{layout}]" for (layout, state), own in groups.items()]
            yield f"Weights of the {model}: {'; '.join(places) or 'not loaded yet'}"
