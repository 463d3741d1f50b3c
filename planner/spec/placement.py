"""Defines a call's layout and options with nothing left out, and the layout that an entry describes."""

from dataclasses import dataclass, replace

from realplan.planner.spec.call_entry import CallEntry, Part, Recompute, Tail
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.stages import balanced
from realplan.planner.spec.vllm_rules import vllm_obstacle


@dataclass(frozen=True)
class Options:
    """Holds the choices inside one call, which affect no other call's memory."""

    micro_batch_tokens: int | None = None
    micro_batch_sequences: int | None = None
    recompute: Recompute = "none"
    sequence_parallel: bool = False
    kv_cache_gib: float | None = None
    fused_memory_factor: float | None = None
    draft_tokens: int = 0


@dataclass(frozen=True)
class Placement:
    layout: Layout
    options: Options = Options()
    offload: tuple[Part, ...] = ()
    tail: Tail | None = None
    fuse_with: str | None = None

    def unfused(self) -> "Placement":
        """Return the placement without fusion, and with the same copy of the weights."""
        return Placement(self.layout, replace(self.options, fused_memory_factor=None), self.offload)

    def to_entry(self) -> CallEntry:
        layout, options = self.layout, self.options
        return CallEntry(
            devices=layout.mesh,
            dp=layout.dp,
            tp=layout.tp,
            pp=layout.pp,
            ep=layout.ep if layout.ep > 1 else None,
            cp=layout.cp if layout.cp > 1 else None,
            stage_layers=layout.stage_layers if layout.pp > 1 else None,
            micro_batch_tokens=options.micro_batch_tokens,
            micro_batch_sequences=options.micro_batch_sequences,
            recompute=options.recompute,
            sequence_parallel=options.sequence_parallel if layout.tp > 1 else None,
            offload=self.offload or None,
            kv_cache_gib=options.kv_cache_gib,
            draft_tokens=options.draft_tokens or None,
            engine=None if layout.engine == "megatron" else layout.engine,
            tail=self.tail,
            fuse_with=self.fuse_with,
            fused_memory_factor=options.fused_memory_factor if self.fuse_with else None,
        )


def runtime_obstacle(job: Job, name: str, placement: Placement) -> str | None:
    """Say why `realplan run` cannot execute the named call as it is placed, if it cannot."""
    call, layout = job.dataflow[name], placement.layout
    if layout.engine == "vllm":
        return vllm_obstacle(job, call, placement.to_entry())
    return layout.runtime_obstacle() or job.shapes[call.model].cp_obstacle(layout.tp, layout.cp)


def balanced_stages(job: Job, model: str, pp: int) -> tuple[int, ...]:
    """Return each stage's layers such that the slowest stage, counting the last one's head, does the least work.

    All calls of a model get the same answer, so that equal degrees mean a shared copy of the weights.
    """
    shape, lengths = job.shapes[model], job.lengths
    if pp == 1:
        return (shape.layers,)
    return balanced(shape, pp, lengths.mean_square / lengths.mean, lengths.response.moment(1) / lengths.mean)


def layout_of(job: Job, name: str, entry: CallEntry) -> Layout:
    """Return the layout that an entry describes for a call, or raise ValueError."""
    if obstacle := job.entry_obstacle(name, entry):
        raise ValueError(obstacle)
    if entry.devices is None:
        raise ValueError("devices is missing; add it, as in devices: 0-7")
    call, size, tp, pp = job.dataflow[name], len(entry.devices), entry.tp or 1, entry.stages or 1
    ep, cp = entry.ep or 1, entry.cp or 1
    degrees, replica = f"tp {tp} x pp {pp}" + (f" x cp {cp}" if cp > 1 else ""), tp * pp * cp
    if size % replica:
        raise ValueError(f"{degrees} does not divide its {size} devices, since one replica takes {replica}")
    if entry.dp and entry.dp * replica != size:
        raise ValueError(
            f"dp {entry.dp} x {degrees} is not its {size} devices; leave dp out, or make it {size // replica}"
        )
    if size // pp % ep:
        raise ValueError(f"ep {ep} does not divide the {size // pp} devices of a pipeline stage")
    engine = entry.engine or "megatron"
    if obstacle := job.fp8_obstacle(call, engine, tp, ep):
        raise ValueError(obstacle)
    stages = entry.stage_layers or balanced_stages(job, call.model, pp)
    narrowest = min(tp, (entry.tail and entry.tail.tp) or tp)
    if entry.kv_cache_gib and not job.kv_cache_sequences(call, narrowest, stages, entry.kv_cache_gib):
        needed_gib = job.kv_cache_gib(call, narrowest, stages, sequences=1)
        where = f" at tail.tp {narrowest}" if narrowest < tp else ""
        raise ValueError(f"kv_cache_gib must hold one longest sequence{where}, {needed_gib:g} GiB")
    return Layout(entry.devices, tp, stages, ep, cp, engine)
