"""Holds a worker's part of one copy of a model, and moves it on and off the device."""

from collections.abc import Iterable

from torch import Tensor

from realplan.planner.spec.call_entry import PARTS, Part
from realplan.runtime.device.device import Device
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.model.residency import Residency


class ModelCopy:
    def __init__(self, model: ModelShard, device: Device, optimizer: Optimizer | None = None) -> None:
        self.model, self.optimizer = model, optimizer
        self._residency = {part: Residency(device) for part in PARTS}
        self._frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]

    def release(self, parts: Iterable[Part], write_back: bool) -> None:
        for part in parts:
            # Gradients are cleared before each use.
            if write_back and part != "gradients":
                self._residency[part].write_back(self.tensors(part), self._frozen)
            self._residency[part].release(self.tensors(part))

    def restore(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._residency[part].restore()

    def readable(self, flat: Tensor) -> Tensor:
        """Return the tensor, or its values in host memory while it is offloaded."""
        places = (residency.on_host(flat) for residency in self._residency.values())
        return next((place for place in places if place is not None), flat)

    def tensors(self, part: Part) -> list[Tensor]:
        if part == "weights":
            return list(self.model.parameters())
        if self.optimizer is None:
            return []
        return self.optimizer.gradients() if part == "gradients" else self.optimizer.state()
