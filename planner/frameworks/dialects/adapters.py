"""Translates between a job's `training.lora` and the modules that a framework's config gives adapters to.

peft takes Hugging Face's names, as a job does. Megatron-Bridge has names of its own, some for several projections.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.io.documents import Document
from realplan.planner.models.adapters import adapted_layers, targets_obstacle
from realplan.planner.models.lora import Lora
from realplan.planner.models.shape import Shape
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job

ALL_LINEAR = "all-linear"
# What vLLM takes as its `max_lora_rank`.
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)

# Megatron's modules, each with the projections that it holds.
FUSED = {
    "linear_qkv": ("q_proj", "k_proj", "v_proj"),
    "linear_proj": ("o_proj",),
    "linear_fc1": ("gate_proj", "up_proj"),
    "linear_fc2": ("down_proj",),
}
_OF_SEVERAL = ("linear_qkv", "linear_fc1")
_OF_OTHER_MIXERS = {
    "linear_q_proj": ("q_proj",),
    "linear_q_down_proj": ("q_a_proj",),
    "linear_q_up_proj": ("q_b_proj",),
    "linear_kv_down_proj": ("kv_a_proj_with_mqa",),
    "linear_kv_up_proj": ("kv_b_proj",),
    "in_proj": ("in_proj", *(f"in_proj_{part}" for part in ("qkvz", "ba", "qkv", "z", "b", "a"))),
    "out_proj": ("out_proj",),
}
# Megatron-Bridge's canonical LoRA has an adapter for each part of a fused module.
CANONICAL = {
    **{f"linear_{letter}": (f"{letter}_proj",) for letter in "qkv"},
    **{f"linear_fc1_{part}": (f"{part}_proj",) for part in ("gate", "up")},
}
_MEGATRON = FUSED | CANONICAL | _OF_OTHER_MIXERS
_PROJECTIONS = {name for names in _MEGATRON.values() for name in names}
_OF_MLPS = ("gate_proj", "up_proj", "down_proj")


class Targets(NamedTuple):
    """Holds a job's `training.lora.targets`, and its `framework.expert_targets`."""

    of_blocks: tuple[str, ...] | None
    of_experts: tuple[str, ...]


def names_in(config: Config, key: str) -> list[str]:
    """Return the modules that a setting lists. A text that is no list is one name, or one pattern."""
    text = config.text(key).strip("'\"")
    items = text.strip("[]").split(",") if text.startswith("[") else [text]
    return [name for item in items if (name := item.strip(" '\""))]


def lora_of(rank: int, alpha: float, names: Sequence[str]) -> Document:
    """Return a config's adapters. `priced_targets` then sorts out their targets, which takes the actor's shape."""
    return {"rank": rank, "alpha": alpha, "targets": None if ALL_LINEAR in names or not names else [*names]}


def from_megatron(modules: Sequence[str]) -> list[str]:
    return [name for module in modules for name in _MEGATRON.get(module, (module,))]


def peft_names_among(modules: Sequence[str]) -> list[str]:
    """Return those of some targets that only Hugging Face's models have, so that Megatron would find none."""
    return [module for module in modules if module.rpartition(".")[2] in _PROJECTIONS - _MEGATRON.keys()]


def priced_targets(shape: Shape, names: Sequence[str] | None, notes: Notes) -> Targets:
    """Return those of a config's targets that a job can state, and note the others as not modelled."""
    of_experts = tuple(name for name in _OF_MLPS if shape.experts and (names is None or name in names))
    if names is None:
        return Targets(None, of_experts)
    known = tuple(name for name in dict.fromkeys(names) if not targets_obstacle(shape, (name,)))
    # The frameworks pass over a projection that the model lacks.
    others = [f"{name:.60}" for name in names if name not in known and not (known and name in _PROJECTIONS)]
    if others:
        stand_in = "" if known else f", priced as {ALL_LINEAR}"
        notes.unmodelled[f"adapters on {listed(others)}{stand_in}"] = "more state"
    is_all = not known or _layers(shape, known) == _layers(shape, None)
    return Targets(None if is_all else known, of_experts)


def _layers(shape: Shape, targets: tuple[str, ...] | None) -> list[str]:
    adapted = shape.with_lora(Lora(rank=1, targets=targets))
    return [*dict.fromkeys(name for kind in dict.fromkeys(shape.layer_kinds) for name in adapted_layers(adapted, kind))]


def _lora(job: Job) -> Lora:
    assert job.training.lora, "only a job with adapters gets here"
    return job.training.lora


def alpha_of(job: Job) -> float:
    """Return the job's alpha, as an integer if it is whole. The frameworks' defaults are not a job's."""
    alpha = _lora(job).alpha or 2 * _lora(job).rank
    return int(alpha) if alpha == int(alpha) else alpha


def projections_of(job: Job) -> list[str]:
    """Return the names of the modules with adapters. An MLP's is in full where its end would name experts too."""
    shape, of_experts = job.shapes["actor"], job.framework.expert_targets if job.framework else ()

    def shortest(layer: str) -> str:
        end = layer.rpartition(".")[2]
        return layer if shape.experts and end in _OF_MLPS and end not in of_experts else end

    return [*dict.fromkeys([*map(shortest, _layers(shape, _lora(job).targets)), *of_experts])]


def peft_targets(job: Job) -> list[str] | None:
    """Return peft's `target_modules`, or None where `all-linear` says the same."""
    spares_experts = job.shapes["actor"].experts and section_of(job).expert_targets != _OF_MLPS
    return projections_of(job) if _lora(job).targets or spares_experts else None


def megatron_targets(job: Job) -> list[str]:
    """Return Megatron's modules, fused if all of those are wanted whole. A name that it lacks stays as it is."""
    wanted = projections_of(job)
    present = {*wanted, *(layer.rpartition(".")[2] for layer in _layers(job.shapes["actor"], None))}
    is_latent = "kv_b_proj" in present

    def covered(modules: dict[str, tuple[str, ...]]) -> Iterator[tuple[str, set[str]]]:
        for module, names in modules.items():
            held = present & {*names}
            is_there = "q_proj" not in names or is_latent == (module == "linear_q_proj")
            if held and is_there and held <= {*wanted}:
                yield module, held

    chosen = dict(covered(FUSED | _OF_OTHER_MIXERS))
    if {name for names in CANONICAL.values() for name in names} & {*wanted}.difference(*chosen.values()):
        chosen = dict(covered({key: names for key, names in _MEGATRON.items() if key not in _OF_SEVERAL}))
    return [*chosen, *(name for name in wanted if not any(name in held for held in chosen.values()))]


def fused_among(modules: Sequence[str]) -> list[str]:
    """Return those of Megatron's modules whose projections share one adapter."""
    return [module for module in modules if module in _OF_SEVERAL]
