"""Reads and checks the settings of Megatron Core itself, which mean the same under every framework."""

from collections.abc import Sequence

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.models.shape import Shape
from realplan.planner.spec.call_entry import CallEntry, Recompute
from realplan.planner.spec.job import Job


def stage_layers(
    layers: int, pp: int, ends: Sequence[int | None], counted_ends: Sequence[bool], has_layout: bool
) -> tuple[int, ...]:
    """Return the layers of each pipeline stage, or raise a ValueError where Megatron would.

    `ends` are the depths that the first and the last stage are given, and `counted_ends` says if the embedding and the
    loss each take the place of a layer. Stages that are laid out by hand are priced as even ones.
    """
    if has_layout:
        return tuple(layers // pp + (stage < layers % pp) for stage in range(pp))
    if any(counted_ends):
        depth = _stages_between(layers + sum(counted_ends), pp, None, None)[0]
        ends = [depth - is_counted for is_counted in counted_ends]
    return _stages_between(layers, pp, *ends)


def _stages_between(layers: int, pp: int, first: int | None, last: int | None) -> tuple[int, ...]:
    """Return stages that are equally deep, but for a first and a last that are given."""
    if pp == 1:
        return (layers,)
    before, after = ([end] if end else [] for end in (first, last))
    middle, rest = pp - len(before + after), layers - sum(before + after)
    if rest < middle or (rest % middle if middle else rest):
        raise ValueError(f"{rest} layers do not divide among {middle} pipeline stages; set the first and last stages")
    return (*before, *[rest // max(1, middle)] * middle, *after)


def stage_ends(stages: tuple[int, ...]) -> tuple[int | None, int | None]:
    return (stages[0], stages[-1]) if len(set(stages)) > 1 else (None, None)


def read_recompute(config: Config, notes: Notes, prefix: str) -> Recompute:
    """Return what is recomputed. `prefix` is what stands before `granularity` and `method` in the keys."""
    granularity, method = config.text(f"{prefix}granularity"), f"{prefix}method"
    if granularity == "full" and config.text(method) == "block":
        notes.unmodelled[f"recomputing only some layers ({config.name(method)})"] = "more memory"
    return "full" if granularity == "full" else "selective" if granularity == "selective" else "none"


def note_partial_offload(config: Config, notes: Notes, key: str) -> None:
    """Note that an optimizer is only partly offloaded, though it is priced as wholly on the host."""
    if config.number(key) < 1:
        notes.unmodelled[f"an optimizer that is not all on the host ({config.name(key)} is not 1)"] = "memory"


def check_experts(job: Job, layout: CallEntry) -> None:
    assert layout.devices
    if job.shapes["actor"].experts and layout.engine == "megatron":
        ep, expert_tp, pp = layout.ep or 1, section_of(job).expert_tp or layout.tp or 1, layout.stages or 1
        if len(layout.devices) % (ep * expert_tp * pp):
            raise ValueError(f"expert TP {expert_tp} x EP {ep} x PP {pp} does not divide {len(layout.devices)} GPUs")


def check_virtual_stages(
    config: Config, notes: Notes, key: str, stages: Sequence[int], counted_ends: Sequence[bool]
) -> None:
    """Check the number of chunks in a stage. `counted_ends` says if the embedding and the loss count as layers."""
    if (chunks := config.optional(key) or 1) == 1:
        return
    notes.require(len(stages) > 1, f"{config.name(key)} {chunks} needs more than one pipeline stage")
    depths = list(stages)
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
