"""Defines the `cluster` section of a job."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from realplan.planner.errors import suggest
from realplan.planner.io.section import Count, Number, Positive, Section
from realplan.planner.spec.devices import DATASHEETS, Datasheet

MAX_DEVICES = 65_536

Rate = Annotated[Number, Field(ge=1e-6, le=1e9)]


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
    price_per_device_hour: Positive | None = None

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
