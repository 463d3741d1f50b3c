"""A generate call: finished sequences leave the KV cache, and waiting ones take their slots."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.planner.program.schedules import Task
from realplan.planner.spec.job import Job
from realplan.runtime.calls.pipeline import run_stage
from realplan.runtime.calls.sampling import noise_key, sample
from realplan.runtime.model.gpt import Model
from realplan.runtime.model.kv_cache import KvCache
from realplan.runtime.packing import Sample, within_budget


@dataclass
class Rollout:
    """Every rank of a replica follows the tokens. Only the last stage knows their log-probabilities."""

    sample: Sample
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)

    @property
    def response(self) -> list[int]:
        return self.tokens[self.sample.prompt_tokens :]


@torch.no_grad()
def generate(
    model: Model, run: Run, prompts: Mapping[Sample, list[int]], stop_tokens: Collection[int], job: Job, step: int
) -> list[Rollout]:
    layout = run.layout
    slots = job.kv_cache_sequences(run.call, layout.tp, layout.stage_layers, run.options.kv_cache_gib or 0.0)
    slots = min(slots, len(prompts))
    generation = _Generation(model, run, job, step, model.new_cache(slots, job.lengths.longest))
    rollouts = [Rollout(sample, list(tokens)) for sample, tokens in prompts.items()]
    waiting = deque(rollouts)
    while waiting or generation.running:
        entering: list[Rollout] = []
        while waiting and len(generation.running) + len(entering) < slots:
            if not within_budget([rollout.sample for rollout in (*entering, waiting[0])], run.options):
                break
            entering.append(waiting.popleft())
        generation.advance(entering)
        generation.retire(stop_tokens)
    return rollouts


@dataclass
class _Generation:
    model: Model
    run: Run
    job: Job
    step: int
    cache: KvCache
    # In the order of their slots.
    running: list[Rollout] = field(default_factory=list)

    def advance(self, entering: list[Rollout]) -> None:
        """One pass that decodes the running sequences and prefills the entering ones, giving each one more token."""
        model = self.model
        lengths = [len(rollout.tokens) for rollout in entering]
        packing = model.packing(lengths, self.cache, [len(rollout.tokens) - 1 for rollout in self.running])
        fed = [rollout.tokens[-1:] for rollout in self.running] + [rollout.tokens for rollout in entering]
        tokens = torch.tensor([token for part in fed for token in part], device=model.place)
        self.running += entering
        drawn = torch.empty(len(self.running), dtype=torch.long, device=model.place)

        def forward(task: Task, received: Tensor | None) -> Tensor:
            hidden: Tensor = model(tokens, packing, received)
            if model.post_process:
                ends = torch.tensor(list(accumulate(map(len, fed))), device=model.place)
                drawn.copy_(self._draw(hidden[ends - 1, 0]))
            return hidden

        run_stage(model, self.run.tasks(model.position.stage, 1), lambda task: len(tokens), forward)
        if model.layout.pp > 1:
            dist.broadcast(drawn, group=model.groups.pp, group_src=model.layout.pp - 1)
        for rollout, token in zip(self.running, drawn.tolist(), strict=True):
            rollout.tokens.append(token)

    def _draw(self, rows: Tensor) -> Tensor:
        seed, call = self.job.training.seed, self.run.call
        keys = [
            noise_key(seed, self.step, call.name, rollout.sample.id, len(rollout.tokens)) for rollout in self.running
        ]
        noise = None if call.greedy else torch.tensor(keys, device=rows.device)
        tokens, logprobs = sample(self.model.vocabulary(), rows, noise, self.job.sampling)
        for rollout, logprob in zip(self.running, logprobs.tolist(), strict=True):
            rollout.logprobs.append(logprob)
        return tokens

    def retire(self, stop_tokens: Collection[int]) -> None:
        """The last running sequence fills each slot that falls free."""
        for slot, rollout in reversed(list(enumerate(self.running))):
            generated = len(rollout.tokens) - rollout.sample.prompt_tokens
            if rollout.tokens[-1] in stop_tokens or generated == self.job.lengths.response.max:
                last = self.running.pop()
                if last is not rollout:
                    self.running[slot] = last
                    self.cache.move(len(self.running), slot, len(last.tokens))
