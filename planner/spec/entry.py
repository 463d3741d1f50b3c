"""One call's keys, as a plan's `calls` and a job's `pin` give them. Any key may be left out."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, model_validator

from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import describe_mesh
from realplan.planner.spec.sections import AnyCase, Count, Positive, Section

Recompute = Literal["none", "selective", "full"]
Part = Literal["weights", "gradients", "optimizer"]
PARTS: tuple[Part, ...] = get_args(Part)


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
    engine: AnyCase[Literal["megatron", "fsdp", "vllm", "sglang"]] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, supported in (("ep", 1), ("cp", 1), ("engine", "megatron")):
            if getattr(self, key) not in (None, supported):
                raise ValueError(f"{key}: {getattr(self, key)} is not supported yet; only {supported} is")
        if self.micro_batch_tokens and self.micro_batch_sequences:
            raise ValueError("give micro_batch_tokens or micro_batch_sequences, not both")
        if self.pp and self.stage_layers is not None and len(self.stage_layers) != self.pp:
            raise ValueError(f"stage_layers lists {len(self.stage_layers)} stages, but pp is {self.pp}")
        return self

    @property
    def stages(self) -> int | None:
        """The pipeline depth, from whichever key gives it."""
        return len(self.stage_layers) if self.stage_layers else self.pp

    def stray_keys(self, call: Call) -> list[str]:
        """The keys that are set and mean nothing for this call."""
        stray = {
            "recompute": call.verb != "train" and self.recompute not in (None, "none"),
            "kv_cache_gib": call.verb != "generate" and self.kv_cache_gib,
            "sequence_parallel": call.verb == "generate" and self.sequence_parallel,
            "offload": call.verb != "train" and self.offload and "weights" not in self.offload,
        }
        return [key for key, is_stray in stray.items() if is_stray]

    def offloaded(self, call: Call) -> tuple[Part, ...]:
        parts = PARTS if call.verb == "train" else PARTS[:1]
        return tuple(part for part in parts if part in (self.offload or ()))
