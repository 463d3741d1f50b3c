"""Generates with vLLM. Each rank of a replica has a scheduler of its own, and all decide alike."""

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind

from realplan.planner.program.instructions import Run
from realplan.planner.spec.job import Job
from realplan.runtime.data.stops import StopStrings
from realplan.runtime.generation.engine import Rollout
from realplan.runtime.generation.sampling import noise_prefixes
from realplan.runtime.model.weights import Shard
from realplan.runtime.samples.draft_counts import DraftCounts
from realplan.runtime.vllm.sampling import SEQUENCE
from realplan.runtime.vllm.shard import VllmShard


class VllmEngine:
    """Implements `GenerationEngine`. Each turn of a rollout is a request, which finds earlier ones in the cache."""

    def __init__(
        self,
        run: Run,
        job: Job,
        stop_tokens: Collection[int],
        shard: VllmShard,
        stop_strings: StopStrings | None = None,
    ) -> None:
        self._call, self._job, self._shard = run.call, job, shard
        self._stop_tokens, self._stop_strings = stop_tokens, stop_strings
        self._request_ids = map(str, count())
        self._running: dict[str, Rollout] = {}
        self._stopped: list[Rollout] = []
        # Each sample's row of the noise prefixes, by its id.
        self._rows: dict[int, int] = {}
        self._is_greedy = False

    @property
    def unfinished(self) -> int:
        return len(self._running)

    @property
    def draft_counts(self) -> DraftCounts:
        return self._shard.drafts.counts

    def take_weights(self, model: Shard) -> None:
        assert model is self._shard, "vLLM generates only with its own parameters"
        self._shard.finish_update()

    def wake(self, sequences: int, greedy: bool = False) -> None:
        self._is_greedy = greedy or self._call.greedy
        self._shard.drafts.counts = DraftCounts()
        self._shard.wake_cache()

    def add(self, rollouts: Sequence[Rollout]) -> None:
        self._rows = {rollout.sample.id: row for row, rollout in enumerate(rollouts)}
        if not self._is_greedy:
            keys = [rollout.sample.noise_key for rollout in rollouts]
            self._shard.sampler.noise = noise_prefixes(
                self._shard.device, self._job.training.seed, self._call.name, keys
            )
        for rollout in rollouts:
            self.resume(rollout)

    def resume(self, rollout: Rollout) -> None:
        request, longest = next(self._request_ids), self._job.lengths.response.max
        parameters = SamplingParams(
            temperature=0,
            logprobs=0,
            max_tokens=min(rollout.limit or longest, longest) - len(rollout.response),
            ignore_eos=True,
            stop_token_ids=list(self._stop_tokens),
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={SEQUENCE: self._rows[rollout.sample.id]},
        )
        self._shard.engine.add_request(request, tokens_input(list(rollout.tokens)), parameters)
        self._running[request] = rollout

    def step(self) -> bool:
        if not self._running:
            return False
        for result in self._shard.engine.step():
            if self._extend(self._running[result.request_id], result.outputs[0]):
                self._shard.engine.abort_request([result.request_id])
            elif not result.finished:
                continue
            self._stopped.append(self._running.pop(result.request_id))
        return True

    def take_stopped(self) -> list[Rollout]:
        stopped, self._stopped = self._stopped, []
        return stopped

    def release(self, rollout: Rollout) -> None:
        """Do nothing: vLLM takes the pages of a stopped rollout when it needs them."""

    def pause(self) -> list[Rollout]:
        paused, self._running = self._running, {}
        self._shard.engine.abort_request(list(paused))
        return list(paused.values())

    def sleep(self) -> None:
        self._stopped, self._shard.sampler.noise = [], None
        # Requests are left only by a step that raised, and another would hide its error.
        if not self._running:
            self._shard.free_cache()

    def _extend(self, rollout: Rollout, drawn: Any) -> bool:
        """Give a rollout its new tokens, up to one that completes a stop string. Say whether one did."""
        for token, logprobs in zip(drawn.token_ids, drawn.logprobs, strict=True):
            rollout.tokens.append(token)
            rollout.logprobs.append(logprobs[token].logprob)
            if self._stop_strings and self._stop_strings.end(rollout.tokens, rollout.turn_start):
                return True
        return False
