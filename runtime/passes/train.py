"""Runs a train call, which makes one optimizer update for each minibatch."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.errors import RunError
from realplan.planner.program.instructions import Run
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.planner.spec.dataflow import Key
from realplan.planner.spec.job import Job
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.passes.executor import Stage
from realplan.runtime.passes.micro_batch import Readout, run_passes, stage_of
from realplan.runtime.protocol import Mean, Report
from realplan.runtime.samples.packing import Assignment, MicroBatch
from realplan.runtime.samples.sample import FILLER, Sample
from realplan.runtime.samples.tensors import SampleTensors, trained_part, with_filler


@dataclass
class Trainer:
    """Runs one step of a train call. Its reports are complete on the last stage, and their means cover this replica."""

    model: ModelShard
    run: Run
    job: Job
    loss: Loss
    assignment: Assignment
    inputs: SampleTensors

    def __post_init__(self) -> None:
        self._aggregation = self.loss.aggregation or self.job.algorithm.loss_aggregation
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._watched: dict[str, list[Tensor]] = defaultdict(list)
        self._norms: list[float] = []
        self._terms: dict[str, float] = defaultdict(float)
        self._targets, self._statistics = self._prepare() if self.model.post_process else ({}, {})

    @property
    def updates(self) -> list[int]:
        """Return the minibatch of each update."""
        return list(range(len(self.assignment.minibatches))) * self.job.algorithm.update_epochs

    def train(self, optimizer: Optimizer, learning_rate: float) -> Report:
        for minibatch in self.updates:
            optimizer.clear_gradients()
            self._passes(self.run, minibatch)
            self.update(optimizer, learning_rate, minibatch)
        return self.summary(learning_rate)

    @torch.no_grad()
    def evaluate(self) -> Report:
        """Return the loss on the only minibatch, with no update."""
        self._passes(replace(self.run, call=replace(self.run.call, verb="infer")), 0)
        return self._report(self._take_sums(0), {})

    def micro_batches(self, minibatch: int) -> list[MicroBatch]:
        return self.assignment.minibatches[minibatch][self.model.position.replica]

    def stage(self, minibatch: int) -> Stage:
        """Return the minibatch's passes, for a caller that has its own order for them."""
        return stage_of(self.model, self.run, self.micro_batches(minibatch), self._sequences(), self._summed_loss)

    def update(self, optimizer: Optimizer, learning_rate: float, minibatch: int) -> None:
        """Apply the gradients that the minibatch's passes left."""
        try:
            for name, mean in self._take_sums(minibatch).items():
                if name == "loss" and not math.isfinite(mean.total):
                    raise FloatingPointError(name)
                self._terms[name] += mean.total / mean.count / len(self.updates)
            optimizer.reduce_gradients(self._count("loss", self.assignment.minibatch(minibatch)))
            self._norms.append(optimizer.step(learning_rate))
        except FloatingPointError as error:
            raise RunError(
                f"the {error} of the {self.run.call.model} is not finite in minibatch {minibatch + 1}, and was not "
                "applied; lower its learning rate, or check the loss and the scale of the rewards"
            ) from error

    def summary(self, learning_rate: float) -> Report:
        """Report on the step.

        The loss's terms are means over the updates, and the policy's over the tokens of the first minibatch.
        """
        facts = self._statistics | {"grad_norm": fmean(self._norms), "lr": learning_rate}
        tokens = sum(sample.trained_tokens for sample in self.assignment.minibatch(0))
        watched = {name: Mean(float(torch.stack(sums).sum()), tokens) for name, sums in self._watched.items()}
        return self._report(watched | {name: Mean(part, 1) for name, part in self._terms.items()}, facts)

    def _prepare(self) -> tuple[dict[int, Fields], dict[str, float]]:
        call, samples = self.run.call, self.assignment.samples(self.model.position.replica)
        inputs = [{key.name: self._input(key, sample) for key in call.inputs} for sample in samples]
        replica = ReplicaSamples(samples, inputs, call.inputs, self.assignment.everyone(), self._sum_over_replicas)
        targets, statistics = self.loss.prepare(self.job.algorithm, replica)
        return {sample.id: sample_targets for sample, sample_targets in zip(samples, targets, strict=True)}, statistics

    def _input(self, key: Key, sample: Sample) -> Tensor:
        """Return one of a sample's inputs as a loss sees it, without the response tokens that are masked."""
        values = self.inputs[key.name][sample.id]
        return trained_part(sample, values) if key.extent == "response" else values

    def _sum_over_replicas(self, values: Tensor) -> Tensor:
        parts = []
        for part in values.split(BUCKET_BYTES // values.itemsize):
            total = part.to(self.model.place, copy=True)
            dist.all_reduce(total, group=self.model.groups.dp)
            parts.append(total.cpu())
        return torch.cat(parts)

    def _sequences(self) -> dict[int, Tensor]:
        return with_filler(self.inputs, self.run.call.tokens)

    def _passes(self, run: Run, minibatch: int) -> None:
        run_passes(self.model, run, self.micro_batches(minibatch), self._sequences(), self._summed_loss)

    def _take_sums(self, minibatch: int) -> dict[str, Mean]:
        """Return this replica's sum of each term, with the whole minibatch's count."""
        samples, sums, self._sums = self.assignment.minibatch(minibatch), self._sums, defaultdict(list)
        return {
            name: Mean(float(torch.stack(term_sums).sum()), self._count(name, samples))
            for name, term_sums in sums.items()
        }

    def _summed_loss(self, readout: Readout) -> Tensor:
        predictions, entropy = readout.per_response_token(self.job.temperature, trained_only=True)
        if readout.samples == [FILLER]:
            return predictions.sum() * 0
        lengths = [sample.trained_tokens for sample in readout.samples]
        packed = Packed(predictions, lengths, [self._targets[sample.id] for sample in readout.samples])
        terms = {name: term.float() for name, term in self.loss.evaluate(self.job.algorithm, packed).items()}
        if self._aggregation == "sequence_mean":
            terms = {name: packed.means(term) for name, term in terms.items()}
        if entropy is not None:
            self._watch_policy(readout.samples, predictions, entropy)
        for name, term in terms.items():
            self._sums[name].append(term.detach().sum(dtype=torch.float64))
        return terms["loss"].sum()

    @torch.no_grad()
    def _watch_policy(self, samples: MicroBatch, logprobs: Tensor, entropy: Tensor) -> None:
        """Note the entropy, and the gap to the decoder's log-probabilities.

        Before the first update, the trainer has the weights that began the step, so the decoder should agree.
        """
        if self._norms:
            return
        self._watched["entropy"].append(entropy.sum(dtype=torch.float64))
        if key := self._drawn_logprobs():
            drawn = torch.cat([self._input(key, sample) for sample in samples])
            self._watched["logprob_gap"].append((logprobs - drawn.to(entropy)).abs().sum(dtype=torch.float64))

    def _drawn_logprobs(self) -> Key | None:
        """Return the input that holds this model's log-probabilities as it drew the tokens, if there is one."""
        call = self.run.call
        for other in self.job.dataflow.calls:
            if other.verb == "generate" and (other.model, other.tokens) == (call.model, call.tokens):
                return next((key for key in other.drawn if key.extent == "response" and key in call.inputs), None)
        return None

    def _count(self, term: str, samples: list[Sample]) -> int:
        """Return what a term's sum over these samples is divided by."""
        if self._aggregation == "sequence_mean":
            return len(samples)
        if self._aggregation == "sequence_sum" and term == "loss":
            return len(samples) * self.job.lengths.response.max
        return sum(sample.trained_tokens for sample in samples)

    def _report(self, means: dict[str, Mean], facts: dict[str, float]) -> Report:
        model = self.run.call.model
        return Report(
            metrics={f"{model}/{name}": value for name, value in facts.items()},
            means={f"{model}/{name}": mean for name, mean in means.items()},
        )
