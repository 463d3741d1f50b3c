"""A loss that is not finite on one rank stops the update on all."""

from functools import partial

import torch

import realplan
from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.packing import assign
from realplan.runtime.samples.sample import Sample
from tests.runtime import probes


def train_with_an_infinite_loss(process, checkpoint):
    """Only one replica's last stage has the sample, and the gradient is finite."""
    from realplan.runtime.algorithms.loss import Loss
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.model.optimizer import Optimizer
    from realplan.runtime.model.weights import load_weights
    from realplan.runtime.passes.train import Trainer

    layout, job = Layout(range(4), 1, (2, 2)), probes.job_of(checkpoint.source.folder, algorithm="sft")
    model = probes.build(process, checkpoint, layout, load=False)
    optimizer = Optimizer(model, job.training, partial(load_weights, model, checkpoint.source, 0))
    run = Run(job.dataflow["actor_train"], layout, options=Options(micro_batch_sequences=1))
    loss = Loss(lambda algorithm, packed: {"loss": packed.predictions + torch.inf})
    trainer = Trainer(model, run, job, loss, assign([Sample(0, 0, 2, 3)], run, 1), {"tokens": {0: torch.arange(5)}})
    try:
        with megatron_compat.as_global_groups(model.groups):
            trainer.train(optimizer, 1.0)
    except realplan.RunError as error:
        return "not finite" in str(error), optimizer.updates, optimizer.is_updating
    return "applied"


def test_every_rank_refuses_the_update(inputs, pool):
    answers = probes.ask(pool, train_with_an_infinite_loss, probes.Checkpoint.of(inputs / "actor"))
    assert answers == [(True, 0, False)] * 4
