"""Reads and writes AReaL's LoRA, which the actor, the rollout's client and its engine must each be told of."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects import adapters
from realplan.planner.frameworks.dialects.areal.allocation import Allocation
from realplan.planner.frameworks.dialects.areal.keys import UPDATE_MODE
from realplan.planner.frameworks.dialects.areal.releases import RELEASES, ArealRelease
from realplan.planner.frameworks.dialects.base import Placements
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.io.documents import Document
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine

_RANK, _ALPHA, _TARGETS = "actor.lora_rank", "actor.lora_alpha", "actor.target_modules"
_FIRST_WITH_MEGATRON = next(release.name for release in RELEASES if release.has_megatron_lora)


def read_lora(allocation: Allocation, notes: Notes) -> Document | None:
    config = allocation.config
    if not config.flag("actor.use_lora"):
        notes.require(not config.flag("rollout.use_lora"), "rollout.use_lora needs actor.use_lora")
        return None
    names, rank = adapters.names_in(config, _TARGETS), config.count(_RANK)
    if allocation.release.is_supported:
        notes.violations += [*_of_the_trainer(allocation, names), *_of_the_rollout(allocation, rank)]
        if not config.flag("rollout.use_lora"):
            notes.side_effect("Without rollout.use_lora no request names the adapters, so the frozen base generates.")
    if allocation.backends["actor"].engine == "megatron":
        names = adapters.from_megatron([*adapters.FUSED] if adapters.ALL_LINEAR in names or not names else names)
    return adapters.lora_of(rank, config.number(_ALPHA), names)


def _of_the_trainer(allocation: Allocation, names: list[str]) -> Iterator[str]:
    engine = allocation.backends["actor"].engine
    if engine == "archon":
        yield "Archon has no LoRA"
    elif engine == "megatron" and (obstacle := _megatron_obstacle(allocation.release, names)):
        yield obstacle


def _megatron_obstacle(release: ArealRelease, modules: list[str]) -> str | None:
    if not release.has_megatron_lora:
        return f"Megatron's LoRA came with AReaL {_FIRST_WITH_MEGATRON}"
    if others := [f"{module:.60}" for module in modules if module not in (*adapters.FUSED, adapters.ALL_LINEAR)]:
        return f"under Megatron, {_TARGETS} takes {listed([*adapters.FUSED])}, and not {listed(others)}"
    return None


def _of_the_rollout(allocation: Allocation, rank: int) -> Iterator[str]:
    config, engine = allocation.config, allocation.backends["rollout"].engine
    switch, cap = f"{engine}.enable_lora", f"{engine}.max_lora_rank"
    # Where these are unset, SGLang goes by the adapters that it is started with.
    if config.get(switch) is not None and not config.flag(switch):
        yield f"actor.use_lora needs {switch}"
    if (most := config.optional(cap) or rank) < rank:
        yield f"{cap} {most} is below {_RANK} {rank}"
    elif engine == "vllm" and most not in adapters.VLLM_RANKS:
        yield f"{cap} {most} is none of vLLM's ranks, {listed([*map(str, adapters.VLLM_RANKS)])}"


def lora_obstacle(release: ArealRelease, job: Job, engine: Engine) -> str | None:
    if job.models.actor.adapter:
        return "it cannot start from a peft folder. Merge those adapters into their base, and name the result"
    if not isinstance(alpha := adapters.alpha_of(job), int):
        return f"{_ALPHA} takes a whole number, and not {alpha:g}"
    return _megatron_obstacle(release, adapters.megatron_targets(job)) if engine == "megatron" else None


def lora_settings(job: Job, placements: Placements) -> Settings:
    if not (lora := job.training.lora):
        return {}
    engine = placements[GENERATE].layout.engine
    room = next((rank for rank in adapters.VLLM_RANKS if rank >= lora.rank and engine == "vllm"), lora.rank)
    settings: Settings = {
        "actor.use_lora": True,
        _RANK: lora.rank,
        _ALPHA: adapters.alpha_of(job),
        _TARGETS: adapters.peft_targets(job) or [adapters.ALL_LINEAR],
        "rollout.use_lora": True,
        f"{engine}.enable_lora": True,
        f"{engine}.max_lora_rank": room,
    }
    if placements["actor_train"].layout.engine == "megatron":
        settings |= {_TARGETS: adapters.megatron_targets(job), "actor.megatron.bridge_type": "megatron-bridge"}
    return settings | ({UPDATE_MODE: "disk"} if engine == "sglang" else {})
