"""Reads and writes a backend string such as `megatron:d2p2t4`, which gives a role its engine and its degrees."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.areal.keys import FRACTIONS
from realplan.planner.spec.layout import Layout

_DEGREES = r"(?:[dptce]\d{1,6})+"
_BACKEND = re.compile(
    r"(?:(?P<engine>[a-z]+)?(?:\[(?P<label>\w+)\])?(?P<separator>[:.]))?"
    rf"(?:(?P<degrees>{_DEGREES})|\(?attn:(?P<attn>{_DEGREES})\|ffn:(?P<ffn>{_DEGREES})\)?)"
)
_TRAINERS = ("fsdp", "megatron", "archon")


@dataclass(frozen=True)
class Backend:
    engine: str
    d: int = 1
    p: int = 1
    t: int = 1
    c: int = 1
    e: int = 1
    expert_tp: int = 1

    @classmethod
    def of(cls, layout: Layout, expert_tp: int | None = None) -> "Backend":
        if layout.engine == "sglang":
            # To AReaL, a whole group of experts is one server, which DP attention cuts again.
            server = math.lcm(layout.tp, layout.ep)
            return cls(layout.engine, max(1, layout.dp * layout.tp // server), layout.pp, server)
        return cls(layout.engine, layout.dp, layout.pp, layout.tp, layout.cp, layout.ep, expert_tp or layout.tp)

    @property
    def devices(self) -> int:
        return self.d * self.p * self.t * self.c

    def recut(self, letters: str) -> Iterator["Backend"]:
        """Yield the same devices, with one degree halved and another doubled."""
        for less, more in permutations(letters, 2):
            if getattr(self, less) % 2 == 0:
                yield replace(self, **{less: getattr(self, less) // 2, more: getattr(self, more) * 2})

    def __str__(self) -> str:
        dense = f"d{self.d}p{self.p}t{self.t}" + (f"c{self.c}" if self.c > 1 else "")
        if self.engine in FRACTIONS or self.e == 1:
            return f"{self.engine}:{dense}"
        if self.expert_tp == 1:
            return f"{self.engine}:{dense}e{self.e}"
        replicas = max(1, self.devices // (self.p * self.expert_tp * self.e))
        return f"{self.engine}:(attn:{dense}|ffn:d{replicas}p{self.p}t{self.expert_tp}e{self.e})"


def parse_backend(config: Config, key: str, text: str, role: str) -> Backend:
    """Read a backend in any version's spelling. Without an engine, it takes the one that AReaL 1.0 chose."""
    if not (match := _BACKEND.fullmatch(text)):
        example = "sglang:d4t2" if role == "rollout" else "fsdp:d8 or megatron:d2p2t2"
        raise config.error(key, f"expected the {role}'s engine and degrees, as in {example}, not '{text:.60}'")
    dense, experts = _degrees(match["degrees"] or match["attn"]), _degrees(match["ffn"])
    needs_megatron = experts or max(dense.get("p", 1), dense.get("e", 1)) > 1
    engine = match["engine"] or ("megatron" if needs_megatron else "fsdp")
    engines = tuple(FRACTIONS) if role == "rollout" else _TRAINERS
    if engine not in engines or not math.prod((*dense.values(), *experts.values())):
        raise config.error(key, f"expected one of {', '.join(engines)}, and degrees of at least 1, not '{text:.60}'")
    if role == "rollout":
        return Backend(engine, **{letter: size for letter, size in dense.items() if letter in "dpt"})
    return Backend(engine, **dense | ({"e": experts.get("e", 1), "expert_tp": experts.get("t", 1)} if experts else {}))


def faults_of_backend(text: str, allocation: str) -> Iterator[str]:
    """Say what the parser of a release with this kind of `allocation` refuses in a backend."""
    if not (match := _BACKEND.fullmatch(text)):
        yield "must be an engine and its degrees, as in fsdp:d8"
        return
    dense, experts = _degrees(match["degrees"] or match["attn"]), _degrees(match["ffn"])
    if match["separator"] == "." and allocation != "dots":
        yield "needs a colon after its engine, not a dot"
    if not match["engine"] and allocation == "backends":
        yield f"must name its engine, as in fsdp:{text:.20}"
    if match["engine"] in FRACTIONS and (experts or dense.keys() - set("dpt")):
        yield "takes only d, p and t for a rollout engine; sglang.ep_size gives expert parallelism"
    if experts:
        stages, devices = dense.get("p", 1), math.prod(dense.values())
        if "e" in dense or "c" in experts:
            yield "takes no e for attn, and no c for ffn"
        elif experts.get("p", stages) != stages:
            yield "must have the same p for attn and ffn"
        elif "d" in experts and math.prod(({"p": stages} | experts).values()) != devices:
            yield f"must give ffn the {devices} GPUs that attn has"


def has_label(text: str) -> bool:
    return bool((match := _BACKEND.fullmatch(text)) and match["label"])


def _degrees(text: str | None) -> dict[str, int]:
    return {letter: int(size) for letter, size in re.findall(r"([a-z])(\d+)", text or "")}
