"""Computes one stage's part in an engine step, kernel by kernel or by replaying a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, graph_sequences
from realplan.planner.spec.cache import SPARE_STATES
from realplan.runtime.generation.limits import Limits
from realplan.runtime.generation.scheduler import EngineStep
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.kv_cache import KvCache, Span, encoded_size
from realplan.runtime.model.state_cache import StateCache


@dataclass(frozen=True)
class _Memory:
    """Holds what a call allocates. A graph reads its step from `encoded`, and has its input and result in `hidden`."""

    cache: KvCache
    encoded: Tensor
    hidden: Tensor
    longest_tokens: int
    states: StateCache | None = None


class Decoder:
    """Computes engine steps, and keeps its graphs while the weights and the cache return to the same addresses."""

    _memory: _Memory

    def __init__(self, model: ModelShard) -> None:
        self.model = model
        # By their rows, and the most tokens in one span.
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self._recorded_for: object = None

    def allocate(self, limits: Limits, sequences: int, longest_tokens: int, draft_tokens: int = 0) -> None:
        """Take the KV cache, the recurrent states and the graphs' buffers for one call."""
        self._memory = self._new_memory(limits, sequences, longest_tokens, draft_tokens)
        if self.model.kernels.can_record:
            self._drop_stale_graphs()

    def release(self) -> None:
        del self._memory

    def copy_states(self, planned: EngineStep) -> None:
        """Make the copies that precede a step, which may have some even if it has no tokens."""
        if self._memory.states:
            self._memory.states.copy(planned.state_copies)

    def __call__(self, planned: EngineStep, received: Tensor | None, decoding: int) -> Tensor | None:
        """Compute an engine step, whose result holds until the next.

        `decoding` is the most tokens on any replica that shares our experts, or 0 if one of those prefills.
        """
        if decoding and self.model.kernels.can_record:
            self._replay(planned.spans, received, int(graph_sequences(decoding)), 1 + planned.draft_length)
            return self._memory.hidden[: planned.tokens] if planned.spans else None
        if not planned.spans:
            self._serve_experts()
            return None
        model, cache = self.model, self._memory.cache
        sizes = [(len(span.tokens), span.start + len(span.tokens)) for span in planned.spans]
        batch = cache.decode(model.device.upload(cache.encode(planned.spans, planned.tokens)), planned.tokens, sizes)
        copies = model.device.upload(np.array(planned.copies).T.copy()) if planned.copies else None
        if states := self._memory.states:
            states.prepare(planned.spans, len(planned.spans), model.device)
        hidden: Tensor = model(batch.tokens, model.cached_packing(cache, batch, copies, states), received)
        return hidden

    def _new_memory(self, limits: Limits, sequences: int, longest_tokens: int, draft_tokens: int) -> _Memory:
        model, rows = self.model, DECODE_BATCH_SEQUENCES if self.model.kernels.can_record else 0
        listed_pages = min(rows, sequences) * limits.pages_for(longest_tokens)
        encoded = torch.empty(encoded_size(rows, listed_pages), dtype=torch.int32, device=model.place)
        cache = model.new_cache(limits.pages, limits.page_tokens)
        states = model.new_states(limits.state_slots + SPARE_STATES, draft_tokens)
        return _Memory(cache, encoded, model.empty_hidden(rows).zero_(), longest_tokens, states)

    def _replay(self, spans: Sequence[Span], received: Tensor | None, rows: int, span_tokens: int) -> None:
        encoded = self._memory.cache.encode(spans, rows)
        self.model.device.upload(encoded, into=self._memory.encoded[: len(encoded)])
        if self._memory.states:
            self._memory.states.prepare(spans, rows, self.model.device)
        if received is not None:
            self._memory.hidden[: len(received)] = received
        if (shape := (rows, span_tokens)) in self._graphs:
            self._graphs[shape]()
        else:
            self._graphs[shape] = self._recorder.run_and_record(partial(self._decode_in_place, *shape))

    def _decode_in_place(self, rows: int, span_tokens: int) -> None:
        model, memory = self.model, self._memory
        sizes = [(span_tokens, memory.longest_tokens)] * -(-rows // span_tokens)
        batch = memory.cache.decode(memory.encoded, rows, sizes)
        received = None if model.pre_process else memory.hidden[:rows]
        with model.fixing_shapes():
            packing = model.cached_packing(memory.cache, batch, None, memory.states)
            memory.hidden[:rows] = model(batch.tokens, packing, received)

    def _serve_experts(self) -> None:
        """Pass a token that nothing reads, since other replicas need this one's experts even when it has no tokens."""
        model = self.model
        filler = torch.zeros(1, dtype=torch.long, device=model.place)
        model(filler, model.packing([1]), None if model.pre_process else model.empty_hidden(1).zero_())

    def _drop_stale_graphs(self) -> None:
        """Drop the graphs if their memory has moved.

        NCCL needs all ranks of a collective to record and to replay it together, so they drop theirs together.
        """
        model, memory = self.model, self._memory
        tensors = [memory.cache.store, memory.encoded, memory.hidden, *model.parameters()]
        if memory.states:
            tensors += memory.states.tensors
        needed = memory.longest_tokens, [(tensor.data_ptr(), tensor.shape) for tensor in tensors]
        has_moved = [int(needed != self._recorded_for)]
        for group in (model.groups.tp, model.groups.ep):
            has_moved = model.device.largest(has_moved, group)
        if any(has_moved):
            self._graphs, self._recorded_for, self._recorder = {}, needed, model.device.graph_recorder()
