"""A train call: one optimizer update for each minibatch."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.planner.spec.job import Job
from realplan.runtime.algorithms import LOSSES
from realplan.runtime.algorithms.loss import Loss, Targets
from realplan.runtime.calls.passes import Readout, run_passes
from realplan.runtime.model.gpt import Model
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.packing import Assignment
from realplan.runtime.store import Columns


def train(
    model: Model,
    optimizer: Optimizer,
    run: Run,
    assignment: Assignment,
    inputs: Columns,
    job: Job,
    learning_rate: float,
) -> dict[str, float]:
    """Returns metrics as means over the updates. They are complete on the last stage."""
    loss, samples = LOSSES[str(run.call.loss)], assignment.samples(model.position.replica)

    def sum_over_replicas(values: Tensor) -> Tensor:
        total = values.to(model.place, torch.float64, copy=True)
        dist.all_reduce(total, group=model.groups.dp)
        return total.cpu()

    experience = [{name: column[sample.id] for name, column in inputs.items()} for sample in samples]
    targets, statistics = loss.prepare(job.algorithm, experience, sum_over_replicas)
    objective = _Objective(job, loss, {sample.id: own for sample, own in zip(samples, targets, strict=True)})
    history = defaultdict(list)
    for _ in range(job.algorithm.update_epochs):
        for index, minibatch in enumerate(assignment.minibatches):
            tokens = assignment.response_tokens(index)
            optimizer.clear_gradients()
            run_passes(
                model, run, minibatch[model.position.replica], inputs.get(run.call.inputs[0].name, {}), objective
            )
            optimizer.reduce_gradients(tokens)
            history["grad_norm"].append(optimizer.step(learning_rate))
            if not math.isfinite(history["grad_norm"][-1]):
                raise FloatingPointError(f"the gradient of the {run.call.model} is not finite; lower its learning rate")
            for name, total in zip(loss.terms, sum_over_replicas(objective.take_sums()).tolist(), strict=True):
                history[name].append(total / tokens)
    metrics = {name: fmean(values) for name, values in history.items()} | statistics | {"lr": learning_rate}
    return {f"{run.call.model}/{name}": value for name, value in metrics.items()}


@dataclass
class _Objective:
    """A micro-batch's summed loss. It also sums the loss's terms, for the metrics."""

    job: Job
    loss: Loss
    targets: dict[int, Targets]
    _sums: list[Tensor] = field(default_factory=list)

    def __call__(self, readout: Readout) -> Tensor:
        predictions = readout.per_response_token(self.job.sampling.temperature)
        own = [self.targets[sample.id] for sample in readout.samples]
        packed = {name: torch.cat([targets[name] for targets in own]).to(predictions) for name in own[0]}
        terms = self.loss.evaluate(self.job.algorithm, predictions, packed)
        self._sums.append(torch.stack([terms[name].detach().sum(dtype=torch.float64) for name in self.loss.terms]))
        return terms["loss"].sum()

    def take_sums(self) -> Tensor:
        sums, self._sums = self._sums, []
        return torch.stack(sums).sum(dim=0) if sums else torch.zeros(len(self.loss.terms))
