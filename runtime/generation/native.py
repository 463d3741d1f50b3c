"""Generates with realplan's kernels. Stages move together: each computes another engine step, and then hands it on."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.instructions import Run
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, kv_page_tokens
from realplan.planner.spec.job import Job
from realplan.planner.units import GIB
from realplan.runtime.data.stops import StopStrings
from realplan.runtime.generation.decoder import Decoder
from realplan.runtime.generation.drafter import Drafter, SuffixDrafter
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.history import ResponseHistory
from realplan.runtime.generation.limits import Limits, prefill_budget
from realplan.runtime.generation.sampling import noise_prefixes, sample
from realplan.runtime.generation.scheduler import EngineStep, Scheduler
from realplan.runtime.generation.speculation import Speculator
from realplan.runtime.kernels.interface import NoisePrefixes
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.passes.executor import send_and_receive
from realplan.runtime.samples.draft_counts import DraftCounts


class NativeEngine:
    """Implements `GenerationEngine` on a copy of the weights in place, and so keeps no weights itself.

    It speculates if the run has `draft_tokens`. Without a `drafter`, it drafts from what this replica has generated.
    """

    _scheduler: Scheduler
    _is_greedy: bool

    def __init__(
        self,
        run: Run,
        job: Job,
        stop_tokens: Collection[int],
        decoder: Decoder,
        stop_strings: StopStrings | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self._run, self._job, self._decoder = run, job, decoder
        self._stop_tokens, self._stop_strings = stop_tokens, stop_strings
        self._rollouts: list[Rollout] = []
        # Each rollout's place in that list, by its sample's id.
        self._indices: dict[int, int] = {}
        self._noise: NoisePrefixes | None = None
        # The engine step at each stage, and this stage's input for the next.
        self._at_stage: deque[EngineStep] = deque(maxlen=run.layout.pp)
        self._received: Tensor | None = None
        self._most_sequences = 0
        self._speculator: Speculator | None = None
        if tokens := run.options.draft_tokens:
            drafter = drafter or SuffixDrafter(ResponseHistory())
            self._speculator = Speculator(drafter, tokens, decoder.model.device.is_cpu)

    @property
    def unfinished(self) -> int:
        return self._scheduler.unfinished

    @property
    def draft_counts(self) -> DraftCounts:
        return self._speculator.counts if self._speculator else DraftCounts()

    def take_weights(self, model: ModelShard) -> None:
        """Keep the decoder and its graphs, if this is the copy that it has, refilled in place."""
        if model is not self._decoder.model:
            self._decoder = Decoder(model)

    def wake(self, sequences: int, greedy: bool = False) -> None:
        self._is_greedy = greedy or self._run.call.greedy
        if self._decoder.model.kernels.can_record:
            # Each round and each tail has another number of sequences, and memory of another size ends the graphs.
            sequences = self._most_sequences = max(sequences, self._most_sequences)
        limits = _limits(self._decoder.model, self._run, self._job, sequences)
        self._scheduler = Scheduler(self._stop_tokens, limits, self._stop_strings, parks=bool(self._job.environment))
        self._at_stage.extend([EngineStep()] * self._run.layout.pp)
        self._decoder.allocate(limits, sequences, self._job.lengths.longest, self._run.options.draft_tokens)
        if self._speculator:
            self._speculator.counts = DraftCounts()

    def add(self, rollouts: Sequence[Rollout]) -> None:
        for rollout in rollouts:
            index = self._indices[rollout.sample.id] = len(self._rollouts)
            self._scheduler.add(index, rollout.tokens, rollout.sample.prompt_tokens, rollout.limit, rollout.turn_start)
            self._rollouts.append(rollout)
        if self._speculator:
            self._speculator.drafter.add(rollouts)
        if not self._is_greedy:
            keys = [rollout.sample.noise_key for rollout in self._rollouts]
            self._noise = noise_prefixes(self._decoder.model.device, self._job.training.seed, self._run.call.name, keys)

    @torch.no_grad()
    def step(self) -> bool:
        model, at_stage = self._decoder.model, self._at_stage
        stage, last = model.position.stage, model.layout.pp - 1
        at_stage.appendleft(self._scheduler.schedule())
        if self._speculator:
            self._speculator.propose(at_stage[0], self._scheduler, self._rollouts)
        here, leaving = at_stage[stage], at_stage[last]
        # Replicas that share experts take every step together, and in the same way.
        state = [self.unfinished, here.tokens, here.prefill_tokens, here.draft_length]
        unfinished, tokens, prefill_tokens, draft_length = model.device.largest(state, model.groups.ep)
        if not unfinished:
            return False
        if draft_length != here.draft_length:
            here = replace(here, draft_length=draft_length)
        self._decoder.copy_states(here)
        hidden = self._decoder(here, self._received, decoding=0 if prefill_tokens else tokens) if tokens else None
        if stage == last and hidden is not None and leaving.draws:
            drawn = self._draw(hidden, leaving)
        else:
            drawn = torch.empty(2, len(leaving.draws), device=model.place)
        self._received = model.empty_hidden(at_stage[stage - 1].tokens) if stage and at_stage[stage - 1].spans else None
        send_and_receive(model, hidden if stage < last else None, stage + 1, self._received, stage - 1)
        del hidden
        if leaving.draws:
            self._accept(drawn, leaving)
        return True

    def take_stopped(self) -> list[Rollout]:
        return [self._rollouts[index] for index in self._scheduler.take_parked()]

    def resume(self, rollout: Rollout) -> None:
        self._scheduler.resume(self._indices[rollout.sample.id])

    def release(self, rollout: Rollout) -> None:
        self._scheduler.release(self._indices[rollout.sample.id])

    def pause(self) -> list[Rollout]:
        self._at_stage.extend([EngineStep()] * self._run.layout.pp)
        self._received = None
        return [self._rollouts[index] for index in self._scheduler.remove_all()]

    def sleep(self) -> None:
        self._rollouts, self._indices, self._noise, self._received = [], {}, None, None
        self._decoder.release()
        if self._speculator:
            self._speculator.drafter.finish()

    def _draw(self, hidden: Tensor, planned: EngineStep) -> Tensor:
        model = self._decoder.model
        draws = list(planned.draws), [sequence.index for sequence in planned.draws.values()], planned.positions
        rows, sequences, positions = model.device.upload(np.array(draws, dtype=np.int32))
        keys = None if self._noise is None else model.kernels.noise_keys(self._noise, sequences, positions)
        return sample(model.vocabulary(), hidden[:, 0].index_select(0, rows), keys, self._job.sampling)

    def _accept(self, drawn: Tensor, finished: EngineStep) -> None:
        """Tell all stages what the last one drew. Reading that is where a step waits for the device."""
        model = self._decoder.model
        if last := model.layout.pp - 1:
            dist.broadcast(drawn, group=model.groups.pp, src=model.layout.peer_at_stage(model.device.index, last))
        tokens, logprobs = drawn.tolist()
        kept = self._scheduler.accept(finished, list(map(int, tokens)))
        for (row, sequence), logprob in zip(finished.draws.items(), logprobs, strict=True):
            if row in kept:
                self._rollouts[sequence.index].logprobs.append(logprob)
        if self._speculator:
            self._speculator.observe(finished, kept)


def _limits(model: ModelShard, run: Run, job: Job, sequences: int) -> Limits:
    """Return the scheduler's limits. The fullest stages set the pages and slots for all, so that they decide alike."""
    options, lengths, page_tokens = run.options, job.lengths, kv_page_tokens(model.device.is_cpu)
    sizes = job.cache_sizes(run.call.model, run.layout.tp, run.layout.stage_layers).with_drafts(options.draft_tokens)
    longest = -(-lengths.longest // page_tokens) * page_tokens
    slots, tokens = sizes.split((options.kv_cache_gib or 0) * GIB, sequences, job.usual_cached_tokens, longest)
    # Memory is planned for no more prefill than the replica's prompts can fill, though preempted responses could.
    prompts = -(-sequences * job.batch.prompts // run.call.sequences)
    has_responses = run.resumes or job.training.partial_rollout_tokens or job.environment
    fillable = sequences * lengths.longest if has_responses else prompts * lengths.prompt.max
    return Limits(
        pages=tokens // page_tokens,
        page_tokens=page_tokens,
        prefill_tokens=min(prefill_budget(options, lengths), fillable),
        steps_in_flight=run.layout.pp,
        mean_response=lengths.response.moment(1),
        longest_response=lengths.response.max,
        state_slots=min(slots, DECODE_BATCH_SEQUENCES * run.layout.pp) if sizes.state_bytes else 0,
    )
