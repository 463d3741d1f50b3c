"""Runs a train call, which makes one optimizer update for each minibatch."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.errors import RunError
from realplan.planner.program.instructions import Run
from realplan.planner.program.limits import BUCKET_BYTES
from realplan.planner.spec.dataflow import RECOMPUTED_LOGPROBS, Key
from realplan.planner.spec.job import Job
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.optimizer import Optimizer
from realplan.runtime.passes.executor import Stage
from realplan.runtime.passes.micro_batch import Readout, run_passes, stage_of
from realplan.runtime.protocol import Mean, Report
from realplan.runtime.samples.ages import tokens_by_age
from realplan.runtime.samples.assignment import Assignment, MicroBatch
from realplan.runtime.samples.sample import FILLER, Sample
from realplan.runtime.samples.tensors import SampleTensors, trained_part, with_filler


@dataclass
class Trainer:
    """Runs one step of a train call. Its reports are complete on the last stage, and their means cover this replica.

    A sample that is left out goes through the passes as planned, and is dropped before the loss.
    """

    model: ModelShard
    run: Run
    job: Job
    loss: Loss
    assignment: Assignment
    inputs: SampleTensors
    # How many steps have trained the weights that it begins with.
    version: int = 0

    def __post_init__(self) -> None:
        self._aggregation = self.loss.aggregation or self.job.algorithm.loss_aggregation
        self._sums: dict[str, list[Tensor]] = defaultdict(list)
        self._watched: dict[str, list[Tensor]] = defaultdict(list)
        self._norms: list[float] = []
        self._terms: dict[str, float] = defaultdict(float, loss=0.0)
        # Every stage divides its gradients by what is kept, so every stage finds that out.
        replica = self._replica_samples()
        self._left_out = {FILLER.id, *replica.unscored}
        if self.job.algorithm.mask_truncated:
            self._left_out |= {sample.id for sample in replica.everyone if sample.truncated}
        self._kept = [self._without_left_out(self.assignment.minibatch(index)) for index in self._minibatches]
        prepares = self.model.post_process and len(replica.unscored) < len(replica.everyone)
        self._targets, self._statistics = self._prepare(replica) if prepares else ({}, {})
        if self.job.dataflow.generator:
            self._statistics["left_out_ratio"] = 1 - sum(map(len, self._kept)) / len(replica.everyone)

    @property
    def updates(self) -> list[int]:
        """Return the minibatch of each update."""
        return list(self._minibatches) * self.job.algorithm.update_epochs

    @property
    def _minibatches(self) -> range:
        return range(len(self.assignment.minibatches))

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
        """Apply the gradients that the minibatch's passes left.

        With every sample left out they are zero, and Adam still steps, so the count of updates follows from the step.
        """
        for name, mean in self._take_sums(minibatch).items():
            self._terms[name] += mean.total / mean.count
        try:
            if not math.isfinite(self._terms["loss"]):
                optimizer.spoil_gradient()
            optimizer.reduce_gradients(self._count("loss", self._kept[minibatch]) or 1)
            self._norms.append(optimizer.step(learning_rate))
        except FloatingPointError as error:
            raise RunError(
                f"the loss or the gradient of the {self.run.call.model} is not finite in minibatch {minibatch + 1}, "
                "and was not applied; lower its learning rate, or check the loss and the scale of the rewards"
            ) from error

    def summary(self, learning_rate: float) -> Report:
        """Report on the step.

        The loss's terms are means over the updates that had samples, and the policy's over the first minibatch.
        """
        updates = sum(bool(self._kept[minibatch]) for minibatch in self.updates) or 1
        facts = self._statistics | {"grad_norm": math.fsum(self._norms) / updates, "lr": learning_rate}
        tokens = {
            "entropy": sum(sample.trained_tokens for sample in self._kept[0]),
            "logprob_gap": tokens_by_age(self._kept[0], self.version)[0],
        }
        watched = {
            name: Mean(float(torch.stack(sums).sum()), tokens[name])
            for name, sums in self._watched.items()
            if tokens[name]
        }
        return self._report(watched | {name: Mean(part / updates, 1) for name, part in self._terms.items()}, facts)

    def _replica_samples(self) -> ReplicaSamples:
        call, samples = self.run.call, self.assignment.samples(self.model.position.replica)
        inputs = [{key.name: self._input(key, sample) for key in call.inputs} for sample in samples]
        return ReplicaSamples(samples, inputs, call.inputs, self.assignment.everyone(), self._sum_over_replicas)

    def _without_left_out(self, samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample.id not in self._left_out]

    def _prepare(self, replica: ReplicaSamples) -> tuple[dict[int, Fields], dict[str, float]]:
        """Return each sample's targets, and the step's statistics. Truncated samples count in baselines."""
        if not self.loss.prepares_unscored:
            replica = replica.scored()
        targets, statistics = self.loss.prepare(self.job.algorithm, replica)
        return dict(zip((sample.id for sample in replica.samples), targets, strict=True)), statistics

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
        samples, sums, self._sums = self._kept[minibatch], self._sums, defaultdict(list)
        return {
            name: Mean(float(torch.stack(term_sums).sum()), self._count(name, samples))
            for name, term_sums in sums.items()
        }

    def _summed_loss(self, readout: Readout) -> Tensor:
        uses_entropy = self.loss.uses_entropy or bool(self.job.algorithm.entropy_coef)
        predictions, entropy = readout.per_response_token(
            self.job.temperature, trained_only=True, entropy_gradient=uses_entropy
        )
        if not (samples := self._without_left_out(readout.samples)):
            return predictions.sum() * 0
        if len(samples) < len(readout.samples):
            predictions = self._kept_tokens(readout.samples, predictions)
            entropy = None if entropy is None else self._kept_tokens(readout.samples, entropy)
        lengths = [sample.trained_tokens for sample in samples]
        targets = [self._targets[sample.id] for sample in samples]
        if self.run.call.recomputes_logprobs:
            parts = zip(targets, predictions.detach().split(lengths), strict=True)
            targets = [fields | {RECOMPUTED_LOGPROBS.name: logprobs} for fields, logprobs in parts]
        packed = Packed(predictions, lengths, targets, entropy)
        terms = {name: term.float() for name, term in self.loss.evaluate(self.job.algorithm, packed).items()}
        if self._aggregation == "sequence_mean":
            terms = {name: packed.means(term) for name, term in terms.items()}
        if entropy is not None:
            self._watch_policy(samples, predictions, entropy)
        for name, term in terms.items():
            self._sums[name].append(term.detach().sum(dtype=torch.float64))
        return terms["loss"].sum()

    def _kept_tokens(self, samples: MicroBatch, per_token: Tensor) -> Tensor:
        parts = zip(samples, per_token.split([sample.trained_tokens for sample in samples]), strict=True)
        return torch.cat([part for sample, part in parts if sample.id not in self._left_out])

    @torch.no_grad()
    def _watch_policy(self, samples: MicroBatch, logprobs: Tensor, entropy: Tensor) -> None:
        """Note the entropy, and the gap to the decoder's log-probabilities.

        Before the first update, the trainer has the weights that began the step, so the decoder should agree on the
        tokens that it drew with those.
        """
        if self._norms:
            return
        self._watched["entropy"].append(entropy.sum(dtype=torch.float64))
        if key := self.job.dataflow.drawn_logprobs(self.run.call):
            drawn = torch.cat([self._input(key, sample) for sample in samples])
            is_fresh = torch.cat([*map(self._is_fresh, samples)]).to(logprobs.device)
            gaps = (logprobs - drawn.to(entropy)).abs().where(is_fresh, 0)
            self._watched["logprob_gap"].append(gaps.sum(dtype=torch.float64))

    def _is_fresh(self, sample: Sample) -> Tensor:
        """Say for each of a sample's trained tokens whether the weights that began the step drew it."""
        first = next((span.start for span in sample.versions if span.version == self.version), sample.response_tokens)
        return trained_part(sample, torch.arange(sample.response_tokens) >= first)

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
