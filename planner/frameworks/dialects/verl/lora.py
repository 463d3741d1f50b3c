"""Reads and writes verl's LoRA. FSDP has peft's, and Megatron has Megatron-Bridge's, each under keys of its own."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects import adapters
from realplan.planner.frameworks.dialects.base import Release
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    BRIDGE_LORA,
    FSDP,
    MEGATRON,
    MODEL,
    PEFT_LORA,
    REF,
    ROLLOUT,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.io.documents import Document
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine

_MERGE, _TYPE = f"{MODEL}.lora.merge", f"{MODEL}.lora.type"
_LAYERED, _LOAD_FORMAT = f"{ROLLOUT}.layered_summon", f"{ROLLOUT}.load_format"
_STRATEGY, _DTYPE = f"{ACTOR}.strategy", f"{FSDP['actor']}.model_dtype"
_BRIDGE = {f"{MEGATRON['actor']}.use_mbridge": True, f"{MEGATRON['actor']}.vanilla_mbridge": False}
_LAYER_BY_LAYER: Settings = {_LAYERED: True, _LOAD_FORMAT: "safetensors"}


def with_lora(document: Document, launch: Launch, notes: Notes) -> Document:
    """Return a job's keys with the actor's adapters, if it has any."""
    config, keys, has_reference = launch.config, launch.lora_keys, bool(document["algorithm"]["kl_coef"])
    if not (rank := launch.lora_rank):
        _check_idle_keys(launch, notes, has_reference)
        return document | {"training": document["training"] | {"lora": None}}
    _check_trainer(launch, notes)
    _check_rollout(launch, notes, rank)
    _note_unmodelled(launch, notes, has_reference)
    names = adapters.names_in(config, keys.targets)
    lora = adapters.lora_of(
        rank, config.number(keys.alpha), adapters.from_megatron(names) if launch.is_megatron else names
    )
    if "reference" in document["models"]:
        notes.assume(f"{REF}.model.path has no effect: the reference is the actor with its adapters off.")
    is_fsdp1 = not launch.is_megatron and config.text(_STRATEGY) == "fsdp"
    section = {
        "merges_adapters": merges(launch),
        "summons_whole_model": is_fsdp1 and (merges(launch) or not config.flag(_LAYERED)),
        "bf16_base": not launch.is_megatron and config.text(_DTYPE) in ("bf16", "bfloat16", "fp16"),
    }
    return document | {
        "models": {role: path for role, path in document["models"].items() if role != "reference"},
        "training": document["training"] | {"lora": lora},
        "framework": document["framework"] | section,
    }


def merges(launch: Launch) -> bool:
    """Say whether the rollout is sent whole weights, with the adapters added in."""
    if launch.has(releases.CHOOSES_MERGING):
        return launch.config.flag(_MERGE)
    return launch.is_megatron


def _check_idle_keys(launch: Launch, notes: Notes, has_reference: bool) -> None:
    """Note the keys of LoRA that are set though the engine makes no adapters, because its own rank is 0."""
    config, own, other = launch.config, launch.lora_keys, PEFT_LORA if launch.is_megatron else BRIDGE_LORA
    has_lora = not launch.is_megatron or launch.has(releases.MEGATRON_LORA)
    way_out = f"set {own.rank}" if has_lora else f"Megatron's LoRA came with verl {releases.MEGATRON_LORA.first}"
    # By these keys the trainer takes the actor, without adapters, for the reference.
    believed = {PEFT_LORA.rank, PEFT_LORA.path, *[BRIDGE_LORA.rank] * launch.has(releases.CHOOSES_MERGING)}
    for key in filter(config.is_on, (other.rank, other.path, own.path)):
        if key == own.path == PEFT_LORA.path and not launch.has_engine_workers:
            notes.require(False, f"{key} needs {own.rank}, without which the rollout engine takes no adapters")
        elif has_reference and key in believed:
            notes.require(False, f"{key} leaves no reference, yet makes no adapters to turn off; {way_out}")
        else:
            notes.assume(f"{key} has no effect here, so all weights are trained: {way_out}.")


def _check_trainer(launch: Launch, notes: Notes) -> None:
    config, targets = launch.config, launch.lora_keys.targets
    notes.require(launch.engine not in ("veomni", "torchtitan"), f"the engine {launch.engine} has no LoRA")
    if launch.is_megatron:
        for key, wanted in _BRIDGE.items():
            notes.require(config.flag(key) == wanted, f"LoRA under Megatron needs {key}={wanted}")
        if foreign := adapters.peft_names_among(adapters.names_in(config, targets)):
            notes.require(False, f"{targets} takes Megatron's names, such as linear_qkv, and not {listed(foreign)}")
    elif merges(launch):
        notes.require(launch.has_engine_workers, f"{_MERGE} under FSDP needs trainer.use_legacy_worker_impl=disable")
    elif config.flag(_LAYERED) and not launch.has_engine_workers:
        notes.require("dummy" not in config.text(_LOAD_FORMAT), f"{_LAYERED} needs {_LOAD_FORMAT}=safetensors")


def _check_rollout(launch: Launch, notes: Notes, rank: int) -> None:
    config, key = launch.config, launch.lora_keys.rank
    if merges(launch):
        return
    way_out = f"set {_MERGE}=True" if launch.has(releases.CHOOSES_MERGING) else "use a later version"
    if launch.has_rollout_pool:
        notes.side_effect(
            f"verl sends no adapters to a rollout on GPUs of its own, which would not follow the training: {way_out}."
        )
    if launch.rollout_engine == "sglang":
        habit = releases.SGLANG_TAKES_MEGATRONS_ADAPTERS if launch.is_megatron else releases.SGLANG_TAKES_ADAPTERS
        notes.require(launch.has(habit), f"SGLang is sent these adapters only from verl {habit.first}; use vLLM")
        is_pattern = not config.text(PEFT_LORA.targets).strip("'\"").startswith(("[", adapters.ALL_LINEAR))
        notes.require(not is_pattern, f"SGLang needs {PEFT_LORA.targets} to be a list, or {adapters.ALL_LINEAR}")
    elif launch.has(releases.ROUNDS_LORA_RANK):
        notes.require(rank <= adapters.VLLM_RANKS[-1], f"{key} {rank} exceeds vLLM's {adapters.VLLM_RANKS[-1]}")
    else:
        ranks = adapters.VLLM_RANKS[1:]
        notes.require(rank in ranks, f"{key} {rank} is none of vLLM's ranks, {listed([*map(str, ranks)])}")
        notes.require(config.text(f"{ROLLOUT}.mode") != "async", f"{ROLLOUT}.mode async takes no adapters before 0.6.1")


def _note_unmodelled(launch: Launch, notes: Notes, has_reference: bool) -> None:
    config, keys = launch.config, launch.lora_keys
    if config.is_on(keys.path):
        notes.assume(f"The adapters in {keys.path} have the rank and the targets that the config gives.")
    if config.is_on(keys.excluded):
        notes.unmodelled[f"modules that are left without adapters ({keys.excluded})"] = "time"
    if not launch.is_megatron:
        config.note_unmodelled(notes, {rf"{MODEL}\.target_parameters": ("adapters on bare tensors", "more state")})
        if launch.has(releases.SLEEP_DROPS_WEIGHTS) and not (launch.has_engine_workers or config.flag(_LAYERED)):
            notes.unmodelled[f"frozen weights that are sent again in each step ({_LAYERED} is off)"] = "time"
        return
    config.note_unmodelled(notes, {rf"{MODEL}\.lora\.dropout": ("dropout in the adapters", "more activations")})
    if (kind := config.text(_TYPE)) not in ("lora", "canonical_lora"):
        notes.unmodelled[f"{kind:.60}, which is priced as LoRA ({_TYPE})"] = "more memory"
    if has_reference and not launch.has(releases.CHOOSES_MERGING):
        notes.unmodelled["a reference with weights of its own, beside Megatron's LoRA"] = "more state"
        notes.side_effect("Under Megatron this version loads a reference, which is priced as the actor's base.")


def lora_obstacle(release: Release, job: Job, engine: Engine) -> str | None:
    if "reference" in job.shapes and job.models.model("reference") != job.models.actor.base:
        return "its reference is then the actor with the adapters off. Remove models.reference"
    if job.models.actor.adapter and (engine == "megatron" or not releases.LOADS_ADAPTERS.is_of(release)):
        return f"only FSDP starts from a peft folder, from verl {releases.LOADS_ADAPTERS.first}"
    if engine == "megatron" and not releases.MEGATRON_LORA.is_of(release):
        return f"Megatron's LoRA came with verl {releases.MEGATRON_LORA.first}"
    return None


def lora_settings(launch: Launch, job: Job, has_rollout_pool: bool) -> Settings:
    """Return the settings of a job's adapters. `launch` has only the choice of the program and the engine."""
    if not (lora := job.training.lora):
        return {}
    section, keys = section_of(job), launch.lora_keys
    is_merged = section.merges_adapters or has_rollout_pool
    settings: Settings = {keys.rank: lora.rank, keys.alpha: adapters.alpha_of(job)}
    if is_merged and launch.has(releases.CHOOSES_MERGING):
        settings[_MERGE] = True
    if launch.is_megatron:
        modules = adapters.megatron_targets(job)
        kind = "canonical_lora" if adapters.CANONICAL.keys() & modules else "lora"
        return settings | {keys.targets: modules, _TYPE: kind} | _BRIDGE
    settings[keys.targets] = adapters.peft_targets(job) or adapters.ALL_LINEAR
    if folder := job.models.actor.adapter:
        settings[keys.path] = str(folder)
    if section.bf16_base:
        settings[_DTYPE] = "bf16"
    return settings | ({} if section.summons_whole_model else _without_summoning(job, is_merged))


def lora_moves(launch: Launch, job: Job) -> Iterator[Settings]:
    if section_of(job).summons_whole_model:
        yield _without_summoning(job, merges(launch))


def _without_summoning(job: Job, is_merged: bool) -> Settings:
    """Return the settings under which a sync gathers one layer at a time. To merge so takes FSDP2."""
    if not is_merged:
        return _LAYER_BY_LAYER
    return {_STRATEGY: "fsdp2"} | ({"critic.strategy": "fsdp2"} if "critic" in job.shapes else {})
