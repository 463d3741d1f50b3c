"""Sends packed micro-batches through the pipeline and reads them out at the last stage, to infer or to train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.planner.program.pipeline.schedules import Task
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.passes.executor import Stage, run_stage
from realplan.runtime.samples.assignment import MicroBatch
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import trained_part


@dataclass(frozen=True)
class Readout:
    """Holds a micro-batch at the end of the last stage.

    A context-parallel rank has the `hidden` of only its own tokens, and returns the results for all.
    """

    model: ModelShard
    samples: MicroBatch
    tokens: Tensor
    hidden: Tensor

    def per_response_token(
        self, temperature: float, trained_only: bool = False, entropy_gradient: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Return each response token's log-probability and entropy, or the value of the state that it was chosen in."""
        states = [start + torch.arange(s.prompt_tokens - 1, s.tokens - 1) for start, s in self._starts()]
        if trained_only:
            states = list(map(trained_part, self.samples, states))
        own, wanted = self._own_tokens, torch.cat(states)
        before, stop = torch.searchsorted(wanted, torch.tensor([own.start, own.stop])).tolist()
        indices = wanted[before:stop].to(self.model.place)
        rows = self.model.head_input(self.hidden, indices - own.start)
        join = partial(self.model.split.joined, before=before, after=len(wanted) - stop)
        if self.model.shape.scalar_head:
            return join(self.model.scores(rows)), None
        labels = self.tokens[indices + 1]
        logprobs, entropy = self.model.vocabulary().logprobs(rows, labels, temperature, entropy_gradient)
        return join(logprobs), join(entropy)

    def per_sample(self) -> Tensor:
        """Return the score at the last token that is not padding, which is where transformers reads it."""
        positions = torch.arange(len(self.tokens), device=self.model.place)
        if self.model.numerics.pad_token is not None:
            positions = positions * (self.tokens != self.model.numerics.pad_token)
        last = [positions[start : start + s.tokens].max().clamp(min=start) for start, s in self._starts()]
        indices = torch.stack(last) - self._own_tokens.start
        nearest = indices.clamp(0, len(self._own_tokens) - 1)
        scores = self.model.scores(self.model.head_input(self.hidden, nearest))
        return self.model.split.summed(scores.where(nearest == indices, 0))

    @property
    def _own_tokens(self) -> range:
        return self.model.split.own_range(len(self.tokens))

    def _starts(self) -> list[tuple[int, Sample]]:
        return list(zip(accumulate((s.tokens for s in self.samples), initial=0), self.samples, strict=False))


def run_passes(
    model: ModelShard,
    run: Run,
    micro_batches: Sequence[MicroBatch],
    sequences: dict[int, Tensor],
    finish: Callable[[Readout], Tensor],
) -> None:
    """Run the passes of a call on its own."""
    stage = stage_of(model, run, micro_batches, sequences, finish)
    run_stage(stage, run.tasks(model.position.stage, len(micro_batches)))


def stage_of(
    model: ModelShard,
    run: Run,
    micro_batches: Sequence[MicroBatch],
    sequences: dict[int, Tensor],
    finish: Callable[[Readout], Tensor],
) -> Stage:
    def lengths(task: Task) -> list[int]:
        """Return the lengths in a micro-batch.

        Context and sequence parallelism cut the tokens evenly, so a filler that nothing reads makes them divisible.
        """
        sample_lengths = [sample.tokens for sample in micro_batches[task.micro_batch]]
        filler = -sum(sample_lengths) % (model.layout.cp * (model.layout.tp if run.options.sequence_parallel else 1))
        return [*sample_lengths, filler] if filler else sample_lengths

    def forward(task: Task, received: Tensor | None) -> Tensor:
        samples, packed = micro_batches[task.micro_batch], lengths(task)
        tokens = torch.cat([sequences[sample.id] for sample in samples]).to(model.place, torch.long)
        tokens = functional.pad(tokens, (0, sum(packed) - len(tokens)))
        hidden: Tensor = model(tokens, model.packing(packed), received)
        return finish(Readout(model, samples, tokens, hidden)) if model.post_process else hidden

    return Stage(model, lambda task: sum(lengths(task)), forward)
