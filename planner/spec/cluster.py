"""Defines the `cluster` section of a job."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from realplan.planner.errors import suggest
from realplan.planner.io.section import Count, Number, Positive, Section
from realplan.planner.spec.devices import DATASHEETS, Datasheet, preset_called

MAX_DEVICES = 65_536

Rate = Annotated[Number, Field(ge=1e-6, le=1e9)]
_PRICE: TypeAdapter[float | None] = TypeAdapter(Positive | None)
_PRICES = TypeAdapter(dict[str, Positive])


class CustomDevice(Section):
    name: str
    tflops: Rate
    memory_gib: Positive
    memory_gbyte_s: Rate
    fp8_tflops: Rate | None = None


class Cluster(Section):
    device: str | CustomDevice
    nodes: Count = 1
    devices_per_node: Count
    # How many consecutive nodes share one NVLink switch. `intra_node_gbyte_s` holds among all their devices.
    nvlink_domain_nodes: Count | None = None
    memory_gib: Positive | None = None
    host_memory_gib: Positive | None = None
    intra_node_gbyte_s: Rate | None = None
    inter_node_gbyte_s: Rate | None = None
    # The share of each device that a search leaves free. It does not decide whether a plan fits.
    memory_margin: Annotated[Number, Field(ge=0, le=0.5)] = 0.05
    # One price, or one for each device's name, for a sweep over devices.
    price_per_device_hour: Positive | dict[str, Positive] | None = None

    @field_validator("device", mode="before")
    @classmethod
    def _preset_or_custom(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Mapping | CustomDevice):
            return CustomDevice.model_validate(value)
        if not (name := preset_called(str(value))):
            raise ValueError(
                f"'{value}' is not a preset; {suggest(str(value).strip().lower(), DATASHEETS)} "
                "(another device is given as {name, tflops, memory_gib, memory_gbyte_s})"
            )
        return name

    @field_validator("price_per_device_hour", mode="before")
    @classmethod
    def _one_price_or_many(cls, value: Any) -> Any:
        """Check only the form that is given, so that an error does not speak of the other."""
        return (_PRICES if isinstance(value, Mapping) else _PRICE).validate_python(value)

    @model_validator(mode="after")
    def _has_its_price(self) -> Self:
        if self.price_per_device_hour is not None and self.device_price is None:
            raise ValueError(f"price_per_device_hour has no price for {self.device_name}; add one")
        return self

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if self.devices > MAX_DEVICES:
            raise ValueError(
                f"{self.nodes:,} nodes of {self.devices_per_node:,} devices exceed the limit of {MAX_DEVICES:,} devices"
            )
        return self

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def domain_devices(self) -> int:
        """Return how many consecutive devices the fast links join: a node's, or a rack's where NVLink spans it.

        A job on several racks that does not fill them is taken to have a power of two of each one's nodes, as
        schedulers are asked for. No parallel group then lies across two racks that need not.
        """
        sheet, nodes = self.datasheet, self.nvlink_domain_nodes
        if not nodes:
            nodes = max(1, min(sheet.rack_nodes, sheet.rack_nodes * sheet.node_devices // self.devices_per_node))
            if self.nodes > nodes and self.nodes % nodes:
                nodes = _power_of_two_within(nodes)
        return min(nodes, self.nodes) * self.devices_per_node

    @property
    def widest_tp(self) -> int:
        """Return the devices that a search's TP groups must tile: a node, doubled while NVLink joins that many."""
        return self.devices_per_node * _power_of_two_within(self.domain_devices // self.devices_per_node)

    @property
    def device_name(self) -> str:
        return self.device if isinstance(self.device, str) else self.device.name

    @property
    def device_price(self) -> float | None:
        """Return what an hour of one of these devices costs, if the job says."""
        prices = self.price_per_device_hour
        if not isinstance(prices, dict):
            return prices
        ours = (price for name, price in prices.items() if name.lower() == self.device_name.lower())
        spelled_otherwise = (price for name, price in prices.items() if preset_called(name) == self.device)
        return next(ours, None) or next(spelled_otherwise, None)

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def is_pcie_card(self) -> bool:
        """Say whether the device is a preset's GPU without NVLink, whose links are as good as its host makes them."""
        return isinstance(self.device, str) and not self.is_cpu and self.datasheet.has_only_pcie

    @property
    def datasheet(self) -> Datasheet:
        if isinstance(self.device, str):
            return DATASHEETS[self.device]
        device = self.device
        return Datasheet(device.tflops, device.memory_gib, device.memory_gbyte_s, fp8_tflops=device.fp8_tflops)

    def __str__(self) -> str:
        nodes = f" in {self.nodes:,} nodes" if self.nodes > 1 else ""
        return f"{self.devices:,} x {self.device_name}{nodes}"


def _power_of_two_within(count: int) -> int:
    return 1 << count.bit_length() - 1


def usable_cores() -> int:
    """Return how many of this machine's cores the process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
