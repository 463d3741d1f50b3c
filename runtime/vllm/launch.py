"""Starts vLLM in this worker, and keeps what that does to the process from the rest of it."""

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch

from realplan.planner.errors import RunError
from realplan.runtime.device.device import Device
from realplan.runtime.model.groups import Groups
from realplan.runtime.user.torch_settings import TorchSettings
from realplan.runtime.vllm.installation import installation_obstacle
from realplan.runtime.vllm.settings import VllmSettings

if TYPE_CHECKING:
    from realplan.runtime.vllm.model_copy import VllmCopy

_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM would otherwise find its own address by connecting a socket to a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_DISTRIBUTED_USE_SPLIT_GROUP": "0",
    "VLLM_RELOAD_MODE": "direct",
}


def start_vllm(settings: VllmSettings, device: Device, groups: Groups, is_refilled: bool) -> "VllmCopy | None":
    """Return this device's part of a replica, asleep and without weights, or None outside the layout.

    Every worker calls it, because it makes process groups.
    """
    layout = settings.layout
    on_device = groups.of_layout(layout)
    on_host = [groups.create(layout.groups(dimension), "gloo") for dimension in ("tp", "pp")]
    if not on_device:
        return None
    # The controller has checked only its own machine.
    if obstacle := installation_obstacle(device.is_cpu):
        raise RunError(obstacle)
    os.environ.update(_VARIABLES)
    # torch's cap counts the memory that a sleeping vLLM has given back, and would refuse it to other calls.
    device.leave_free(0)
    while_starting = {
        "RANK": str(layout.rank(device.index, "tp")),
        "LOCAL_RANK": str(device.place.index or 0),
        # Workers turn the compiler off for Megatron's sake.
        "TORCHDYNAMO_DISABLE": "0",
    }
    with _with_variables(while_starting), _keeping_random_state(device), TorchSettings().applied():
        from realplan.runtime.vllm.model_copy import VllmCopy
        from realplan.runtime.vllm.shard import VllmShard

        return VllmCopy(VllmShard(settings, device, on_device, list(filter(None, on_host))), is_refilled)


@contextmanager
def _with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _keeping_random_state(device: Device) -> Iterator[None]:
    """Undo vLLM's seeding, after which every worker's reward functions would draw the same numbers."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device.place] if device.is_cuda else []):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
