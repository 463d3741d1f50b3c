"""Holds the rules of Megatron Core itself, which hold under every framework that trains with it."""

from collections.abc import Sequence

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.models.shape import Shape


def check_virtual_stages(
    config: Config, notes: Notes, key: str, stage_layers: Sequence[int], counted_ends: Sequence[bool] = (False, False)
) -> None:
    """Check the number of chunks in a stage. `counted_ends` says if the embedding and the loss count as layers."""
    if (chunks := config.optional(key) or 1) == 1:
        return
    notes.require(len(stage_layers) > 1, f"{config.name(key)} {chunks} needs more than one pipeline stage")
    depths = list(stage_layers)
    depths[0] += counted_ends[0]
    depths[-1] += counted_ends[1]
    if uneven := next((depth for depth in depths if depth % chunks), None):
        notes.require(False, f"{config.name(key)} {chunks} does not divide a pipeline stage's {uneven} layers")


def check_sequence_parallel(config: Config, notes: Notes, key: str, shape: Shape, tp: int) -> None:
    notes.require(
        config.flag(key) or tp == 1 or not shape.experts,
        f"Megatron trains a mixture of experts with tensor parallelism only if {config.name(key)} is on",
    )


def note_incomplete_recompute(config: Config, notes: Notes, method_key: str, layers_key: str) -> None:
    """Remark on full recomputation without its other settings, which a bridge or a model's provider may fill in."""
    if not (config.get(method_key) and config.get(layers_key)):
        notes.assume(
            f"Megatron refuses full recomputation without {config.name(method_key)} and {config.name(layers_key)}. "
            "They are taken as uniform and 1."
        )
