"""Says what to measure: for each model, kind of layer and TP degree, series of points around the job's lengths."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Literal

from realplan.planner.cost.calls.option_costs import LARGEST_USEFUL_TOKENS
from realplan.planner.cost.layers.roofline import Roofline
from realplan.planner.cost.model import roofline_of
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES, most_verified_tokens
from realplan.planner.spec.job import Job
from realplan.planner.spec.stages import kinds_of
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
_BLOCK_ACTIVITIES = ("train_block", "prefill", "decode")

_SHORTEST_CONTEXT = 8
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
    def kind(self) -> LayerKind | None:
        """Return the kind of layer that the readings hold for, or None if they hold for the whole model."""
        return self.roofline.kind if self.activity in _BLOCK_ACTIVITIES else None

    @property
    def stand_in(self) -> Shape:
        """Return a model for one device whose blocks, or else whose ends, are the TP rank's.

        The rest of it is negligible.
        """
        shape = self.roofline.shape
        if self.activity in ("train_ends", "sample"):
            sizes = {"layers": 1, "heads": 1, "kv_heads": 1, "ffn": 8, "vocab": shape.local_vocab(self.roofline.tp)}
        else:
            sizes = {"layers": _blocks(self.roofline), "vocab": 8} | _block_sizes(self.roofline)
        plain = dict.fromkeys(("experts", "recurrence", "layer_pattern", "sliding_window"))
        return shape.model_copy(update=plain | sizes | {"tied_embeddings": True, "scalar_head": False})


def bodies_of(job: Job) -> list[Shape]:
    """Return one shape for the models that differ only in their heads, and that one with a vocabulary head."""
    shapes = (job.models.model(role).shape for role in job.shapes)
    return list({shape.with_scalar_head(): shape for shape in shapes}.values())


def series_of(job: Job, shape: Shape, tp: int) -> Iterator[Series]:
    """Yield all series of one TP degree. Those with the same stand-in follow one another, so that it is built once."""
    roofline, longest = roofline_of(job, shape, tp), job.lengths.longest
    sequences = max(call.sequences for call in job.dataflow.calls)
    most_tokens = max(longest, min(sequences * longest, LARGEST_USEFUL_TOKENS))
    # With drafts, an engine step has more tokens than sequences.
    batches = ladder(1, min(max(sequences, most_verified_tokens(job.cluster.is_cpu)), DECODE_BATCH_SEQUENCES), 2)
    contexts = sorted({max(_SHORTEST_CONTEXT, longest // share) for share in (16, 4, 1)})
    yield Series(roofline, "update", 1, (_blocks(roofline) * roofline.block_parameters,))
    for kind, context in product(kinds_of(shape), contexts):
        block = replace(roofline, kind=kind)
        tokens = tuple(context * count for count in ladder(1, min(sequences, most_tokens // context), 4))
        yield Series(block, "train_block", context, tokens)
        prefilled = tuple(size for size in tokens if size <= context * DECODE_BATCH_SEQUENCES)
        yield Series(block, "prefill", context, prefilled)
        yield Series(block, "decode", context, batches)
    yield Series(roofline, "train_ends", 1, ladder(_SHORTEST_CONTEXT, most_tokens, 4))
    yield Series(roofline, "sample", 1, batches)


def _block_sizes(roofline: Roofline) -> dict[str, Any]:
    """Return the keys of a shape in which every layer is this TP rank's share of this kind."""
    shape, kind, tp = roofline.shape, roofline.kind, roofline.tp
    sizes: dict[str, Any] = {"heads": shape.heads // tp, "kv_heads": shape.local_kv_heads(tp), "ffn": shape.ffn // tp}
    if kind.mixer == "windowed":
        sizes |= {"sliding_window": shape.sliding_window, "full_attention_layers": ()}
    if kind.is_recurrent and (recurrence := shape.recurrence):
        heads = {"key_heads": recurrence.key_heads // tp, "value_heads": recurrence.value_heads // tp}
        sizes |= {"recurrence": recurrence.model_copy(update=heads), "layer_pattern": "R"}
    if experts := roofline.block.experts:
        widths = {"ffn": experts.ffn // tp, "shared_ffn": (experts.shared_ffn or experts.ffn) // tp}
        sizes["experts"] = experts.model_copy(update=widths | {"dense_layers": 0})
    return sizes


def _blocks(roofline: Roofline) -> int:
    wanted = -(-_BEYOND_CACHES_BYTES // (roofline.block_parameters * roofline.value_bytes))
    return max(1, min(wanted, _MOST_BLOCKS, roofline.shape.layers // 2))


def ladder(first: int, last: int, factor: int) -> tuple[int, ...]:
    rungs = [first]
    while rungs[-1] < last:
        rungs.append(min(rungs[-1] * factor, last))
    return tuple(rungs)
