"""Says what to measure: for each model and TP degree, series of points around the job's lengths."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from realplan.planner.cost.calls.option_costs import LARGEST_USEFUL_TOKENS
from realplan.planner.cost.layers.roofline import Roofline
from realplan.planner.cost.model import as_profiled, roofline_of
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.models.shape import Shape
from realplan.planner.program.limits import most_verified_tokens
from realplan.planner.spec.job import Job
from realplan.planner.units import MIB

Activity = Literal["train_block", "prefill", "decode", "update", "train_ends", "sample"]

# What each activity yields, with the quantity that takes longest first.
QUANTITIES: dict[Activity, tuple[LayerQuantity, ...]] = {
    "train_block": ("block_backward_s", "block_forward_s", "block_activation_bytes"),
    "prefill": ("block_prefill_s",),
    "decode": ("block_decode_s",),
    "update": ("optimizer_step_s",),
    "train_ends": ("head_backward_s", "head_forward_s", "embedding_forward_s", "embedding_backward_s"),
    "sample": ("head_sample_s",),
}

_SHORTEST_CONTEXT = 8
_LARGEST_BATCH = 1024
# A few blocks take turns, so that each finds its weights outside the caches, as in a whole model.
_BEYOND_CACHES_BYTES = 128 * MIB
_MOST_BLOCKS = 8


@dataclass(frozen=True)
class Series:
    """Describes one activity of one TP rank at one context, over rising sizes."""

    roofline: Roofline
    activity: Activity
    context: int
    sizes: tuple[int, ...]

    @property
    def stand_in(self) -> Shape:
        """Return a model for one device whose blocks, or else whose ends, are the TP rank's.

        The rest of it is negligible.
        """
        shape, tp = self.roofline.shape, self.roofline.tp
        experts = None
        if self.activity in ("train_ends", "sample"):
            sizes = {"layers": 1, "heads": 1, "kv_heads": 1, "ffn": 8, "vocab": shape.local_vocab(tp)}
        else:
            sizes = {"heads": shape.heads // tp, "kv_heads": shape.local_kv_heads(tp), "ffn": shape.ffn // tp}
            sizes |= {"layers": _blocks(self.roofline), "vocab": 8}
            experts = shape.experts and shape.experts.model_copy(update={"ffn": shape.experts.ffn // tp})
        return shape.model_copy(update={**sizes, "experts": experts, "tied_embeddings": True, "scalar_head": False})


def bodies_of(job: Job) -> list[Shape]:
    """Return one shape for the models that differ only in their heads, and that one with a vocabulary head."""
    shapes = (as_profiled(job.models.model(role).shape) for role in job.shapes)
    return list({shape.with_scalar_head(): shape for shape in shapes}.values())


def series_of(job: Job, shape: Shape, tp: int) -> Iterator[Series]:
    roofline, longest = roofline_of(job, shape, tp), job.lengths.longest
    sequences = max(call.sequences for call in job.dataflow.calls)
    most_tokens = max(longest, min(sequences * longest, LARGEST_USEFUL_TOKENS))
    # With drafts, an engine step has more tokens than sequences.
    batches = _ladder(1, min(max(sequences, most_verified_tokens(job.cluster.is_cpu)), _LARGEST_BATCH), 2)
    contexts = sorted({max(_SHORTEST_CONTEXT, longest // share) for share in (16, 4, 1)})
    for context in contexts:
        tokens = tuple(context * count for count in _ladder(1, min(sequences, most_tokens // context), 4))
        yield Series(roofline, "train_block", context, tokens)
        yield Series(roofline, "prefill", context, tokens)
        yield Series(roofline, "decode", context, batches)
    yield Series(roofline, "update", 1, (_blocks(roofline) * roofline.block_parameters,))
    yield Series(roofline, "train_ends", 1, _ladder(_SHORTEST_CONTEXT, most_tokens, 4))
    yield Series(roofline, "sample", 1, batches)


def _blocks(roofline: Roofline) -> int:
    wanted = -(-_BEYOND_CACHES_BYTES // (roofline.block_parameters * roofline.value_bytes))
    return max(1, min(wanted, _MOST_BLOCKS, roofline.shape.layers // 2))


def _ladder(first: int, last: int, factor: int) -> tuple[int, ...]:
    rungs = [first]
    while rungs[-1] < last:
        rungs.append(min(rungs[-1] * factor, last))
    return tuple(rungs)
