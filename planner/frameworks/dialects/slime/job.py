"""Reads slime's flags as a job, its pools and its calls."""

from pathlib import Path
from typing import Any

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import helpers, megatron
from realplan.planner.frameworks.dialects.base import Meshes
from realplan.planner.frameworks.dialects.drafting import sglang_drafts, with_drafts
from realplan.planner.frameworks.dialects.helpers import entry, parts
from realplan.planner.frameworks.dialects.model_paths import has_config, model_like, shape_name
from realplan.planner.frameworks.dialects.pools import MODELS, Pool
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.dialects.slime import keys
from realplan.planner.frameworks.dialects.slime.releases import SlimeRelease
from realplan.planner.frameworks.dialects.slime.rollout import engine_section, generation
from realplan.planner.frameworks.dialects.slime.rules import layout_rules, missing_flags, rules, shape_rules
from realplan.planner.frameworks.dialects.slime.unmodelled import unmodelled_values
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.io.documents import Document
from realplan.planner.models.catalog import SHAPES
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job

# With any of these, the old log-probabilities take a pass of their own.
_NEED_OLD_LOGPROBS = ("kl-coef", "get-mismatch-metrics", "keep-old-actor", "use-opd")
# With any of these, the flags for sizes do not describe the model.
_BEYOND_THE_SIZES = ("spec", "moe-shared-expert-intermediate-size", "multi-latent-attention")


def read_job(config: Config, release: SlimeRelease, notes: Notes) -> Document:
    config.choice("train-backend", "megatron")
    config.choice("loss-type", "policy_loss", "custom_loss")
    for rule in rules(config, release):
        notes.require(*rule)
    for flags in missing_flags(config):
        # A launch that names no data is an excerpt, such as an export.
        if config.is_on("prompt-data"):
            notes.require(False, f"it needs {flags}")
        else:
            notes.assume(f"slime also needs {flags}, which is taken to be given elsewhere.")
    for key, meaning, effect in unmodelled_values(config):
        notes.unmodelled[f"{meaning} ({config.name(key)})"] = effect
    if config.flag("optimizer-cpu-offload"):
        megatron.note_partial_offload(config, notes, "optimizer-offload-fraction")
    in_loss = config.number("kl-loss-coef") if config.flag("use-kl-loss") else None
    name, batch = "ppo" if keys.has_critic(config) else "grpo", _batch(config, release, notes)
    algorithm = helpers.algorithm_of(name, config.number("kl-coef") or in_loss)
    document = {
        "algorithm": helpers.with_filter(algorithm, batch, config.is_on(keys.FILTER)),
        "models": {"actor": _model(config, notes), "reward": helpers.SOME_REWARD_FUNCTION},
        "cluster": {"devices_per_node": _node_devices(config)},
        "batch": batch,
        "lengths": _lengths(config, release, notes),
        "training": {"staleness": config.count("update-weights-interval") if keys.is_async(config) else 0},
        "framework": {
            "recompute_logprobs": _recomputes_logprobs(config, release, batch["minibatches"]),
            "host_optimizer": config.flag("optimizer-cpu-offload"),
            "expert_tp": config.optional("expert-tensor-parallel-size"),
            **engine_section(config, _rollout_devices(config, release), notes),
            "partial_rollouts": config.flag(keys.PARTIAL) or None,
            **helpers.started_prompts(config, keys.STARTED, "rollout-batch-size"),
        },
    }
    if config.is_on(keys.FILTER) and not helpers.is_filtered(document):
        notes.unmodelled[f"generating again for filtered groups (--{keys.FILTER})"] = "time"
    elif str(config.get(keys.FILTER)).endswith("_with_fallback"):
        notes.unmodelled[f"filtered groups that are kept after all (--{keys.FILTER})"] = "time"
    return with_drafts(document, sglang_drafts(config, notes, keys.of_drafts))


def _batch(config: Config, release: SlimeRelease, notes: Notes) -> Document:
    samples = keys.step_samples(config)
    batch = samples if config.flag("use-dynamic-global-batch-size") else keys.global_batch(config)
    updates, rest = divmod(samples, batch)
    if not any(map(config.is_on, ("global-batch-size", "num-steps-per-rollout", "use-dynamic-global-batch-size"))):
        notes.assume(f"Without --global-batch-size, Megatron takes {batch}, so a step makes {updates} updates.")
    if updates and rest and release.drops_the_rest:
        notes.assume(f"A step makes {updates} updates of {batch} samples, and drops the other {rest}. All are priced.")
    prompts, group = config.count("rollout-batch-size"), config.count("n-samples-per-prompt")
    return {"prompts": prompts, "samples_per_prompt": group, "minibatches": max(1, updates)}


def _lengths(config: Config, release: SlimeRelease, notes: Notes) -> Document:
    """Return a job's `lengths`. To slime, a context length only caps the prompt. A custom rollout stops at it too."""
    prompt, context = config.optional(keys.PROMPT), config.optional(keys.CONTEXT)
    if context and keys.has_custom_rollout(config):
        prompt = prompt if prompt and prompt < context - 1 else min(helpers.ASSUMED_PROMPT_TOKENS, max(1, context // 2))
        notes.assume(
            f"The custom rollout is taken to fill the {context:,} tokens of --{keys.CONTEXT} and no more: "
            f"{prompt:,} are the prompt, and the rest are its turns and what tools return."
        )
        return {"prompt": prompt, "response": max(1, context - prompt)}
    response = config.count(keys.RESPONSE)
    if keys.has_custom_rollout(config):
        notes.assume(
            f"--{keys.RESPONSE} is taken to cap all the turns of the custom rollout together. slime only passes it on, "
            "so that code may allow more (--set lengths.response.max=N)."
        )
    if not prompt and (context or release.caps_prompts_by_response):
        prompt = max(1, (context or response) - 1)
    return {"prompt": prompt or helpers.prompt_tokens(config, notes, keys.PROMPT), "response": response}


def _recomputes_logprobs(config: Config, release: SlimeRelease, updates: int) -> bool:
    if config.flag("use-rollout-logprobs"):
        return config.flag("get-mismatch-metrics")
    records_routing = config.flag("use-routing-replay") and not config.flag("use-rollout-routing-replay")
    is_plain = config.text("advantage-estimator") not in ("ppo", "gspo") and config.text("loss-type") == "policy_loss"
    is_needed = updates > 1 or records_routing or not is_plain or any(map(config.is_on, _NEED_OLD_LOGPROBS))
    return is_needed or not release.reuses_logprobs


def _node_devices(config: Config) -> int:
    if config.flag("colocate") and "num-gpus-per-node" not in config.given:
        return config.count("actor-num-gpus-per-node")
    return config.count("num-gpus-per-node")


def _model(config: Config, notes: Notes) -> Any:
    """Return the model by its name where that is known, and otherwise from Megatron's flags."""
    path = config.get("hf-checkpoint")
    if shape_name(str(path)) or "num-layers" not in config.given:
        return path
    if any(map(config.is_on, _BEYOND_THE_SIZES)):
        if has_config(str(path)):
            return path
        if known := _built_in_with_sizes(config):
            notes.assume(f"By Megatron's flags, the actor has the shape of {known} (--set models.actor=...).")
            return model_like(known, readable(str(path or known)), "actor", notes)
        if config.flag("multi-latent-attention"):
            return path
        notes.unmodelled["custom layers or shared experts, which the shape leaves out"] = "memory"
    given = (flag for flag in keys.SHAPE if flag in config.given and config.optional(flag))
    shape: Document = {keys.SHAPE[flag]: config.optional(flag) for flag in given}
    return shape | {"tie_word_embeddings": not config.flag("untie-embeddings-and-output-weights")}


def _built_in_with_sizes(config: Config) -> str | None:
    """Return the first built-in model that has the sizes of Megatron's flags."""
    flags = ("num-layers", "hidden-size", "num-attention-heads", "vocab-size", "num-experts")
    sizes = tuple(map(config.optional, flags))
    for name, shape in SHAPES.items():
        if sizes == (shape.layers, shape.hidden, shape.heads, shape.vocab, shape.experts and shape.experts.count):
            return name
    return None


def _own_critic_devices(config: Config, release: SlimeRelease) -> int:
    return keys.devices_of(config, "critic") if keys.has_critic(config) and not release.critic_takes_turns else 0


def _rollout_devices(config: Config, release: SlimeRelease) -> int:
    if config.flag("colocate"):
        return keys.devices_of(config, "actor") + _own_critic_devices(config, release)
    return config.count("rollout-num-gpus")


def read_pools(config: Config, release: SlimeRelease, notes: Notes) -> list[Pool]:
    devices, critics = keys.devices_of(config, "actor"), _own_critic_devices(config, release)
    models = tuple(model for model in MODELS if not (critics and model == "critic"))
    others = [Pool(("critic",), critics)] if critics else []
    if not config.flag("colocate"):
        return [Pool(models, devices), *others, Pool(("rollout",), config.count("rollout-num-gpus"))]
    if release.sizes_colocated_rollout and config.optional("rollout-num-gpus") not in (None, devices):
        notes.unmodelled["a colocated rollout on other GPUs than the actor's (--rollout-num-gpus)"] = "time"
    return [Pool(("rollout", *models), devices), *others]


def read_calls(config: Config, release: SlimeRelease, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
    if _is_the_checkpoints(config, job):
        for rule in shape_rules(config, release, job.shapes["actor"]):
            notes.require(*rule)
    training = passing = {"micro_batch_sequences": config.count("micro-batch-size")}
    if config.flag("use-dynamic-batch-size") and (tokens := config.optional("max-tokens-per-gpu")):
        training, passing = (
            helpers.token_budget(job, config.count(keys.DEGREES["cp"]) * each)
            for each in (tokens, config.optional("log-probs-max-tokens-per-gpu") or tokens)
        )
    takes_turns = "critic" in job.shapes and release.critic_takes_turns
    asked = config.flag("offload-train") or config.flag("offload")
    sleeps = asked or takes_turns or (config.flag("colocate") and not config.flag("no-offload-train"))
    is_selective = config.flag("recompute-activations")
    recompute = "selective" if is_selective else megatron.read_recompute(config, notes, "recompute-")
    calls = {}
    for model in (model for model in ("actor", "critic") if model in job.shapes):
        layout = _layout(config, release, job, meshes[model], notes)
        calls[f"{model}_train"] = entry(layout, recompute=recompute, offload=parts(sleeps, sleeps, sleeps), **training)
        calls[f"{model}_infer"] = entry(layout, offload=parts(weights=model == "critic" and sleeps), **passing)
    # The reference's weights wait on the host, and take turns with the actor's.
    calls["reference_infer"] = entry(calls["actor_infer"], offload=parts(weights=True))
    # A colocated rollout also takes a critic's own GPUs, which follow the actor's.
    first = meshes["rollout"].start
    return calls | {GENERATE: generation(config, job, range(first, first + _rollout_devices(config, release)), notes)}


def _is_the_checkpoints(config: Config, job: Job) -> bool:
    """Say whether the actor's shape is that of `--hf-checkpoint`, and not from the flags or from `--set`."""
    actor, path = job.models.actor, readable(str(config.get("hf-checkpoint")))
    return actor.name == path or actor.path == Path(path).absolute()


def _layout(config: Config, release: SlimeRelease, job: Job, mesh: range, notes: Notes) -> CallEntry:
    shape = job.shapes["actor"]
    for rule in layout_rules(config, release, shape, len(mesh)):
        notes.require(*rule)
    tp, pp, cp, ep = (config.count(flag) for flag in keys.DEGREES.values())
    ends, counted = [*map(config.optional, keys.ENDS)], keys.counted_ends(config)
    stages = megatron.stage_layers(shape.layers, pp, ends, counted, config.is_on("pipeline-model-parallel-layout"))
    megatron.check_sequence_parallel(config, notes, "sequence-parallel", shape, tp)
    megatron.check_virtual_stages(config, notes, "num-virtual-stages-per-pipeline-rank", stages, counted)
    layout = CallEntry(devices=mesh, tp=tp, cp=cp, ep=ep, stage_layers=stages, engine="megatron")
    layout = entry(layout, sequence_parallel=config.flag("sequence-parallel"))
    megatron.check_experts(job, layout)
    return layout
