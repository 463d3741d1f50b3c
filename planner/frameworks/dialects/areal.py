"""Reads and writes AReaL's YAML file and overrides.

Each role has a backend string, such as `megatron:d2p2t4`, that sizes its pool.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import Dialect, Meshes, Placements, Release
from realplan.planner.frameworks.dialects.helpers import entry, parts, section_of
from realplan.planner.frameworks.dialects.pools import MODELS, Pool
from realplan.planner.frameworks.dialects.rollout import GENERATE, fraction_of, rollout_entry
from realplan.planner.frameworks.effects import Effect
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout

_SECTIONS = {"actor": "actor", "critic": "critic", "reference": "ref", "rollout": "rollout"}
_FRACTIONS = {"sglang": "sglang.mem_fraction_static", "vllm": "vllm.gpu_memory_utilization"}
_RUNNING = {"sglang": "sglang.max_running_requests", "vllm": "vllm.max_num_seqs"}
_EAGER = {"sglang": "sglang.disable_cuda_graph", "vllm": "vllm.enforce_eager"}
_GRAPH_SIZES = ("sglang.cuda_graph_max_bs", "sglang.cuda_graph_bs")
_CONTEXTS = {"sglang": "sglang.context_length", "vllm": "vllm.max_model_len"}
_DEGREES = r"(?:[dptce]\d{1,6})+"
_BACKEND = re.compile(
    rf"(?:(?P<engine>[a-z]+)(?:\[\w+\])?[:.])?(?:(?P<degrees>{_DEGREES})|\(attn:(?P<attn>{_DEGREES})\|ffn:(?P<ffn>{_DEGREES})\))"
)
_DEFAULTS: dict[str, Any] = {
    "cluster.n_nodes": 32,
    "cluster.n_gpus_per_node": 8,
    "train_dataset.batch_size": 1,
    "gconfig.n_samples": 1,
    "gconfig.max_new_tokens": 16384,
    "gconfig.max_tokens": 32768,
    "actor.kl_ctl": 0.1,
    "actor.weight_update_mode": "xccl",
    "rollout.max_head_offpolicyness": 0,
    "vllm.max_num_seqs": 256,
    **dict.fromkeys(_FRACTIONS.values(), 0.9),
    **dict.fromkeys(_EAGER.values(), False),
    **dict.fromkeys(("actor.path", "actor.mb_spec.max_tokens_per_mb", "actor.backend", "rollout.backend")),
    **{f"{model}.ppo_n_minibatches": 4 for model in ("actor", "critic")},
    **{f"{model}.gradient_checkpointing": False for model in ("actor", "critic")},
    **{f"{model}.megatron.recompute_granularity": "full" for model in ("actor", "critic")},
}
_UNMODELLED: dict[str, tuple[str, Effect]] = {
    r".*\.use_lora": ("LoRA", "less state"),
    r".*\.(fp8_config\..*|quantization)": ("FP8 or quantized weights", "memory"),
    r".*\.fsdp\.offload_params": ("weights streamed from the host", "less memory"),
    r".*\.enable_tree_training": ("shared prefixes in training", "less memory"),
    r".*\.(enable_multimodal|freeze_vision.*)": ("images and a vision tower", "more memory"),
    r"teacher\.path": ("a teacher model", "more memory"),
    r".*max_turns|rollout\.(agent|openai)\.mode": ("multi-turn rollouts and tools", "time"),
    r"dynamic_bs": ("batches that filtering makes smaller", "time"),
}


@dataclass(frozen=True)
class _Backend:
    engine: str
    d: int = 1
    p: int = 1
    t: int = 1
    c: int = 1
    e: int = 1
    expert_tp: int = 1

    @classmethod
    def of(cls, layout: Layout, expert_tp: int | None) -> "_Backend":
        return cls(layout.engine, layout.dp, layout.pp, layout.tp, layout.cp, layout.ep, expert_tp or layout.tp)

    @property
    def devices(self) -> int:
        return self.d * self.p * self.t * self.c

    def __str__(self) -> str:
        dense = f"d{self.d}p{self.p}t{self.t}" + (f"c{self.c}" if self.c > 1 else "")
        if self.engine in _FRACTIONS or self.e == 1:
            return f"{self.engine}:{dense}"
        if self.expert_tp == 1:
            return f"{self.engine}:{dense}e{self.e}"
        replicas = max(1, self.devices // (self.p * self.expert_tp * self.e))
        return f"{self.engine}:(attn:{dense}|ffn:d{replicas}p{self.p}t{self.expert_tp}e{self.e})"


class Areal(Dialect):
    name, title, syntax = "areal", "AReaL", "overrides"
    releases = (Release("1.0", "4aef98d8"),)
    program = r"areal\.(infra\.)?launcher\.\w+"
    signature = r"allocation_mode|gconfig\..*|(actor|rollout)\.backend"
    defaults, unmodelled = _DEFAULTS, _UNMODELLED
    training_engines, rollout_engines = ("fsdp", "megatron"), ("sglang", "vllm")

    def job(self, config: Config, notes: Notes) -> Document:
        actor, rollout = _backend(config, "actor"), _backend(config, "rollout")
        models = {"actor": config.get("actor.path"), "reward": helpers.SOME_REWARD_FUNCTION}
        models |= {role: config.get(f"{_SECTIONS[role]}.path") or models["actor"] for role in _roles(config)[1:-1]}
        prompt = helpers.prompt_tokens(config, notes, "train_dataset.max_length")
        response = min(config.count("gconfig.max_new_tokens"), max(1, config.count("gconfig.max_tokens") - prompt))
        prompts, minibatches = config.count("train_dataset.batch_size"), config.count("actor.ppo_n_minibatches")
        samples = config.count("gconfig.n_samples")
        if "critic" in models and config.count("critic.ppo_n_minibatches") != minibatches:
            notes.unmodelled["a critic with other updates than the actor (critic.ppo_n_minibatches)"] = "time"
        if (config.optional("rollout.max_concurrent_rollouts") or prompts) < prompts:
            notes.unmodelled["fewer prompts in flight than a batch (rollout.max_concurrent_rollouts)"] = "time"
        if config.text("actor.weight_update_mode") == "disk":
            notes.unmodelled["weights sent through a disk (actor.weight_update_mode)"] = "time"
        for key in (f"{section}.dtype" for section in ("actor", "critic", "ref", *_FRACTIONS)):
            if config.text(key) == "float32":
                notes.unmodelled[f"weights in fp32 ({key})"] = "more memory"
        graph_sizes = _GRAPH_SIZES if rollout.engine == "sglang" else ()
        kl_coef = config.number("actor.kl_ctl") if "reference" in models else None
        return {
            "algorithm": helpers.algorithm_of("ppo" if "critic" in models else "grpo", kl_coef),
            "models": models,
            "cluster": {
                "nodes": config.count("cluster.n_nodes"),
                "devices_per_node": config.count("cluster.n_gpus_per_node"),
            },
            "batch": {
                "prompts": prompts,
                "samples_per_prompt": samples,
                "minibatches": min(minibatches, prompts * samples),
            },
            "lengths": {"prompt": prompt, "response": response},
            "training": {"staleness": config.optional("rollout.max_head_offpolicyness") or 0},
            "framework": {
                "recompute_logprobs": config.flag("actor.recompute_logprob") or config.flag("actor.use_decoupled_loss"),
                "expert_tp": actor.expert_tp if actor.e > 1 else None,
                **helpers.cuda_graphs(config, notes, _EAGER[rollout.engine], *graph_sizes),
                "running_sequences": helpers.running_sequences(config.optional(_RUNNING[rollout.engine])),
            },
        }

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        groups: dict[str, list[str]] = {}
        for role in _roles(config):
            groups.setdefault(leader := _leader(config, role), []).append(role)
            size, leaders = _backend(config, role).devices, _backend(config, leader).devices
            notes.require(
                size == leaders, f"the {role} has {size} GPUs, and is colocated with the {leader}'s {leaders}"
            )
        return [Pool(tuple(roles), _backend(config, leader).devices) for leader, roles in groups.items()]

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        rollout, shares = _backend(config, "rollout"), meshes["rollout"] == meshes["actor"]
        if config.is_on("actor.backend"):
            notes.require(
                not shares or config.text("actor.weight_update_mode") == "disk",
                "a colocated rollout needs actor.weight_update_mode=disk",
            )
        ep = config.optional("sglang.ep_size") if rollout.engine == "sglang" else None
        layout = CallEntry.model_validate(
            {"devices": meshes["rollout"], "tp": rollout.t, "pp": rollout.p, "ep": ep, "engine": rollout.engine}
        )
        calls = {GENERATE: rollout_entry(config, job, notes, _FRACTIONS[rollout.engine], layout)}
        for model in (model for model in job.shapes if model in _SECTIONS):
            sleeps = config.flag(f"{_SECTIONS[model]}.offload") or (shares and model == "actor")
            notes.require(not sleeps or config.flag("enable_offload"), "offloading and colocation need enable_offload")
            calls |= _model_calls(config, job, model, meshes[model], sleeps, notes)
        return calls

    def experiment(self, job: Job) -> Settings:
        batch = job.batch
        return {
            "actor.kl_ctl": job.algorithm.kl_coef,
            "actor.recompute_logprob": section_of(job).recompute_logprobs,
            "actor.use_decoupled_loss": section_of(job).recompute_logprobs and bool(job.training.staleness),
            "train_dataset.batch_size": batch.prompts,
            "train_dataset.max_length": job.lengths.prompt.max,
            "gconfig.n_samples": batch.samples_per_prompt,
            "gconfig.max_new_tokens": job.lengths.response.max,
            "gconfig.max_tokens": job.lengths.longest,
            **{f"{model}.ppo_n_minibatches": batch.minibatches for model in ("actor", "critic") if model in job.shapes},
            "rollout.max_head_offpolicyness": job.training.staleness,
        }

    def settings(self, job: Job, placements: Placements) -> Settings:
        section, rollout = section_of(job), placements[GENERATE]
        engine, actor_mesh = rollout.layout.engine, placements["actor_train"].layout.mesh
        settings: Settings = {
            "cluster.n_nodes": job.cluster.nodes,
            "cluster.n_gpus_per_node": job.cluster.devices_per_node,
            "enable_offload": rollout.layout.mesh == actor_mesh,
            "actor.weight_update_mode": "disk" if rollout.layout.mesh == actor_mesh else "xccl",
            "rollout.backend": str(_Backend.of(rollout.layout, None)),
            **_scheduling("rollout", rollout.layout.mesh == actor_mesh),
            "rollout.max_concurrent_rollouts": job.batch.prompts * (1 + job.training.staleness),
            _FRACTIONS[engine]: fraction_of(job, rollout),
            _RUNNING[engine]: helpers.most_running(job),
            _EAGER[engine]: not section.cuda_graphs,
            _CONTEXTS[engine]: job.lengths.longest + 1,
        }
        if engine == "sglang":
            settings |= {"sglang.ep_size": rollout.layout.ep, _GRAPH_SIZES[0]: section.cuda_graph_sequences}
        for model, call in (("actor", "actor_train"), ("critic", "critic_train"), ("reference", "reference_infer")):
            if not (placement := placements.get(call)):
                continue
            name, layout, sleeps = _SECTIONS[model], placement.layout, "weights" in placement.offload
            settings |= {
                f"{name}.path": helpers.model_name(job, model),
                f"{name}.backend": str(_Backend.of(layout, section.expert_tp)),
                f"{name}.mb_spec.max_tokens_per_mb": placement.options.micro_batch_tokens or job.lengths.longest,
                f"{name}.offload": sleeps,
                "enable_offload": settings["enable_offload"] or sleeps,
            }
            if model != "actor":
                settings |= _scheduling(name, layout.mesh == actor_mesh)
            if model != "reference":
                settings[f"{name}.gradient_checkpointing"] = placement.options.recompute == "full"
        return settings

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        models = [_SECTIONS[model] for model in job.shapes if model in _SECTIONS]
        yield from helpers.halved_or_doubled(config, *(f"{name}.mb_spec.max_tokens_per_mb" for name in models))
        yield from ({f"{name}.mb_spec.max_tokens_per_mb": job.lengths.longest} for name in models)
        yield from helpers.toggled(config, *(f"{name}.gradient_checkpointing" for name in models if name != "ref"))
        yield from ({f"{name}.offload": True, "enable_offload": True} for name in models)
        actor, rollout = _backend(config, "actor"), _backend(config, "rollout")
        yield from helpers.other_fractions(config, _FRACTIONS[rollout.engine])
        yield {_EAGER[rollout.engine]: False}
        yield from ({key: "null"} for key in _GRAPH_SIZES if config.is_on(key))
        pairs = [(other, rollout) for other in _recut(actor, "dc" if actor.engine == "fsdp" else "dptc")]
        pairs += [(actor, other) for other in _recut(rollout, "dt")]
        # Replicas move between the two, and give up devices that the cluster lacks.
        spare = job.cluster.devices - sum(pool.devices for pool in self.pools(config, Notes()))
        for d in sorted({actor.d // 2, actor.d - 1, actor.d, actor.d + 1, actor.d * 3 // 2, 2 * actor.d} - {0}):
            left = rollout.devices + spare + actor.devices - replace(actor, d=d).devices
            if replicas := max(0, left) // (rollout.t * rollout.p):
                pairs.append((replace(actor, d=d), replace(rollout, d=replicas)))
        for new_actor, new_rollout in pairs:
            if config.is_on("actor.backend"):
                yield {"actor.backend": str(new_actor), "rollout.backend": str(new_rollout)}
            else:
                joiner = "|" if _leader(config, "rollout") == "actor" else "+"
                yield {"allocation_mode": f"{new_rollout}{joiner}{new_actor}"}

    def doubled(self, config: Config) -> Settings:
        nodes = {"cluster.n_nodes": 2 * config.count("cluster.n_nodes")}
        actor, rollout = (replace(each, d=2 * each.d) for each in (_backend(config, r) for r in ("actor", "rollout")))
        return nodes | {"actor.backend": str(actor), "rollout.backend": str(rollout)}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        """Return the ways in which roles can share pools.

        A colocated rollout is left out: its weights go through a disk, whose time is not modelled.
        """
        trainers: list[list[tuple[str, ...]]] = [
            [MODELS],
            [("actor", "reference"), ("critic",)],
            [("actor",), ("critic",), ("reference",)],
        ]
        return [[*pools, ("rollout",)] for pools in trainers]

    def word(self, key: str) -> str:
        """Return a key as a command line has it. Hydra sees only the user's file, which need not have the key."""
        return f"++{key}"


def _roles(config: Config) -> list[str]:
    has_critic, has_reference = (any(key.startswith(f"{name}.") for key in config.given) for name in ("critic", "ref"))
    has_reference = has_reference and config.number("actor.kl_ctl") > 0
    is_present = {"actor": True, "critic": has_critic, "reference": has_reference, "rollout": True}
    return [role for role in is_present if is_present[role]]


def _allocation(config: Config) -> list[str]:
    """Return the parts of the older `allocation_mode`, with `+` between separate pools and `|` in a shared one."""
    return re.split(r"([+|])(?![^()]*\))", config.text("allocation_mode").replace(" ", ""))


def _backend(config: Config, role: str) -> _Backend:
    key = f"{_SECTIONS[role]}.backend"
    if role in ("critic", "reference") and not (config.is_on("actor.backend") and config.is_on(key)):
        return _backend(config, "actor")
    text = config.text(key).replace(" ", "")
    if not text and config.is_on("allocation_mode"):
        key, pieces = "allocation_mode", _allocation(config)[::2]
        text = next((piece for piece in pieces if piece.startswith(tuple(_FRACTIONS)) == (role == "rollout")), "")
    if not (match := _BACKEND.fullmatch(text)) or not (match["engine"] or key == "allocation_mode"):
        example = "sglang:d4t2" if role == "rollout" else "fsdp:d8 or megatron:d2p2t2"
        raise config.error(key, f"expected the {role}'s engine and degrees, as in {example}, not '{text:.60}'")
    dense, experts = (
        {letter: int(size) for letter, size in re.findall(r"([a-z])(\d+)", part or "")}
        for part in (match["degrees"] or match["attn"], match["ffn"])
    )
    engine = match["engine"] or ("megatron" if max(dense.get("p", 1), dense.get("e", 1)) > 1 else "fsdp")
    engines = tuple(_FRACTIONS) if role == "rollout" else ("fsdp", "megatron", "archon")
    if engine not in engines or not math.prod((*dense.values(), *experts.values())):
        raise config.error(key, f"expected one of {', '.join(engines)}, and degrees of at least 1, not '{text:.60}'")
    return _Backend(engine, **dense | ({"e": experts.get("e", 1), "expert_tp": experts.get("t", 1)} if experts else {}))


def _leader(config: Config, role: str) -> str:
    """Return the role whose devices this one uses."""

    def target(of: str) -> str:
        strategy = f"{_SECTIONS[of]}.scheduling_strategy"
        named = config.text(f"{strategy}.target") if config.text(f"{strategy}.type") == "colocation" else ""
        return next((other for other in _roles(config) if _SECTIONS[other] == named), of)

    if not config.is_on("actor.backend"):
        return role if role == "rollout" and "|" not in _allocation(config) else "actor"
    if role == "actor" or (role == "rollout" and target("actor") == "rollout"):
        return "actor"
    return target(target(role))


def _model_calls(config: Config, job: Job, model: str, mesh: range, sleeps: bool, notes: Notes) -> dict[str, CallEntry]:
    name, backend = _SECTIONS[model], _backend(config, model)
    if backend.engine == "megatron":
        layout = CallEntry(devices=mesh, tp=backend.t, pp=backend.p, cp=backend.c, ep=backend.e, engine="megatron")
        layout = entry(layout, sequence_parallel=True)
        helpers.check_experts(job, layout)
    else:
        notes.require(backend.engine == "archon" or backend.p == backend.e == 1, f"{name}: FSDP takes d, t and c only")
        if backend.engine == "archon" or backend.t > 1:
            notes.unmodelled[f"{backend}, which is priced as FSDP with context parallelism"] = "memory"
        layout = CallEntry(devices=mesh, cp=backend.c * backend.t * backend.p, engine="fsdp")
    notes.require(
        model != "actor" or job.batch.prompts % backend.d == 0,
        f"the actor's {backend.d} data-parallel ranks do not divide train_dataset.batch_size {job.batch.prompts}",
    )
    if tokens := config.optional(key := f"{name}.mb_spec.max_tokens_per_mb"):
        notes.require(tokens >= job.lengths.longest, f"{key} {tokens} does not hold {job.lengths.longest} tokens")
        budget = helpers.token_budget(job, tokens)
    else:
        count = max(config.optional(f"{name}.mb_spec.n_mbs") or 1, 2 * backend.p if backend.p > 1 else 1)
        budget = {"micro_batch_sequences": math.ceil(job.batch.samples / backend.d / count)}
    recompute = "full" if config.flag(f"{name}.gradient_checkpointing") else "none"
    if recompute == "full" and backend.engine == "megatron":
        recompute = helpers.megatron_recompute(config, notes, f"{name}.megatron.")
    return {
        f"{model}_infer": entry(layout, offload=parts(sleeps and model != "actor"), **budget),
        f"{model}_train": entry(layout, recompute=recompute, offload=parts(sleeps, sleeps, sleeps), **budget),
    }


def _scheduling(name: str, with_actor: bool) -> Settings:
    strategy = f"{name}.scheduling_strategy"
    if with_actor:
        return {f"{strategy}.type": "colocation", f"{strategy}.target": "actor"}
    return {f"{strategy}.type": "separation"}


def _recut(backend: _Backend, letters: str) -> Iterator[_Backend]:
    """Yield the same devices, with one degree halved and another doubled."""
    for less, more in permutations(letters, 2):
        if getattr(backend, less) % 2 == 0:
            yield replace(backend, **{less: getattr(backend, less) // 2, more: getattr(backend, more) * 2})
