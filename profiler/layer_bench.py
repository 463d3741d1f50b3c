"""Times the runtime's layers on one device, each activity at one size."""

from array import array
from collections import deque
from contextlib import nullcontext
from functools import partial
from itertools import chain, cycle

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.models.shape import Shape
from realplan.planner.program.limits import kv_page_tokens
from realplan.planner.spec.call_entry import PARTS
from realplan.planner.spec.job import Sampling
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.planner.spec.training import Training
from realplan.profiler.timing import Stopwatch
from realplan.runtime.data.numerics import Numerics
from realplan.runtime.device.device import Device
from realplan.runtime.device.graphs import Work
from realplan.runtime.generation.sampling import sample
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.attention import Packing
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.kv_cache import Span
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.model.optimizer import Optimizer

Readings = dict[LayerQuantity, float]


class Bench:
    """Times a small model's layers.

    Its public methods are named after the activities, and take a size and a context.
    """

    def __init__(self, shape: Shape, dtype: torch.dtype, device: Device, groups: ProcessGroupCollection) -> None:
        layout = Layout(range(device.index, device.index + 1), 1, (shape.layers,))
        self.shape, self._device = shape, device
        self._model = ModelShard(shape, Numerics.of(shape), layout, groups, device, dtype)
        self._optimizer = Optimizer(self._model, Training(), self._randomise, updates=None)
        self._blocks = cycle(self._model.decoder.layers)
        self._watch = Stopwatch[LayerQuantity](device)
        megatron_compat.apply_options(self._model, Options())

    def close(self) -> None:
        ModelCopy(self._model, self._device, self._optimizer).release(PARTS, write_back=False)

    def train_block(self, tokens: int, context: int) -> Readings:
        """Time a block in training.

        A block's backward pass comes after the others' forward passes, which push its tensors out of the caches.
        """
        packing, hidden = self._model.packing([context] * (tokens // context)), self._hidden(tokens)
        waiting: deque[Tensor] = deque()

        def forward() -> None:
            waiting.append(_through(next(self._blocks), hidden.detach().requires_grad_(), packing))

        def work() -> None:
            with self._watch.lap("block_forward_s"):
                forward()
            with self._watch.lap("block_backward_s"):
                waiting.popleft().backward(hidden)

        for _ in range(self.shape.layers - 1):
            forward()
        return self._watch.medians(work) | {"block_activation_bytes": self._kept_bytes(hidden, packing)}

    def prefill(self, tokens: int, context: int) -> Readings:
        return self._inference("block_prefill_s", tokens // context, context, fed=context)

    def decode(self, batch: int, context: int) -> Readings:
        return self._inference("block_decode_s", batch, context, fed=1)

    def update(self, parameters: int, context: int) -> Readings:
        def work() -> None:
            for gradients in self._optimizer.gradients():
                gradients.fill_(1e-3)
            with self._watch.lap("optimizer_step_s"):
                self._optimizer.reduce_gradients(1)
                self._optimizer.step(1e-6)

        return self._watch.medians(work)

    def train_ends(self, tokens: int, context: int) -> Readings:
        """Time the embedding and the head in training.

        The embedding's time includes all else that a pass does once: positions, and the last norm.
        """
        model, hidden = self._model, self._hidden(tokens)
        ids = torch.randint(self.shape.vocab, (tokens,), device=model.place)

        def work() -> None:
            with self._watch.lap("embedding_forward_s"):
                model.packing([tokens])
                embedded = model.decoder.final_layernorm(model.embed(ids))
            with self._watch.lap("embedding_backward_s"):
                embedded.backward(hidden)
            with self._watch.lap("head_forward_s"):
                logprobs, _ = model.vocabulary().logprobs(hidden[:, 0].requires_grad_(), ids, 1.0)
            with self._watch.lap("head_backward_s"):
                logprobs.sum().backward()

        return self._watch.medians(work)

    @torch.no_grad()
    def sample(self, batch: int, context: int) -> Readings:
        rows, keys = self._hidden(batch)[:, 0], torch.arange(batch, device=self._model.place)

        def work() -> None:
            with self._watch.lap("head_sample_s"):
                sample(self._model.vocabulary(), rows, keys, Sampling()).tolist()

        return self._watch.medians(work)

    @torch.no_grad()
    def _inference(self, quantity: LayerQuantity, sequences: int, context: int, fed: int) -> Readings:
        """Time a block in generation.

        Each sequence holds `context` tokens, of which the pass computes the last `fed`.
        """
        page_tokens = kv_page_tokens(self._device.is_cpu)
        pages = -(-context // page_tokens)
        cache = self._model.new_cache(sequences * pages, page_tokens)
        tables = (array("i", range(n * pages, (n + 1) * pages)) for n in range(sequences))
        spans = [Span([0] * fed, context - fed, table, slot) for slot, table in enumerate(tables)]
        encoded = self._device.upload(cache.encode(spans, sequences * fed))
        batch = cache.decode(encoded, sequences * fed, [(fed, context)] * sequences)
        if states := self._model.new_states(sequences, draft_tokens=0):
            states.prepare(spans, sequences, self._device)
        packing, hidden = self._model.cached_packing(cache, batch, None, states), self._hidden(sequences * fed)
        is_recorded = fed == 1 and self._model.kernels.can_record

        def compute(block: torch.nn.Module) -> None:
            with self._model.fixing_shapes() if is_recorded else nullcontext():
                _through(block, hidden, packing)

        blocks: list[Work] = [partial(compute, block) for block in self._model.decoder.layers]
        if is_recorded:
            blocks = list(map(self._device.graph_recorder().run_and_record, blocks))
        turns = cycle(blocks)

        def work() -> None:
            with self._watch.lap(quantity):
                next(turns)()

        return self._watch.medians(work)

    def _hidden(self, tokens: int) -> Tensor:
        return self._model.empty_hidden(tokens).normal_()

    def _kept_bytes(self, hidden: Tensor, packing: Packing) -> int:
        """Return what autograd keeps of one block, less the weights and what all blocks share."""
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            _through(next(self._blocks), hidden.detach().requires_grad_(), packing)
        for shared in (*self._model.parameters(), *chain(*packing.rotations)):
            sizes.pop(shared.untyped_storage().data_ptr(), None)
        return sum(sizes.values())

    def _randomise(self) -> None:
        for parameter in self._model.parameters():
            parameter.data.uniform_(-0.03, 0.03)


def _through(block: torch.nn.Module, hidden: Tensor, packing: Packing) -> Tensor:
    result: Tensor = block(hidden_states=hidden, attention_mask=None, packed_seq_params=packing)[0]
    return result
