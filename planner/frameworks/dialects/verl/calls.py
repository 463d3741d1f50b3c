"""Reads each call's layout and options under verl's config."""

from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects import helpers, megatron
from realplan.planner.frameworks.dialects.base import Meshes
from realplan.planner.frameworks.dialects.helpers import entry, parts
from realplan.planner.frameworks.dialects.rollout import GENERATE, Context, rollout_entry
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.drafts import read_drafts
from realplan.planner.frameworks.dialects.verl.keys import (
    BUDGETS,
    DEGREES,
    FSDP,
    MEGATRON,
    MODEL,
    REWARD,
    ROLLOUT,
    SECTIONS,
    TRAINERS,
    TRANSFORMER,
    ULYSSES,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch, checkpointing_key
from realplan.planner.frameworks.dialects.verl.rules import check_budget
from realplan.planner.io.documents import Document
from realplan.planner.report.source import OTHER_ENGINE
from realplan.planner.spec.call_entry import CallEntry, Recompute
from realplan.planner.spec.job import Job

_PASSES = [call for call in BUDGETS if call.endswith("infer")]


def read_calls(launch: Launch, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
    calls = {GENERATE: _rollout(launch, job, meshes["rollout"], notes)}
    for model in (model for model in SECTIONS if model in job.shapes):
        if model == "reward" and launch.serves_reward:
            calls["reward_infer"] = _reward_server(launch, job, meshes, notes)
        else:
            calls |= _model_calls(launch, job, model, meshes[model], notes)
    return calls | {f"{name}_greedy": calls[name] for name in (GENERATE, "reward_infer") if name in calls}


def _reward_server(launch: Launch, job: Job, meshes: Meshes, notes: Notes) -> CallEntry:
    notes.assume("The reward model's server is priced as a plain pass, whose weights sleep on the host.")
    return CallEntry(
        devices=meshes["reward"],
        tp=launch.config.count(f"{REWARD}.rollout.tensor_model_parallel_size"),
        offload=parts(weights=meshes["reward"] == meshes["actor"]),
        **helpers.token_budget(job, launch.config.count(f"{REWARD}.rollout.max_num_batched_tokens")),
    )


def _rollout(launch: Launch, job: Job, mesh: range, notes: Notes) -> CallEntry:
    config, name = launch.config, launch.config.text(f"{ROLLOUT}.name")
    if name and not name.startswith(("vllm", "sglang")):
        notes.unmodelled[OTHER_ENGINE.format(name)] = "time"
    tp, dp = config.count(f"{ROLLOUT}.tensor_model_parallel_size"), config.count(f"{ROLLOUT}.data_parallel_size")
    ep = config.optional(f"{ROLLOUT}.expert_parallel_size") or 1
    notes.require(len(mesh) % (tp * dp) == 0, f"rollout engines of {tp * dp} GPUs do not divide the {len(mesh)} GPUs")
    notes.require(
        ep in (1, tp * dp) or name == "trtllm",
        f"{ROLLOUT}.expert_parallel_size {ep} must be 1, or its tensor x data parallel size, {tp * dp}",
    )
    if dp > 1 and name == "vllm" and not launch.has(releases.IN_PROCESS_ROLLOUT):
        node = config.count(f"{ROLLOUT if launch.has_rollout_pool else 'trainer'}.n_gpus_per_node")
        notes.require(
            node % tp == 0, f"a rollout with data parallelism needs its TP {tp} to divide a node's {node} GPUs"
        )
    ep = tp * dp if ep > 1 and job.shapes["actor"].experts else 1
    drafts = read_drafts(launch, notes)
    layout = CallEntry(devices=mesh, tp=tp, ep=ep, engine=launch.rollout_engine, draft_tokens=drafts and drafts.tokens)
    prefill_tokens = config.optional(f"{ROLLOUT}.max_num_batched_tokens")
    fraction = f"{ROLLOUT}.gpu_memory_utilization"
    return rollout_entry(config, job, notes, fraction, layout, prefill_tokens, _context(launch))


def _context(launch: Launch) -> Context:
    key = f"{ROLLOUT}.max_model_len"
    overridden = (f"{MODEL}.override_config.{section}max_position_embeddings" for section in ("", "model_config."))
    positions = next(filter(None, map(launch.config.optional, overridden)), None)
    if launch.has(releases.IN_PROCESS_ROLLOUT):
        return Context(key, "sequence", "sequence", positions=positions)
    if launch.has(releases.IGNORES_MAX_MODEL_LEN):
        return Context(None, "positions", counts_scaling=False, positions=positions)
    return Context(key, "positions", "context", counts_scaling=False, positions=positions)


def _fsdp_layout(launch: Launch, job: Job, model: str, mesh: range, notes: Notes) -> CallEntry:
    config, key = launch.config, launch.ulysses_key(model)
    shape, cp = job.shapes[model], config.count(key)
    notes.require(
        shape.heads % cp == 0 and not (shape.kv_heads % cp and cp % shape.kv_heads),
        f"{config.name(key)} {cp} does not suit {shape.heads} heads and {shape.kv_heads} KV heads",
    )
    notes.require(cp == 1 or launch.packs(model), f"Ulysses needs {launch.packing_key(model)}")
    if model == "actor" and (group := helpers.section_of(job).shard_devices):
        notes.require(
            group >= len(mesh) or len(mesh) % group == 0,
            f"{FSDP[model]}.fsdp_size {group} does not divide the actor's {len(mesh)} GPUs",
        )
    for other in (f"{section[model]}.{ULYSSES}" for section in (SECTIONS, FSDP)):
        if config.count(other) not in (1, cp):
            notes.assume(f"{config.name(other)} has no effect: these workers take {config.name(key)}, {cp}.")
    return CallEntry(devices=mesh, cp=cp, engine="fsdp")


def _megatron_layout(launch: Launch, job: Job, model: str, mesh: range, notes: Notes) -> CallEntry:
    config, shape, actor = launch.config, job.shapes[model], MEGATRON["actor"]
    tp, pp, cp, ep = (config.count(f"{actor}.{key}") for key in DEGREES.values())
    for key, degree in zip(DEGREES.values(), (tp, pp, cp, ep), strict=True):
        if (own := f"{MEGATRON[model]}.{key}") in config.given and config.optional(own) != degree:
            notes.assume(f"{own} has no effect: every model takes the actor's degrees.")
    overrides = f"{actor}.{TRANSFORMER}"
    ends = [config.optional(f"{overrides}.num_layers_in_{end}_pipeline_stage") for end in ("first", "last")]
    counted = [config.flag(f"{overrides}.account_for_{end}_in_pipeline_split") for end in ("embedding", "loss")]
    has_layout = config.is_on(f"{overrides}.pipeline_model_parallel_layout")
    stages = megatron.stage_layers(shape.layers, pp, ends, counted, has_layout)
    if not has_layout:
        megatron.check_virtual_stages(config, notes, f"{actor}.virtual_pipeline_model_parallel_size", stages, counted)
    layout = CallEntry(
        devices=mesh, tp=tp, cp=cp, ep=ep if shape.experts else 1, stage_layers=stages, engine="megatron"
    )
    megatron.check_experts(job, layout)
    if model in TRAINERS:
        megatron.check_sequence_parallel(config, notes, f"{MEGATRON[model]}.sequence_parallel", shape, tp)
    return entry(layout, sequence_parallel=config.flag(f"{MEGATRON[model]}.sequence_parallel"))


def _model_calls(launch: Launch, job: Job, model: str, mesh: range, notes: Notes) -> dict[str, CallEntry]:
    config, is_fsdp = launch.config, not launch.is_megatron
    layout = (_fsdp_layout if is_fsdp else _megatron_layout)(launch, job, model, mesh, notes)
    engine = (FSDP if is_fsdp else MEGATRON)[model]
    # Under FSDP a frozen model always lives on the host.
    on_host = is_fsdp and (model not in TRAINERS or config.flag(f"{engine}.offload_policy"))
    weights = on_host or config.flag(f"{engine}.param_offload")
    calls = {}
    for infer in (call.name for call in job.dataflow.calls if call.model == model and call.name in _PASSES):
        calls[infer] = entry(layout, offload=parts(weights), **_budget(launch, job, infer, layout, notes))
    if model in TRAINERS:
        # FSDP frees gradients after an update, and Megatron's leave with the weights.
        offload = parts(weights, is_fsdp or weights, config.flag(f"{engine}.optimizer_offload"))
        budget = _budget(launch, job, f"{model}_train", layout, notes)
        calls[f"{model}_train"] = entry(layout, recompute=_recompute(launch, model, notes), offload=offload, **budget)
    return calls


def _recompute(launch: Launch, model: str, notes: Notes) -> Recompute:
    config = launch.config
    if not launch.is_megatron:
        return "full" if config.flag(checkpointing_key(model)) else "none"
    prefix = launch.recompute_prefix(model)
    recompute = megatron.read_recompute(config, notes, prefix)
    if recompute == "full":
        megatron.note_incomplete_recompute(config, notes, f"{prefix}method", f"{prefix}num_layers")
    elif recompute == "none":
        notes.assume(f"The {model} recomputes nothing: Megatron goes by {prefix}granularity.")
    return recompute


def _budget(launch: Launch, job: Job, call: str, layout: CallEntry, notes: Notes) -> Document:
    assert layout.devices
    config, budget, cp = launch.config, launch.budget(call), layout.cp or 1
    dp = max(1, len(layout.devices) // ((layout.tp or 1) * (layout.stages or 1) * cp))
    check_budget(launch, job, call, dp, notes)
    if not launch.is_dynamic(call):
        total = config.optional(budget.sequences_of_all) or 1
        return {"micro_batch_sequences": config.optional(budget.sequences) or max(1, total // dp)}
    tokens = config.count(budget.tokens)
    if call == "critic_train" and not config.flag(budget.is_dynamic):
        notes.assume(f"{budget.sequences} has no effect: the engine workers take {budget.tokens}, {tokens}.")
    elif call == "critic_train" and tokens != config.count(BUDGETS[call].tokens):
        notes.assume(f"{BUDGETS[call].tokens} has no effect: the V1 trainer takes {budget.tokens}, {tokens}.")
    return helpers.token_budget(job, tokens * cp)
