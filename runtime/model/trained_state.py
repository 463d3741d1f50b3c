"""A rank's share of a trained model's state, as views that go by logical tensor."""

import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from realplan.planner.errors import RunError
from realplan.planner.program.sharding.shard_map import Piece, shard_map
from realplan.planner.spec.job import Training
from realplan.planner.spec.layout import overlap
from realplan.runtime.checkpoints.chunks import KINDS, Chunk, chunk_of, rectangles, repeated_pieces
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.model.optimizer import Optimizer

# For each chunk, a tensor of each of `KINDS`.
State = dict[Chunk, list[Tensor]]


class ResumableOptimizer(Optimizer):
    """Its state can be read and replaced, and it never applies a gradient that is not finite."""

    def __init__(
        self, model: ModelShard, training: Training, load_weights: Callable[[], None], updates: int = 0
    ) -> None:
        """The moments exist from the start, as if after `updates`, so the tensors that are offloaded never change."""
        super().__init__(model, training, load_weights)
        self._create_moments(updates)

    def step(self, learning_rate: float) -> float:
        """All ranks compute the same norm before the update, so all refuse together."""
        with megatron_compat.refusing_infinite_norm(self._optimizer):
            return super().step(learning_rate)

    def views(self, readable: Callable[[Tensor], Tensor] = lambda tensor: tensor, once: bool = False) -> State:
        """With `once`, the views of all ranks together cover each logical tensor exactly once."""
        model, views = self._model, {}
        skipped = repeated_pieces(model.shape, model.layout, model.device.index) if once else set()
        pieces: dict[Tensor, list[Piece]] = defaultdict(list)
        for piece in shard_map(model.shape, model.layout, model.device.index):
            pieces[model.get_parameter(piece.parameter)] += [] if piece in skipped else [piece]
        for parameter, flat, tensors in megatron_compat.optimizer_shares(self._optimizer, KINDS[1:]):
            tensors = [readable(tensor.detach()) for tensor in tensors]
            for run, box in rectangles(flat, parameter.shape):
                blocks = [t[run.start - flat.start : run.stop - flat.start].view(*map(len, box)) for t in tensors]
                for piece in pieces[parameter]:
                    if all(common := tuple(map(overlap, box, piece.local_box))):
                        place = Chunk(piece.parameter, box).slices_of(common)
                        views[chunk_of(piece, common)] = [block[place] for block in blocks]
        return views

    def _create_moments(self, updates: int) -> None:
        for part in megatron_compat.optimizer_parts(self._optimizer):
            for group in part.optimizer.param_groups:
                is_torchs = isinstance(part.optimizer, torch.optim.AdamW)
                if not is_torchs:  # Transformer Engine and Apex count by group.
                    group["step"] = updates
                for master in group["params"]:
                    state = part.optimizer.state[master] = {kind: torch.zeros_like(master) for kind in KINDS[1:]}
                    if is_torchs:
                        state["step"] = torch.tensor(float(updates), device=master.device)

    @torch.no_grad()
    def spread_masters(self) -> None:
        """Make every replica's weights from the masters, as the end of an update does."""
        megatron_compat.copy_masters_to_weights(self._optimizer)
        self._wrapped.start_param_sync(force_sync=True)


def state_to_save(held: ModelCopy) -> State:
    """What is offloaded is read where it is, so saving takes no device memory."""
    assert isinstance(held.optimizer, ResumableOptimizer)
    return held.optimizer.views(held.readable, once=True)


def check_finite(tensor: Tensor, name: object) -> None:
    """A finite gradient can still overflow an update. The extremes show it without a temporary."""
    if not all(map(math.isfinite, torch.aminmax(tensor.detach()))):
        raise RunError(f"{name} is not finite, so nothing was saved; lower the learning rate")


def on_host(chunk: Chunk, tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) for tensor in tensors]
    for kind, copy in zip(KINDS, copies, strict=True):
        check_finite(copy, f"the {kind} of {chunk.weight}")
    return copies
