"""Defines one call's keys, as a plan's `calls` and a job's `pin` give them. Any key may be left out."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from realplan.planner.io.section import AnyCase, Count, Integer, Number, Positive, Section
from realplan.planner.models.shape import Shape
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import Engine, Layout, describe_mesh

Recompute = Literal["none", "selective", "full"]
Part = Literal["weights", "gradients", "optimizer"]
PARTS: tuple[Part, ...] = get_args(Part)
MAX_DRAFT_TOKENS = 15


def _mesh(value: Any) -> range:
    if isinstance(value, range) and value.step == 1 and len(value) > 0 and value.start >= 0:
        return value
    match = re.fullmatch(r"(\d{1,9})(?:\s*-\s*(\d{1,9}))?", str(value).strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(f"write consecutive devices as 0-7 (inclusive) or 3, not {value!r}")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _parts(value: Any) -> Any:
    if isinstance(value, bool):
        return PARTS if value else ()
    return [value] if isinstance(value, str) else value


Mesh = Annotated[range, PlainValidator(_mesh), PlainSerializer(describe_mesh)]


class Tail(Section):
    """Once no more than `samples` are still decoding, they move to `devices`, which may have a `tp` of their own."""

    samples: Count
    devices: Mesh
    tp: Count | None = None

    def layout_after(self, paused: Layout) -> Layout:
        """Return the layout in which the tail of this one goes on."""
        tp = self.tp or paused.tp
        return replace(paused, mesh=self.devices, tp=tp, ep=tail_ep(paused.tp, paused.ep, tp, len(self.devices) // tp))


def tail_ep(paused_tp: int, paused_ep: int, tp: int, dp: int) -> int:
    """Return a tail's ep: the largest divisor of the call's that its replicas allow, and that spreads no further."""
    return math.gcd(paused_ep, dp, max(1, paused_tp * paused_ep // tp))


def _tail(value: Any) -> Any:
    """Validate a tail here, since the union's error would name pydantic's branches."""
    return value if value is None or value is False else Tail.model_validate(value)


def _partner(value: Any) -> Any:
    if not (value is None or value is False or isinstance(value, str)):
        raise ValueError(f"expected the name of a call, or false, not {value!r}")
    return value


class CallEntry(Section):
    devices: Mesh | None = None
    dp: Count | None = None
    tp: Count | None = None
    pp: Count | None = None
    ep: Count | None = None
    cp: Count | None = None
    stage_layers: tuple[Count, ...] | None = None
    micro_batch_tokens: Count | None = None
    micro_batch_sequences: Count | None = None
    recompute: AnyCase[Recompute] | None = None
    sequence_parallel: bool | None = None
    offload: Annotated[tuple[AnyCase[Part], ...], BeforeValidator(_parts)] | None = None
    kv_cache_gib: Positive | None = None
    # In a pin, 0 forbids drafting.
    draft_tokens: Annotated[Integer, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None = None
    engine: AnyCase[Engine] | None = None
    # In a pin, `false` forbids what leaving these two out leaves to the search.
    tail: Annotated[Tail | Literal[False] | None, BeforeValidator(_tail)] = None
    fuse_with: Annotated[str | Literal[False] | None, BeforeValidator(_partner)] = None
    fused_memory_factor: Annotated[Number, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.engine == "fsdp" and max(self.tp or 1, self.stages or 1, self.ep or 1) > 1:
            raise ValueError("engine fsdp shards every weight over its devices, so tp, pp and ep must be 1")
        if self.micro_batch_tokens and self.micro_batch_sequences:
            raise ValueError("give micro_batch_tokens or micro_batch_sequences, not both")
        if self.pp and self.stage_layers is not None and len(self.stage_layers) != self.pp:
            raise ValueError(f"stage_layers lists {len(self.stage_layers)} stages, but pp is {self.pp}")
        if self.fused_memory_factor and not self.fuse_with:
            raise ValueError("fused_memory_factor applies only beside fuse_with; remove it")
        return self

    @property
    def stages(self) -> int | None:
        """Return the pipeline depth, from whichever key gives it."""
        return len(self.stage_layers) if self.stage_layers else self.pp

    def stray_keys(self, call: Call, shape: Shape) -> list[str]:
        """Return the keys that are set and mean nothing for this call."""
        generates = call.verb == "generate"
        stray = {
            "recompute": call.verb != "train" and self.recompute not in (None, "none"),
            "kv_cache_gib": not generates and self.kv_cache_gib,
            "draft_tokens": not generates and self.draft_tokens,
            "sequence_parallel": generates and self.sequence_parallel,
            "offload": call.verb != "train" and self.offload and "weights" not in self.offload,
            "ep": not shape.experts and (self.ep or 1) > 1,
            "cp": generates and (self.cp or 1) > 1,
            "engine": self.engine in (("fsdp",) if generates else ("vllm", "sglang")),
            "tail": not generates and self.tail,
            "fuse_with": call.verb != "train" and self.fuse_with,
            "fused_memory_factor": call.verb != "train" and self.fused_memory_factor,
        }
        return [key for key, is_stray in stray.items() if is_stray]

    def obstacle(self, call: Call, shape: Shape) -> str | None:
        """Say why these keys cannot hold for this call of this model, if they cannot."""
        if stray := self.stray_keys(call, shape):
            reason = "a model without experts" if stray[0] == "ep" else f"a call that {call.verb}s"
            return f"this {stray[0]} does not apply to {reason}; remove it"
        for key, degree in (("tp", self.tp), ("tail.tp", self.tail and self.tail.tp)):
            if degree and (obstacle := shape.tp_obstacle(degree)):
                possible = [str(tp) for tp in range(1, min(shape.heads, 64) + 1) if not shape.tp_obstacle(tp)]
                return f"{obstacle} of the {call.model}; {key} can be {', '.join(possible)}"
        if self.ep and shape.experts and shape.experts.count % self.ep:
            return f"ep {self.ep} does not divide the {shape.experts.count} experts of the {call.model}"
        if self.pp and self.pp > shape.layers:
            return f"pp {self.pp} is more than the {shape.layers} layers of the {call.model}"
        if self.stage_layers is not None and sum(self.stage_layers) != shape.layers:
            return f"stage_layers add up to {sum(self.stage_layers)}, but the {call.model} has {shape.layers} layers"
        if self.tail and self.tail.samples >= call.sequences:
            return f"tail.samples must be below the {call.sequences} samples of a step"
        if self.tail and len(self.tail.devices) % (self.tail.tp or 1):
            return f"tail.tp {self.tail.tp} does not divide the {len(self.tail.devices)} devices of tail.devices"
        return None

    def offloaded(self, call: Call) -> tuple[Part, ...]:
        parts = PARTS if call.verb == "train" else PARTS[:1]
        return tuple(part for part in parts if part in (self.offload or ()))
