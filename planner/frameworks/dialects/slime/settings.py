"""Writes a plan as slime's flags, and lists the small changes to them that are worth trying."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects import helpers, megatron
from realplan.planner.frameworks.dialects.base import PROGRAM, Placements
from realplan.planner.frameworks.dialects.helpers import among, section_of
from realplan.planner.frameworks.dialects.pools import MODELS, nodes_and_devices
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.dialects.slime import keys
from realplan.planner.frameworks.dialects.slime.releases import SlimeRelease
from realplan.planner.frameworks.dialects.slime.rollout import engine_moves, engine_settings
from realplan.planner.spec.job import Job


def experiment_settings(job: Job, release: SlimeRelease) -> Settings:
    section, algorithm, batch, staleness = section_of(job), job.algorithm, job.batch, job.training.staleness
    in_loss = algorithm.base == "grpo" and bool(algorithm.kl_coef)
    # Unlike the other options of the loss, GSPO decides whether log-probabilities are taken again.
    grouped = "gspo" if algorithm.importance_ratio == "sequence" else "grpo"
    return {
        **({PROGRAM: "train_async.py", "update-weights-interval": staleness} if staleness else {}),
        "advantage-estimator": "ppo" if algorithm.base == "ppo" else grouped,
        "use-kl-loss": in_loss,
        "kl-loss-coef": algorithm.kl_coef if in_loss else 0.0,
        "kl-coef": 0.0 if in_loss else algorithm.kl_coef,
        "use-rollout-logprobs": False,
        "rollout-batch-size": batch.prompts,
        "n-samples-per-prompt": batch.samples_per_prompt,
        "global-batch-size": batch.samples // batch.minibatches,
        keys.PROMPT: job.lengths.prompt.max,
        keys.RESPONSE: job.lengths.response.max,
        keys.CONTEXT: job.lengths.longest if release.caps_prompts_by_response or job.environment else None,
        **({keys.GENERATOR: "your_agent.generate"} if job.environment else {}),
        **({keys.FILTER: keys.EQUAL_REWARDS} if algorithm.dynamic_sampling else {}),
        **({keys.STARTED: section.started_prompts} if section.started_prompts else {}),
        **({keys.PARTIAL: True} if section.partial_rollouts else {}),
    }


def plan_settings(job: Job, placements: Placements) -> Settings:
    section, actor, rollout = section_of(job), placements["actor_train"], placements[GENERATE]
    shares, sleeps = rollout.layout.mesh.start == actor.layout.mesh.start, "weights" in actor.offload
    trainers = among(placements, "actor_train", "critic_train")
    passes = among(placements, *(f"{model}_infer" for model in MODELS)) or trainers
    recomputes = {trainer.options.recompute for trainer in trainers}
    settings: Settings = {"hf-checkpoint": helpers.model_name(job, "actor")}
    for model, trainer in zip(("actor", "critic"), trainers, strict=False):
        nodes, devices = nodes_and_devices(job, model, trainer.layout.mesh)
        settings |= {f"{model}-num-nodes": nodes, f"{model}-num-gpus-per-node": devices}
    settings |= {
        "num-gpus-per-node": job.cluster.devices_per_node,
        "colocate": shares,
        "rollout-num-gpus": None if shares else len(rollout.layout.mesh),
        "offload-train": sleeps and not shares,
        "no-offload-train": shares and not sleeps,
        "no-offload-rollout": not section.rollout_sleeps,
        **{flag: getattr(actor.layout, degree) for degree, flag in keys.DEGREES.items()},
        **dict(zip(keys.ENDS, megatron.stage_ends(actor.layout.stage_layers), strict=True)),
        "expert-tensor-parallel-size": section.expert_tp,
        "sequence-parallel": actor.options.sequence_parallel,
        **dict.fromkeys(keys.FULL_RECOMPUTE),
        "recompute-granularity": "selective" if "selective" in recomputes else None,
        **(keys.FULL_RECOMPUTE if "full" in recomputes else {}),
        **dict.fromkeys(("optimizer-cpu-offload", "use-precision-aware-optimizer"), section.host_optimizer),
        **engine_settings(job, rollout),
    }
    if actor.options.micro_batch_sequences:
        return settings | {"use-dynamic-batch-size": False, "micro-batch-size": helpers.sequences_of(*trainers)}
    return settings | {
        "micro-batch-size": None,
        "use-dynamic-batch-size": True,
        "max-tokens-per-gpu": helpers.tokens_per_device(job, *trainers),
        "log-probs-max-tokens-per-gpu": helpers.tokens_per_device(job, *passes),
    }


def moves(config: Config, job: Job) -> Iterator[Settings]:
    budget = "max-tokens-per-gpu" if config.flag("use-dynamic-batch-size") else "micro-batch-size"
    yield from helpers.halved_or_doubled(config, budget, *keys.DEGREES.values())
    yield {"use-dynamic-batch-size": True, "max-tokens-per-gpu": job.lengths.longest}
    yield {"sequence-parallel": True}
    if config.text("recompute-granularity") == "full":
        yield dict.fromkeys(keys.FULL_RECOMPUTE)
    yield keys.FULL_RECOMPUTE
    yield {"optimizer-cpu-offload": False}
    yield {"optimizer-cpu-offload": True, "use-precision-aware-optimizer": True}
    yield from engine_moves(config, job)
