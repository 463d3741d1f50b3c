"""Executes one stage's list of tasks. Shapes are known beforehand, so stages send nothing but tensors."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.schedules import Task, turns
from realplan.runtime.model.gpt import Model


def run_stage(
    model: Model, tasks: Sequence[Task], tokens: Callable[[Task], int], forward: Callable[[Task, Tensor | None], Tensor]
) -> None:
    """`forward` returns the stage's result. On the last stage of a schedule with backward tasks, that is the loss."""
    stage = model.position.stage
    graphs: dict[Task, tuple[Tensor | None, Tensor]] = {}
    result: Tensor | None = None
    for send, receive, task in turns(tasks, stage, model.layout.pp):
        received = model.empty_hidden(tokens(receive.task)) if receive else None
        receiver, sender = send.receiver if send else stage, receive.sender if receive else stage
        send_and_receive(model, result if send else None, receiver, received, sender)
        result = None

        if task and task.direction == "backward":
            result = _backward(*graphs.pop(task._replace(direction="forward")), received)
        elif task and torch.is_grad_enabled():
            result = forward(task, None if received is None else received.requires_grad_())
            graphs[task] = received, result
        elif task:
            result = forward(task, received)


def send_and_receive(model: Model, sent: Tensor | None, receiver: int, received: Tensor | None, sender: int) -> None:
    """With the same rank of other stages. Both are posted together, so that two neighbours never both wait to send."""
    _, replica, tp_rank = model.position
    operations = [
        dist.P2POp(transfer, tensor.detach().contiguous(), model.layout.device(peer, replica, tp_rank), model.groups.pp)
        for transfer, tensor, peer in ((dist.isend, sent, receiver), (dist.irecv, received, sender))
        if tensor is not None
    ]
    for request in dist.batch_isend_irecv(operations) if operations else ():
        request.wait()


def _backward(stage_input: Tensor | None, stage_output: Tensor, output_gradient: Tensor | None) -> Tensor | None:
    stage_output.backward(output_gradient)
    return None if stage_input is None else stage_input.grad
