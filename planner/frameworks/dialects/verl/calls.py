"""Reads each call's layout and options under verl's config, and the rules that verl asserts of them."""

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import Meshes
from realplan.planner.frameworks.dialects.helpers import entry, parts
from realplan.planner.frameworks.dialects.rollout import GENERATE, Context, rollout_entry
from realplan.planner.frameworks.dialects.verl.keys import (
    ASYNC,
    BUDGETS,
    DEGREES,
    FSDP,
    MEGATRON,
    MODE,
    MODEL,
    REWARD,
    ROLLOUT,
    TRAINERS,
    TRANSFORMER,
    budget_keys,
    checkpointing_key,
    context_degree,
    engine_of,
    ulysses_key,
)
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job


def read_calls(config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
    if config.text(MODE) == "separate_async":
        _check_separate(config, job, meshes, notes)
    calls = {GENERATE: _rollout(config, job, meshes["rollout"], notes)}
    for model in (model for model in ("actor", "critic", "reference") if model in job.shapes):
        calls |= _model_calls(config, job, model, meshes[model], notes)
    if "reward" in job.shapes:
        notes.assume("The reward model's server is priced as a plain pass, whose weights sleep on the host.")
        calls["reward_infer"] = CallEntry(
            devices=meshes["reward"],
            tp=config.count(f"{REWARD}.rollout.tensor_model_parallel_size"),
            offload=parts(weights=meshes["reward"] == meshes["actor"]),
            **helpers.token_budget(job, config.count(f"{REWARD}.rollout.max_num_batched_tokens")),
        )
        calls["reward_infer_greedy"] = calls["reward_infer"]
    return calls | {"actor_generate_greedy": calls[GENERATE]}


def _check_separate(config: Config, job: Job, meshes: Meshes, notes: Notes) -> None:
    notes.require(
        config.count(f"{ASYNC}.parameter_sync_step") == job.batch.minibatches,
        f"{ASYNC}.parameter_sync_step must be the {job.batch.minibatches} mini-batches of data.train_batch_size",
    )
    backend = f"{ROLLOUT}.checkpoint_engine.backend"
    notes.require(config.text(backend) != "naive", f"separate_async needs another {backend} than naive, such as nccl")
    notes.require(
        "reward" not in job.shapes or meshes["reward"] != meshes["actor"],
        f"separate_async needs {REWARD}.enable_resource_pool",
    )


def _rollout(config: Config, job: Job, mesh: range, notes: Notes) -> CallEntry:
    name = config.text(f"{ROLLOUT}.name")
    if not name:
        notes.assume(f"{ROLLOUT}.name is not set: taken as vllm, the default of older versions.")
    elif name not in ("vllm", "sglang"):
        notes.unmodelled[f"the rollout engine {name}, which is priced as vLLM"] = "time"
    tp, dp = config.count(f"{ROLLOUT}.tensor_model_parallel_size"), config.count(f"{ROLLOUT}.data_parallel_size")
    ep = config.optional(f"{ROLLOUT}.expert_parallel_size") or 1
    notes.require(config.count(f"{ROLLOUT}.pipeline_model_parallel_size") == 1, "the rollout cannot be pipelined")
    notes.require(len(mesh) % (tp * dp) == 0, f"rollout engines of {tp * dp} GPUs do not divide the {len(mesh)} GPUs")
    notes.require(
        ep in (1, tp * dp) or name == "trtllm",
        f"{ROLLOUT}.expert_parallel_size {ep} must be 1, or its tensor x data parallel size, {tp * dp}",
    )
    ep = tp * dp if ep > 1 and job.shapes["actor"].experts else 1
    layout = CallEntry(devices=mesh, tp=tp, ep=ep, engine="sglang" if name == "sglang" else "vllm")
    prefill_tokens = config.optional(f"{ROLLOUT}.max_num_batched_tokens")
    context = Context(f"{ROLLOUT}.max_model_len")
    return rollout_entry(config, job, notes, f"{ROLLOUT}.gpu_memory_utilization", layout, prefill_tokens, context)


def _fsdp_layout(config: Config, job: Job, model: str, mesh: range, notes: Notes) -> CallEntry:
    shape, cp = job.shapes[model], context_degree(config, model)
    notes.require(
        shape.heads % cp == 0 and not (shape.kv_heads % cp and cp % shape.kv_heads),
        f"{ulysses_key(config, model)} {cp} does not suit {shape.heads} heads and {shape.kv_heads} KV heads",
    )
    notes.require(cp == 1 or config.flag(f"{MODEL}.use_remove_padding"), "Ulysses needs use_remove_padding")
    return CallEntry(devices=mesh, cp=cp, engine="fsdp")


def _megatron_layout(config: Config, job: Job, model: str, mesh: range, notes: Notes) -> CallEntry:
    shape, actor = job.shapes[model], MEGATRON["actor"]
    tp, pp, cp, ep = (config.count(f"{actor}.{key}") for key in DEGREES.values())
    for key in DEGREES.values():
        if config.optional(f"{MEGATRON[model]}.{key}") not in (None, config.count(f"{actor}.{key}")):
            notes.assume(f"{MEGATRON[model]}.{key} has no effect: every model takes the actor's degrees.")
    first, last = (
        config.optional(f"{actor}.{TRANSFORMER}.num_layers_in_{end}_pipeline_stage") for end in ("first", "last")
    )
    # Counted as layers, the embedding and the loss each take the place of one.
    counted = [
        config.flag(f"{actor}.{TRANSFORMER}.account_for_{end}_in_pipeline_split") for end in ("embedding", "loss")
    ]
    if any(counted):
        first, last = ((shape.layers + sum(counted)) // pp - is_counted for is_counted in counted)
    stages = helpers.megatron_stages(shape.layers, pp, first, last)
    layout = CallEntry(
        devices=mesh, tp=tp, cp=cp, ep=ep if shape.experts else 1, stage_layers=stages, engine="megatron"
    )
    helpers.check_experts(job, layout)
    return entry(layout, sequence_parallel=config.flag(f"{MEGATRON[model]}.sequence_parallel"))


def _model_calls(config: Config, job: Job, model: str, mesh: range, notes: Notes) -> dict[str, CallEntry]:
    is_fsdp = engine_of(config) == "fsdp"
    layout = (_fsdp_layout if is_fsdp else _megatron_layout)(config, job, model, mesh, notes)
    engine = (FSDP if is_fsdp else MEGATRON)[model]
    # Under FSDP a frozen model always lives on the host.
    on_host = is_fsdp and (model == "reference" or config.flag(f"{engine}.offload_policy"))
    weights = on_host or config.flag(f"{engine}.param_offload")
    calls = {}
    if (infer := f"{model}_infer") in job.dataflow.names:
        budget = _budget(config, job, "critic_train" if model == "critic" else infer, layout, notes)
        calls[infer] = entry(layout, offload=parts(weights), **budget)
    if model in TRAINERS:
        if is_fsdp:
            recompute = "full" if config.flag(checkpointing_key(model)) else "none"
        else:
            recompute = helpers.megatron_recompute(config, notes, f"{engine}.{TRANSFORMER}.")
            if recompute == "none":
                notes.assume(f"Megatron ignores enable_gradient_checkpointing: the {model} recomputes nothing.")
        # FSDP frees gradients after an update, and Megatron's leave with the weights.
        offload = parts(weights, is_fsdp or weights, config.flag(f"{engine}.optimizer_offload"))
        budget = _budget(config, job, f"{model}_train", layout, notes)
        calls[f"{model}_train"] = entry(layout, recompute=recompute, offload=offload, **budget)
    return calls


def _budget(config: Config, job: Job, call: str, layout: CallEntry, notes: Notes) -> Document:
    assert layout.devices
    is_dynamic, tokens, sequences = budget_keys(config, call)
    cp = layout.cp or 1
    dp = max(1, len(layout.devices) // ((layout.tp or 1) * (layout.stages or 1) * cp))
    samples = job.batch.samples // (job.batch.minibatches if call.endswith("train") else 1)
    notes.require(samples % dp == 0, f"{call}: {dp} data-parallel ranks do not divide its batch of {samples} sequences")
    if config.flag(is_dynamic):
        if config.count(tokens) != config.count(BUDGETS[call][1]):
            notes.assume(f"{BUDGETS[call][1]} has no effect: the V1 trainer takes {tokens}, {config.count(tokens)}.")
        notes.require(
            config.count(tokens) * cp >= job.lengths.longest,
            f"{tokens} {config.count(tokens)} x {cp} does not hold a longest sequence, {job.lengths.longest} tokens",
        )
        return helpers.token_budget(job, config.count(tokens) * cp)
    for_all = sequences.removesuffix("_per_gpu")
    each, total = config.optional(sequences), config.optional(for_all)
    notes.require(bool(each) != bool(total), f"set one of {sequences} and {for_all}, or else {is_dynamic}")
    each = each or max(1, (total or 1) // dp)
    notes.require(
        samples // dp % each == 0 or not call.endswith("train"),
        f"{sequences} {each} does not divide a rank's {samples // dp} sequences of a mini-batch",
    )
    return {"micro_batch_sequences": each}
