"""Requests that make the tests' own workers go wrong."""

import os
import signal
import threading
from functools import partial
from unittest.mock import Mock

import torch
import torch.distributed as dist

from realplan.planner.spec.layout import Layout
from realplan.planner.spec.training import Training
from realplan.runtime.device.exchange import Exchange
from tests.runtime.probes import Checkpoint, build


def nothing(process):
    return None


def before_a_barrier(process, fault, device):
    faults = {
        "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "exit": lambda: os._exit(7),
        "allocate": lambda: torch.empty(2**60, dtype=torch.uint8),
    }
    if process.device.index == device:
        faults[fault]()
    dist.barrier(process.groups.transfers)


def corrupt_what_arrives(process, device, dimensions):
    """One bit of the first floats with that many dimensions. The failure that follows ends these workers."""
    prepare = Exchange.prepare

    def corrupting(exchange, sends, receives):
        work = prepare(exchange, sends, receives)
        arriving = [t for own in receives.values() for t in own if t.is_floating_point()]

        def work_and_corrupt():
            work()
            if arriving and max(tensor.dim() for tensor in arriving) == dimensions:
                tensor = max(arriving, key=torch.Tensor.dim)
                tensor.view(torch.int32)[(0,) * dimensions] ^= 1

        return work_and_corrupt

    if process.device.index == device:
        Exchange.prepare = corrupting


def step_with_an_infinite_gradient(process, folder):
    """On one rank only."""
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.model.optimizer import Optimizer
    from realplan.runtime.model.weights import load_weights

    checkpoint = Checkpoint.of(folder)
    model = build(process, checkpoint, Layout(range(4), 1, (2, 2)), load=False)
    optimizer = Optimizer(model, Training(), partial(load_weights, model, checkpoint.source, 0))
    before = [parameter.clone() for parameter in model.parameters()]
    optimizer.gradients()[0].fill_(torch.inf if process.device.index == 3 else 1)
    try:
        with megatron_compat.as_global_groups(model.groups):
            optimizer.step(1.0)
    except FloatingPointError:
        return "refused, and " + ("unchanged" if all(map(torch.equal, before, model.parameters())) else "changed")
    return "applied"


def rescue_beside_an_update(process):
    """A worker after two steps of two updates, whose next update begins while it writes into `overtaken`."""
    from realplan.runtime.worker.service import WorkerService
    from realplan.runtime.worker.worker import Worker

    optimizer = Mock(updates=4, is_updating=False)

    class Stub(Worker):
        trained = ("actor",)

        def __init__(self):
            self.job = Mock(**{"batch.minibatches": 2, "algorithm.update_epochs": 1})
            self.moving, self.copies = threading.Lock(), {"actor": Mock(optimizer=optimizer)}

        def write_state(self, copy, folder):
            optimizer.is_updating = folder == "overtaken"
            return ["file"]

    service = WorkerService(process)
    worker = service.worker = Stub()
    held = service.hold_state(2), worker.moving.locked(), worker.is_after(1)
    return *held, service.rescue_state(2, "alone"), service.rescue_state(2, "overtaken")
