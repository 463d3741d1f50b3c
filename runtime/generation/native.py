"""A generate call. The stages move in step: each computes a different pass, then hands its result on."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.planner.program.limits import PASSES_BETWEEN_COUNTS, kv_page_tokens
from realplan.planner.spec.job import Job, Sampling
from realplan.planner.units import GIB
from realplan.runtime.generation.decoder import Decoder
from realplan.runtime.generation.sampling import noise_prefixes, sample
from realplan.runtime.generation.scheduler import EngineStep, Limits, Scheduler
from realplan.runtime.kernels.interface import NoisePrefixes
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.passes.executor import send_and_receive
from realplan.runtime.samples.sample import Sample


@dataclass
class Rollout:
    """Every rank of a replica follows the tokens and their log-probabilities."""

    sample: Sample
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.sample.prompt_tokens]

    @property
    def response(self) -> list[int]:
        return self.tokens[self.sample.prompt_tokens :]


@torch.no_grad()
def generate(
    decoder: Decoder, run: Run, rollouts: list[Rollout], stop_tokens: Collection[int], job: Job, step: int
) -> set[int]:
    """Extends the rollouts. Returns the ids of those that are unfinished, where the run pauses."""
    model, ids = decoder.model, [rollout.sample.id for rollout in rollouts]
    limits = _limits(model, run, job, len(rollouts))
    batcher = Scheduler([(rollout.tokens, rollout.sample.prompt_tokens) for rollout in rollouts], stop_tokens, limits)
    noise = None if run.call.greedy else noise_prefixes(model.device, job.training.seed, step, run.call.name, ids)
    stage, last = model.position.stage, model.layout.pp - 1
    at_stage = deque([EngineStep()] * last, maxlen=last + 1)
    received = None
    with decoder.allocated(limits, len(rollouts), job.lengths.longest):
        for passes in count():
            if run.pauses and _has_reached_tail(model, run, passes, batcher.unfinished):
                break
            at_stage.appendleft(batcher.next_pass())
            own, leaving = at_stage[stage], at_stage[last]
            # Replicas that share experts take every pass together, and in the same way.
            state = [batcher.unfinished, len(own.spans), own.prefill_tokens]
            unfinished, sequences, prefill_tokens = model.device.largest(state, model.groups.ep)
            if not (unfinished or run.pauses):
                break
            hidden = decoder(own, received, decoding=0 if prefill_tokens else sequences) if sequences else None
            if stage == last and hidden is not None and leaving.draws:
                drawn = _draw(model, hidden, leaving, noise, job.sampling)
            else:
                drawn = torch.empty(2, len(leaving.draws), device=model.place)
            received = model.empty_hidden(at_stage[stage - 1].tokens) if stage and at_stage[stage - 1].spans else None
            send_and_receive(model, hidden if stage < last else None, stage + 1, received, stage - 1)
            del hidden
            if leaving.draws:
                _accept(model, drawn, leaving, batcher, rollouts)
    return {rollouts[seat.index].sample.id for seat in batcher.seats}


def _limits(model: ModelShard, run: Run, job: Job, sequences: int) -> Limits:
    """The deepest stage sets the number of pages for all, so that they decide alike."""
    options, lengths, page_tokens = run.options, job.lengths, kv_page_tokens(model.device.is_cpu)
    token_bytes = job.kv_bytes_per_token(run.call.model, run.layout.tp, run.layout.stage_layers)
    affordable = int((options.kv_cache_gib or 0) * GIB // (token_bytes * page_tokens))
    longest = -(-lengths.longest // page_tokens)
    # Memory is planned for no more prefill than the replica's prompts can fill, though preempted responses could.
    prompts = -(-sequences * job.batch.prompts // run.call.sequences)
    fillable = sequences * lengths.longest if run.resumes else prompts * lengths.prompt.max
    budget = options.micro_batch_tokens or (options.micro_batch_sequences or 1) * lengths.prompt.max
    return Limits(
        pages=min(max(affordable, longest), sequences * longest),
        page_tokens=page_tokens,
        prefill_tokens=min(budget, fillable),
        passes_in_flight=run.layout.pp,
        mean_response=lengths.response.moment(1),
        longest_response=lengths.response.max,
    )


def _has_reached_tail(model: ModelShard, run: Run, passes: int, unfinished: int) -> bool:
    """All replicas pause together. No clock has a say in when."""
    assert run.tail
    return passes % PASSES_BETWEEN_COUNTS == 0 and model.device.total(unfinished, model.groups.dp) <= run.tail.samples


def _draw(
    model: ModelShard, hidden: Tensor, planned: EngineStep, noise: NoisePrefixes | None, sampling: Sampling
) -> Tensor:
    draws = [(row, seat.index, len(seat.tokens)) for row, seat in planned.draws.items()]
    rows, sequences, positions = model.device.upload(np.array(draws, dtype=np.int32).T.copy())
    keys = None if noise is None else model.kernels.noise_keys(noise, sequences, positions)
    return sample(model.vocabulary(), hidden[:, 0].index_select(0, rows), keys, sampling)


def _accept(
    model: ModelShard, drawn: Tensor, finished: EngineStep, batcher: Scheduler, rollouts: list[Rollout]
) -> None:
    """Tell all stages what the last one drew. Reading that is where a pass waits for the device."""
    if last := model.layout.pp - 1:
        dist.broadcast(drawn, group=model.groups.pp, src=model.layout.device(last, *model.position[1:]))
    tokens, logprobs = drawn.tolist()
    for seat, logprob in zip(finished.draws.values(), logprobs, strict=True):
        rollouts[seat.index].logprobs.append(logprob)
    batcher.accept(finished, list(map(int, tokens)))
