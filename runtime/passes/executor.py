"""Executes one device's ticks, for one call or several. Shapes are known beforehand, so only tensors are sent."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.pipeline.schedules import Message, Task, Tick, neighbour, ticks
from realplan.runtime.model.gpt import ModelShard


class Stage(NamedTuple):
    """Describes a device's part in a call.

    `forward` returns a task's result, which on the last stage of training is the loss.
    """

    model: ModelShard
    tokens: Callable[[Task], int]
    forward: Callable[[Task, Tensor | None], Tensor]


def run_stage(stage: Stage, tasks: Sequence[Task]) -> None:
    """Run a pipeline that has its devices to itself."""
    index = stage.model.position.stage
    run_ticks({task.call: stage for task in tasks}, ticks(tasks, index, stage.model.layout.pp), index)


def run_ticks(
    stages: Mapping[str, Stage],
    lane_ticks: Iterable[Tick],
    lane: int,
    around: Callable[[Task], AbstractContextManager[None]] = lambda task: nullcontext(),
) -> None:
    """Execute this device's ticks.

    `lane` is what the messages call this device, and each task is computed within `around`.
    """
    executor = _Executor(stages, lane)
    for batches, awaited, task in lane_ticks:
        for batch in batches:
            executor.post(batch)
        for message in awaited:
            executor.wait(message)
        if task:
            with around(task):
                (executor.forward if task.direction == "forward" else executor.backward)(task)


class _Executor:
    """Executes tasks and messages.

    Each tensor is in one of these tables for as long as it is needed, and is released by leaving the last.
    """

    def __init__(self, stages: Mapping[str, Stage], lane: int) -> None:
        self._stages, self._lane = stages, lane
        self._inputs: dict[Task, Tensor] = {}
        self._results: dict[Task, Tensor] = {}
        # For each backward task, the input and the output of its forward task.
        self._graphs: dict[Task, tuple[Tensor | None, Tensor]] = {}
        self._posted: dict[Message, tuple[Tensor, list[dist.Work]]] = {}

    def post(self, batch: Sequence[Message]) -> None:
        operations = list(map(self._operation, batch))
        requests = dist.batch_isend_irecv(operations)
        for message, operation in zip(batch, operations, strict=True):
            self._posted[message] = operation.tensor, requests

    def wait(self, message: Message) -> None:
        tensor, requests = self._posted.pop(message)
        # A batch shares its requests, and gloo would take a second wait for one on a further message.
        while requests:
            requests.pop(0).wait()
        if message.receiver == self._lane:
            self._inputs[message.task] = tensor

    def forward(self, task: Task) -> None:
        stage, received = self._stages[task.call], self._inputs.pop(task, None)
        if received is not None:
            received.requires_grad_(torch.is_grad_enabled())
        result = stage.forward(task, received).contiguous()
        if torch.is_grad_enabled():
            self._graphs[task._replace(direction="backward")] = received, result
        if not stage.model.post_process:
            self._results[task] = result

    def backward(self, task: Task) -> None:
        stage_input, stage_output = self._graphs.pop(task)
        torch.autograd.backward(stage_output, self._inputs.pop(task, None))
        if stage_input is not None and stage_input.grad is not None:
            self._results[task] = stage_input.grad

    def _operation(self, message: Message) -> dist.P2POp:
        task, outgoing = message.task, message.sender == self._lane
        model, tokens, _ = self._stages[task.call]
        if outgoing:
            tensor = self._results.pop(task)
        elif task.direction == "forward":
            tensor = model.empty_hidden(tokens(task))
        else:
            # No backward pass reads a stage's output, and its gradient cannot come before all of it has been sent.
            tensor = self._graphs[task][1]
        return _transfer(model, tensor, neighbour(task, model.position.stage, outgoing), outgoing)


def send_and_receive(
    model: ModelShard, sent: Tensor | None, receiver: int, received: Tensor | None, sender: int
) -> None:
    """Send to one stage and receive from another.

    Both are posted together, so that two neighbours never both wait to send.
    """
    operations = [
        _transfer(model, tensor, peer, outgoing)
        for tensor, peer, outgoing in ((sent, receiver, True), (received, sender, False))
        if tensor is not None
    ]
    if operations:
        for request in dist.batch_isend_irecv(operations):
            request.wait()


def _transfer(model: ModelShard, tensor: Tensor, stage: int, outgoing: bool) -> dist.P2POp:
    """Return a transfer with the same rank of another stage."""
    peer = model.layout.peer_at_stage(model.device.index, stage)
    return dist.P2POp(dist.isend if outgoing else dist.irecv, tensor.detach().contiguous(), peer, model.groups.pp)
