"""Reads and writes slime's flags, Megatron's among them.

Every model has the actor's devices and layout, and SGLang generates.
"""

from collections.abc import Iterator
from typing import Any

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect, Meshes, Placements, Release
from realplan.planner.frameworks.dialects.helpers import among, entry, parts, section_of
from realplan.planner.frameworks.dialects.model_paths import shape_name
from realplan.planner.frameworks.dialects.pools import MODELS, ROLES, Pool, nodes_and_devices
from realplan.planner.frameworks.dialects.rollout import GENERATE, fraction_of, rollout_entry
from realplan.planner.frameworks.effects import Effect
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job

_DEGREES = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
}
_ENDS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
_FULL_RECOMPUTE = {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1}
_FRACTION = "sglang-mem-fraction-static"
_EAGER, _GRAPH_MOST, _GRAPH_SIZES = "sglang-disable-cuda-graph", "sglang-cuda-graph-max-bs", "sglang-cuda-graph-bs"
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*_DEGREES.values(), "actor-num-nodes", "rollout-num-gpus-per-engine", "micro-batch-size"), 1),
    **dict.fromkeys(("n-samples-per-prompt", "update-weights-interval"), 1),
    **dict.fromkeys(("actor-num-gpus-per-node", "num-gpus-per-node"), 8),
    **dict.fromkeys(("colocate", "use-dynamic-batch-size", "optimizer-cpu-offload", "sequence-parallel"), False),
    **dict.fromkeys(("hf-checkpoint", "rollout-num-gpus", "rollout-batch-size", "rollout-max-response-len")),
    **dict.fromkeys(("global-batch-size", "max-tokens-per-gpu", "offload-train", *_FULL_RECOMPUTE, *_ENDS)),
    "advantage-estimator": "grpo",
    "train-backend": "megatron",
    "optimizer-offload-fraction": 1.0,
    _FRACTION: 0.85,
    _EAGER: False,
}
_UNMODELLED: dict[str, tuple[str, Effect]] = {
    r"lora-rank": ("LoRA", "less state"),
    r"fp8-format|sglang-quantization|sglang-kv-cache-dtype": ("FP8 or quantized weights", "memory"),
    r"custom-generate-function-path|rollout-function-path": ("a custom rollout, with any turns and tools", "time"),
    r"partial-rollout|over-sampling-batch-size|dynamic-sampling-filter-path": ("partial or filtered rollouts", "time"),
    r"sglang-speculative-algorithm": ("speculative decoding", "time"),
    r"sglang-enable-dp-attention": ("data-parallel attention in SGLang", "time"),
    r"log-probs-chunk-size": ("log-probabilities in chunks", "less memory"),
    r"num-layers-per-virtual-pipeline-stage": ("interleaved stages", "time"),
    r"multimodal-keys": ("images and a vision tower", "more memory"),
    r"enable-mtp-training": ("multi-token prediction", "more memory"),
    r"use-opd|keep-old-actor": ("a teacher, or an older copy of the actor", "more memory"),
    r"only-train-params-name-list|freeze-params-name-list": ("frozen weights", "less memory"),
    r"megatron-config-path|sglang-config|custom-config-path": ("settings in another file", "memory"),
}
# Megatron's flags for a model's shape, and what config.json calls them.
_SHAPE = {
    "num-layers": "num_hidden_layers", "hidden-size": "hidden_size", "num-attention-heads": "num_attention_heads",
    "num-query-groups": "num_key_value_heads", "kv-channels": "head_dim", "ffn-hidden-size": "intermediate_size",
    "vocab-size": "vocab_size", "num-experts": "num_experts", "moe-router-topk": "num_experts_per_tok",
    "moe-ffn-hidden-size": "moe_intermediate_size",
}  # fmt: skip


class Slime(Dialect):
    name, title, syntax = "slime", "slime", "flags"
    releases = (Release("0.3", "624b824a"),)
    list_flags = (_GRAPH_SIZES,)
    program = r"(.*/)?train(_async)?\.py"
    signature = r"hf-checkpoint|rollout-num-gpus(-per-engine)?|actor-num-gpus-per-node"
    defaults, unmodelled = _DEFAULTS, _UNMODELLED
    training_engines, rollout_engines = ("megatron",), ("sglang",)
    variants = ({"host_optimizer": False}, {"host_optimizer": True})

    def job(self, config: Config, notes: Notes) -> Document:
        config.choice("train-backend", "megatron")
        prompts, samples = config.count("rollout-batch-size"), config.count("n-samples-per-prompt")
        steps, batch = config.optional("num-steps-per-rollout"), config.optional("global-batch-size")
        minibatches = steps or prompts * samples // (batch or prompts * samples)
        notes.require(
            minibatches and batch in (None, prompts * samples // minibatches),
            f"--global-batch-size {batch} does not divide a step's {prompts * samples} samples into its updates",
        )
        has_critic, kl_coef = config.text("advantage-estimator") == "ppo", config.number("kl-coef")
        reuses_logprobs = minibatches == 1 and not (
            kl_coef or has_critic or config.text("advantage-estimator") == "gspo"
        )
        in_loss = config.number("kl-loss-coef") if config.flag("use-kl-loss") else None
        if config.flag("optimizer-cpu-offload"):
            helpers.note_partial_offload(config, notes, "optimizer-offload-fraction")
        if _FRACTION not in config.given:
            notes.assume(f"SGLang chooses its own --{_FRACTION}: taken as {_DEFAULTS[_FRACTION]}.")
        return {
            "algorithm": helpers.algorithm_of("ppo" if has_critic else "grpo", kl_coef or in_loss),
            "models": {"actor": _model(config, notes), "reward": helpers.SOME_REWARD_FUNCTION},
            "cluster": {"devices_per_node": _node_devices(config)},
            "batch": {"prompts": prompts, "samples_per_prompt": samples, "minibatches": max(1, minibatches)},
            "lengths": {
                "prompt": helpers.prompt_tokens(config, notes, "rollout-max-prompt-len"),
                "response": config.count("rollout-max-response-len"),
            },
            "training": {"staleness": config.count("update-weights-interval") if _is_async(config) else 0},
            "framework": {
                "recompute_logprobs": not (reuses_logprobs or config.flag("use-rollout-logprobs")),
                "host_optimizer": config.flag("optimizer-cpu-offload"),
                "expert_tp": config.optional("expert-tensor-parallel-size"),
                "rollout_sleeps": not config.flag("no-offload-rollout"),
                **helpers.cuda_graphs(config, notes, _EAGER, _GRAPH_MOST, _GRAPH_SIZES),
                "running_sequences": helpers.running_sequences(config.optional("sglang-max-running-requests")),
            },
        }

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        devices = config.count("actor-num-nodes") * config.count("actor-num-gpus-per-node")
        if not config.flag("colocate"):
            return [Pool(MODELS, devices), Pool(("rollout",), config.count("rollout-num-gpus"))]
        notes.require(not _is_async(config), "train_async.py does not allow --colocate")
        if config.optional("rollout-num-gpus") not in (None, devices):
            notes.unmodelled["a colocated rollout on other GPUs than the actor's (--rollout-num-gpus)"] = "time"
        return [Pool(ROLES, devices)]

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        shape, mesh = job.shapes["actor"], meshes["actor"]
        tp, pp, cp, ep = (config.count(flag) for flag in _DEGREES.values())
        stages = helpers.megatron_stages(shape.layers, pp, *map(config.optional, _ENDS))
        layout = CallEntry(devices=mesh, tp=tp, cp=cp, ep=ep, stage_layers=stages, engine="megatron")
        layout = entry(layout, sequence_parallel=config.flag("sequence-parallel"))
        helpers.check_experts(job, layout)
        dp, minibatch = max(1, len(mesh) // (tp * pp * cp)), job.batch.samples // job.batch.minibatches
        if config.flag("use-dynamic-batch-size"):
            training, passing = (
                helpers.token_budget(job, cp * (config.optional(flag) or config.count("max-tokens-per-gpu")))
                for flag in ("max-tokens-per-gpu", "log-probs-max-tokens-per-gpu")
            )
            notes.require(minibatch >= dp, f"a global batch of {minibatch} is too small for {dp} data-parallel ranks")
        else:
            training = passing = {"micro_batch_sequences": (micro := config.count("micro-batch-size"))}
            notes.require(minibatch % (dp * micro) == 0, f"{dp} ranks x micro-batch {micro} do not divide {minibatch}")
        asked = config.flag("offload-train") or config.flag("offload")
        sleeps = asked or "critic" in job.shapes or (config.flag("colocate") and not config.flag("no-offload-train"))
        recompute = helpers.megatron_recompute(config, notes, "", "-")
        trainer = entry(layout, recompute=recompute, offload=parts(sleeps, sleeps, sleeps), **training)
        return {
            GENERATE: _rollout(config, job, meshes["rollout"], notes),
            # The reference's weights wait on the host, and take turns with the actor's.
            "reference_infer": entry(layout, offload=parts(weights=True), **passing),
            "critic_infer": entry(layout, offload=parts(weights=True), **passing),
            "actor_infer": entry(layout, **passing),
            "actor_train": trainer,
            "critic_train": trainer,
        }

    def experiment(self, job: Job) -> Settings:
        algorithm, batch, staleness = job.algorithm, job.batch, job.training.staleness
        in_loss = algorithm.name == "grpo" and bool(algorithm.kl_coef)
        return {
            **({PROGRAM: "train_async.py", "update-weights-interval": staleness} if staleness else {}),
            "advantage-estimator": "ppo" if algorithm.name == "ppo" else "grpo",
            "use-kl-loss": in_loss,
            "kl-loss-coef": algorithm.kl_coef if in_loss else 0.0,
            "kl-coef": 0.0 if in_loss else algorithm.kl_coef,
            "use-rollout-logprobs": False,
            "rollout-batch-size": batch.prompts,
            "n-samples-per-prompt": batch.samples_per_prompt,
            "global-batch-size": batch.samples // batch.minibatches,
            "rollout-max-prompt-len": job.lengths.prompt.max,
            "rollout-max-response-len": job.lengths.response.max,
        }

    def settings(self, job: Job, placements: Placements) -> Settings:
        section, actor, rollout = section_of(job), placements["actor_train"], placements[GENERATE]
        nodes, devices = nodes_and_devices(job, "actor", actor.layout.mesh)
        shares, sleeps = rollout.layout.mesh == actor.layout.mesh, "weights" in actor.offload
        trainers = among(placements, "actor_train", "critic_train")
        passes = among(placements, *(f"{model}_infer" for model in MODELS)) or trainers
        recomputes = {trainer.options.recompute for trainer in trainers}
        settings: Settings = {
            "hf-checkpoint": helpers.model_name(job, "actor"),
            "actor-num-nodes": nodes,
            "actor-num-gpus-per-node": devices,
            "num-gpus-per-node": job.cluster.devices_per_node,
            "colocate": shares,
            "rollout-num-gpus": None if shares else len(rollout.layout.mesh),
            "offload-train": sleeps and not shares,
            "no-offload-train": shares and not sleeps,
            "no-offload-rollout": not section.rollout_sleeps,
            **{flag: getattr(actor.layout, degree) for degree, flag in _DEGREES.items()},
            **dict(zip(_ENDS, helpers.stage_ends(actor.layout.stage_layers), strict=True)),
            "expert-tensor-parallel-size": section.expert_tp,
            "sequence-parallel": actor.options.sequence_parallel,
            "recompute-granularity": "selective" if "selective" in recomputes else None,
            **(_FULL_RECOMPUTE if "full" in recomputes else {}),
            **dict.fromkeys(("optimizer-cpu-offload", "use-precision-aware-optimizer"), section.host_optimizer),
            "rollout-num-gpus-per-engine": rollout.layout.tp * rollout.layout.pp,
            "sglang-pp-size": rollout.layout.pp if rollout.layout.pp > 1 else None,
            "sglang-ep-size": rollout.layout.ep if rollout.layout.ep > 1 else None,
            "sglang-max-running-requests": helpers.most_running(job),
            _EAGER: not section.cuda_graphs,
            _GRAPH_MOST: section.cuda_graph_sequences,
            _FRACTION: fraction_of(job, rollout),
        }
        if actor.options.micro_batch_sequences:
            return settings | {"micro-batch-size": helpers.sequences_of(*trainers)}
        return settings | {
            "use-dynamic-batch-size": True,
            "max-tokens-per-gpu": helpers.tokens_per_device(job, *trainers),
            "log-probs-max-tokens-per-gpu": helpers.tokens_per_device(job, *passes),
        }

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        is_dynamic = config.flag("use-dynamic-batch-size")
        budget = "max-tokens-per-gpu" if is_dynamic else "micro-batch-size"
        yield from helpers.halved_or_doubled(config, budget, *_DEGREES.values(), "rollout-num-gpus-per-engine")
        yield {"use-dynamic-batch-size": True, "max-tokens-per-gpu": job.lengths.longest}
        yield dict.fromkeys(_FULL_RECOMPUTE) if config.text("recompute-granularity") == "full" else _FULL_RECOMPUTE
        on_host = config.flag("optimizer-cpu-offload")
        yield {"optimizer-cpu-offload": not on_host} | ({} if on_host else {"use-precision-aware-optimizer": True})
        yield from helpers.other_fractions(config, _FRACTION)
        yield from ({flag: None} for flag in (_EAGER, _GRAPH_MOST, _GRAPH_SIZES) if config.is_on(flag))

    def doubled(self, config: Config) -> Settings:
        return {"actor-num-nodes": 2 * config.count("actor-num-nodes")}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        apart: list[tuple[str, ...]] = [MODELS, ("rollout",)]
        return [apart] if job.training.staleness else [[ROLES], apart]


def _is_async(config: Config) -> bool:
    return str(config.get(PROGRAM)).endswith("train_async.py")


def _node_devices(config: Config) -> int:
    if config.flag("colocate") and "num-gpus-per-node" not in config.given:
        return config.count("actor-num-gpus-per-node")
    return config.count("num-gpus-per-node")


def _model(config: Config, notes: Notes) -> Any:
    """Return the model by its name where that is known, and otherwise from Megatron's flags."""
    path = config.get("hf-checkpoint")
    if shape_name(str(path)) or "num-layers" not in config.given or config.flag("multi-latent-attention"):
        return path
    if config.is_on("spec") or config.is_on("moe-shared-expert-intermediate-size"):
        notes.unmodelled["custom layers or shared experts, which the shape leaves out"] = "memory"
    keys: Document = {key: config.optional(flag) for flag, key in _SHAPE.items() if config.optional(flag)}
    return keys | {"tie_word_embeddings": not config.flag("untie-embeddings-and-output-weights")}


def _sglang(config: Config, *names: str) -> int:
    return max(config.optional(f"sglang-{name}-size") or 1 for name in names)


def _rollout(config: Config, job: Job, mesh: range, notes: Notes) -> CallEntry:
    devices, pp = config.count("rollout-num-gpus-per-engine"), _sglang(config, "pp", "pipeline-parallel")
    notes.require(devices % pp == 0, f"SGLang's {pp} stages do not divide an engine's {devices} GPUs")
    notes.require(len(mesh) % devices == 0, f"engines of {devices} GPUs do not divide the rollout's {len(mesh)}")
    tp, ep = max(1, devices // pp), _sglang(config, "ep", "expert-parallel")
    if config.flag("sglang-enable-dp-attention"):
        tp, ep = max(1, tp // _sglang(config, "dp", "data-parallel")), tp
    layout = CallEntry(devices=mesh, tp=tp, pp=pp, ep=ep if job.shapes["actor"].experts else 1, engine="sglang")
    return rollout_entry(config, job, notes, _FRACTION, layout)
