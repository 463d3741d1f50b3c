"""Gives a rank's share of a trained model's state, as views of the optimizer's tensors by logical chunk."""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from realplan.planner.program.sharding.shard_map import Piece, shard_map
from realplan.planner.spec.layout import overlap
from realplan.runtime.checkpoints.chunks import Chunk, chunk_of, rectangles, repeated_pieces
from realplan.runtime.checkpoints.storage import State
from realplan.runtime.model.model_copy import ModelCopy
from realplan.runtime.model.optimizer import Optimizer


def state_views(
    optimizer: Optimizer, readable: Callable[[Tensor], Tensor] = lambda tensor: tensor, once: bool = False
) -> State:
    """Return views of the masters and moments that this rank updates.

    With `once`, the views of all ranks together cover each logical tensor exactly once.
    """
    model, views = optimizer.model, {}
    skipped = repeated_pieces(model.shape, model.layout, model.device.index) if once else set()
    pieces: dict[Tensor, list[Piece]] = defaultdict(list)
    for piece in shard_map(model.shape, model.layout, model.device.index):
        if piece not in skipped:
            pieces[model.get_parameter(piece.parameter)].append(piece)
    for parameter, flat, tensors in optimizer.shards():
        tensors = [readable(tensor.detach()) for tensor in tensors]
        for span, box in rectangles(flat, parameter.shape):
            blocks = [t[span.start - flat.start : span.stop - flat.start].view(*map(len, box)) for t in tensors]
            for piece in pieces[parameter]:
                if all(common := tuple(map(overlap, box, piece.local_box))):
                    place = Chunk(piece.parameter, box).slices_of(common)
                    views[chunk_of(piece, common)] = [block[place] for block in blocks]
    return views


def state_to_save(copy: ModelCopy) -> State:
    """Return this rank's part of a checkpoint. What is offloaded is read in place, so saving takes no device memory."""
    assert copy.optimizer
    return state_views(copy.optimizer, copy.readable, once=True)
