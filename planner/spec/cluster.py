"""Defines the `cluster` section of a job."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from realplan.planner.errors import suggest
from realplan.planner.io.section import Count, Number, Positive, Section
from realplan.planner.spec.devices import DATASHEETS, Datasheet

MAX_DEVICES = 65_536

Rate = Annotated[Number, Field(ge=1e-6, le=1e9)]
_PRICE: TypeAdapter[float | None] = TypeAdapter(Positive | None)
_PRICES = TypeAdapter(dict[str, Positive])


class CustomDevice(Section):
    name: str
    tflops: Rate
    memory_gib: Positive
    memory_gbyte_s: Rate


class Cluster(Section):
    device: str | CustomDevice
    nodes: Count = 1
    devices_per_node: Count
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
        name = str(value).strip().lower()
        if name not in DATASHEETS:
            raise ValueError(
                f"'{value}' is not a preset; {suggest(name.removesuffix('-80gb'), DATASHEETS)} "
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
    def device_name(self) -> str:
        return self.device if isinstance(self.device, str) else self.device.name

    @property
    def device_price(self) -> float | None:
        """Return what an hour of one of these devices costs, if the job says."""
        prices = self.price_per_device_hour
        if not isinstance(prices, dict):
            return prices
        return next((price for name, price in prices.items() if name.lower() == self.device_name.lower()), None)

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def datasheet(self) -> Datasheet:
        if isinstance(self.device, str):
            return DATASHEETS[self.device]
        return Datasheet(self.device.tflops, self.device.memory_gib, self.device.memory_gbyte_s)

    def __str__(self) -> str:
        nodes = f" in {self.nodes:,} nodes" if self.nodes > 1 else ""
        return f"{self.devices:,} x {self.device_name}{nodes}"


def usable_cores() -> int:
    """Return how many of this machine's cores the process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
