"""Records a rank's collectives and transfers in place of sending them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload

from realplan.planner.errors import RunError
from realplan.runtime.rehearsal.replay import PostedBatch, RecordedMessage
from realplan.runtime.rehearsal.tensors import tensors_in


class Recording:
    def __init__(self) -> None:
        self.trace: list[PostedBatch] = []
        self.instruction = "opening the program"

    def collective(self, operation: OpOverload, args: tuple[Any, ...]) -> Any:
        """Stand in for one of torch's `c10d` operations."""
        names = (argument.name for argument in operation._schema.arguments)
        group = dist.ProcessGroup.unbox(dict(zip(names, args, strict=False))["process_group"])
        if group.size() > 1:
            name, sizes = operation._opname.strip("_"), " and ".join(map(_describe, tensors_in(args)))
            # Only in an all-to-all may each rank bring other sizes.
            content = name if name.startswith("alltoall") else f"{name} of {sizes}"
            self.trace.append(
                PostedBatch(self.instruction, (RecordedMessage(group.group_name, _ranks_of(group), False, content),))
            )
        work = FakeWork().boxed()
        return work if len(operation._schema.returns) == 1 else (args[0], work)

    def transfers(self, operations: Sequence[dist.P2POp]) -> list[dist.Work]:
        """Stand in for `batch_isend_irecv`. An operation's `purpose`, if it has one, must match at the other end."""
        messages = []
        for operation in operations:
            ends = (dist.get_rank(), operation.peer)[:: 1 if operation.op is dist.isend else -1]
            content = _describe(operation.tensor) + getattr(operation, "purpose", "")
            messages.append(RecordedMessage(operation.group.group_name, ends, True, content))
        self.trace.append(PostedBatch(self.instruction, tuple(messages)))
        return []


@cache
def _ranks_of(group: dist.ProcessGroup) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group))


def _describe(tensor: Tensor) -> str:
    if not (tensor.is_meta and tensor.is_contiguous()) or tensor.untyped_storage().nbytes() < tensor.nbytes:
        raise RunError("NCCL was given a tensor that is on the host, has gaps, or is offloaded")
    return f"{tensor.numel():,} x {str(tensor.dtype).removeprefix(torch.__name__ + '.')}"
