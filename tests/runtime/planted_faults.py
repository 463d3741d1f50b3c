"""A rehearsal's player whose runtime has the fault that PLANTED_FAULT names."""

import os

import torch
import torch.distributed as dist

from realplan.planner.program.instructions import Run
from realplan.runtime.device import exchange
from realplan.runtime.rehearsal import player
from realplan.runtime.worker import calls


def leak():
    """Each inference leaves 4,000 bytes behind."""
    infer, kept = calls.infer, []

    def leaking(model, *arguments):
        kept.append(torch.empty(1000, device=model.place))
        return infer(model, *arguments)

    calls.infer = leaking


def swapped_micro_batches():
    """The second stage takes an inference's micro-batches, which are equally large, in reverse."""
    tasks = Run.tasks

    def swapped(run, stage, count):
        return tasks(run, stage, count)[:: -1 if stage == 1 and run.call.verb == "infer" else 1]

    Run.tasks = swapped


def both_send_first():
    """Each end of an exchange waits for its sends before it posts a receive. gloo's buffers would let that pass."""

    def send_then_receive(self, peer, outgoing, incoming):
        for transfer, messages in ((dist.isend, outgoing), (dist.irecv, incoming)):
            if messages.buffers:
                dist.batch_isend_irecv([dist.P2POp(transfer, buffer, peer, self.group) for buffer in messages.buffers])

    exchange.Exchange._round = send_then_receive


def wrong_shape():
    calls.infer = lambda model, *_: model.empty_hidden(3) + model.empty_hidden(2)


if __name__ == "__main__":
    globals()[os.environ["PLANTED_FAULT"]]()
    player.main()
