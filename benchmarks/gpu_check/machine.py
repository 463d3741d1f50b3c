"""The machine under test, and workers on it."""

import os
import platform
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch

from realplan.planner.spec.devices import DATASHEETS, presets_named_in
from realplan.planner.units import GIB
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import RunSettings, train_on
from realplan.runtime.worker_api import WorkerApi


@dataclass(frozen=True)
class Machine:
    # As a job's cluster names it.
    device: str | dict
    scratch: Path

    @classmethod
    def of(cls, device, scratch):
        if device != "cpu" and not torch.cuda.is_available():
            sys.exit("This machine has no GPU that torch can use. '--device cpu' tries the check without one.")
        values = (device or _present_preset()).split(",")
        custom = dict(zip(("name", "tflops", "memory_gib", "memory_gbyte_s"), values, strict=False))
        return cls(custom if len(values) > 1 else values[0], scratch)

    @property
    def is_cpu(self):
        return self.device == "cpu"

    def cluster(self, devices):
        return {"device": self.device, "devices_per_node": devices}

    def describe(self):
        hardware = "no GPU" if self.is_cpu else f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        packages = {name: version(name) for name in ("triton", "liger-kernel", "megatron-core", "transformers")}
        return {"hardware": hardware, "python": platform.python_version(), "torch": torch.__version__, **packages}

    @contextmanager
    def workers(self, devices, interpreted=False):
        """Yield a function that gives its argument running workers. A failure ends them, so it then starts new ones."""
        shares_one_gpu = not self.is_cpu and torch.cuda.device_count() < devices
        environment, alive = {"TRITON_INTERPRET": str(int(interpreted))}, []

        def use(work):
            if not alive:
                workers = LocalWorkers(devices, self.is_cpu, None, [WorkerApi.module()], shares_one_gpu=shares_one_gpu)
                with mock.patch.dict(os.environ, environment):
                    alive.append(stack.enter_context(workers))
            try:
                return work(alive[0])
            except Exception:
                alive.clear()
                stack.close()
                raise

        with ExitStack() as stack:
            yield use

    def train(self, use, plan, name, steps=None, settings=None):
        """Run a plan on the workers that `use` gives, in a folder of this name. Return each step's metrics."""
        settings = settings or RunSettings()
        folder = RunFolder(self.scratch / name, settings.resumes)
        prepared = prepare(plan, folder.actor_draft, is_local=False)
        try:
            return use(lambda workers: train_on(workers, plan, prepared, folder, steps, settings=settings))
        finally:
            folder.release()


def ask(use, function, *arguments):
    """Call a function in the first worker, with its `Process` as the first argument."""
    request = Request(remote(function, *arguments), f"in {function.__name__}")
    return use(lambda workers: workers.ask_all(request))[0]


def _present_preset():
    name, size_gib = torch.cuda.get_device_name(), torch.cuda.get_device_properties(0).total_memory / GIB
    if not (named := presets_named_in(name)):
        sys.exit(f"{name} has no preset. Give its datasheet: --device name,tflops,memory_gib,memory_gbyte_s")
    return min(named, key=lambda preset: abs(DATASHEETS[preset].memory_gib - size_gib))
