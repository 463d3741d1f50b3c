"""Reads each call's layout, budgets and offloading from AReaL's config."""

import math

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import helpers, megatron
from realplan.planner.frameworks.dialects.areal.allocation import Allocation
from realplan.planner.frameworks.dialects.areal.backends import Backend
from realplan.planner.frameworks.dialects.areal.keys import CONTEXTS, FRACTIONS, SECTIONS, attention_replicas
from realplan.planner.frameworks.dialects.areal.unmodelled import note_smaller_rollout
from realplan.planner.frameworks.dialects.base import Meshes
from realplan.planner.frameworks.dialects.helpers import entry, parts
from realplan.planner.frameworks.dialects.rollout import GENERATE, Context, rollout_entry
from realplan.planner.frameworks.effects import Effect
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job


def read_calls(allocation: Allocation, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
    config = allocation.config
    calls = {GENERATE: _rollout(config, job, allocation.backends["rollout"], meshes["rollout"], notes)}
    for model in (model for model in allocation.models if model in job.shapes):
        name, backend = SECTIONS[model], allocation.backends[model]
        layout, budget = _layout(job, model, backend, meshes[model], notes), _budget(config, job, name, backend, notes)
        makes_room = model == "actor" and allocation.is_colocated and allocation.release.offloads
        sleeps = makes_room or config.flag(f"{name}.offload")
        recompute = "full" if config.flag(f"{name}.gradient_checkpointing") else "none"
        if recompute == "full" and backend.engine == "megatron":
            recompute = megatron.read_recompute(config, notes, f"{name}.megatron.recompute_")
        calls[f"{model}_infer"] = entry(layout, offload=parts(sleeps and model != "actor"), **budget)
        calls[f"{model}_train"] = entry(layout, recompute=recompute, offload=parts(sleeps, sleeps, sleeps), **budget)
    return calls


def fewest_micro_batches(config: Config, name: str, backend: Backend) -> int:
    """Return into how many micro-batches a replica cuts each pass, however small that is."""
    for_the_pipeline = 2 * backend.p if backend.engine == "megatron" and backend.p > 1 else 1
    return max(config.optional(f"{name}.mb_spec.n_mbs") or 1, for_the_pipeline)


def _rollout(config: Config, job: Job, backend: Backend, mesh: range, notes: Notes) -> CallEntry:
    tp, ep = _sglang_degrees(config, job, backend.t, notes) if backend.engine == "sglang" else (backend.t, None)
    layout = CallEntry.model_validate({"devices": mesh, "tp": tp, "pp": backend.p, "ep": ep, "engine": backend.engine})
    context = Context(CONTEXTS[backend.engine], "positions", refuses="context")
    generate = rollout_entry(config, job, notes, FRACTIONS[backend.engine], layout, context=context)
    note_smaller_rollout(config, backend.engine, notes)
    return generate


def _sglang_degrees(config: Config, job: Job, server: int, notes: Notes) -> tuple[int, int]:
    """Return tp and ep within a server of so many GPUs. DP attention cuts its attention into replicas, but no MLP."""
    replicas, experts = attention_replicas(config), job.shapes["actor"].experts
    ep = server if config.flag("sglang.enable_ep_moe") else config.optional("sglang.ep_size") or 1
    for key, degree in (("sglang.dp_size", replicas), ("sglang.ep_size", ep if experts else 1)):
        if server % degree:
            raise ValueError(f"{key} {degree} does not divide the {server} GPUs of a server, which are its t")
    notes.require(
        replicas == (config.optional("sglang.dp_size") or 1),
        "sglang.dp_size needs sglang.enable_dp_attention, or a server takes more GPUs than AReaL gives it; raise d",
    )
    if not experts:
        if replicas > 1:
            notes.unmodelled["DP attention in a dense model, priced as whole replicas (sglang.dp_size)"] = (
                "less rollout memory"
            )
        return server // replicas, 1
    if ep < server and (ep > 1 or replicas > 1) and experts.count % server == 0:
        # A device holds the same share of the experts either way.
        notes.unmodelled[f"experts that are cut {server // ep} ways, priced as whole ones (sglang.ep_size)"] = "time"
        ep = server
    return server // replicas, ep


def _layout(job: Job, model: str, backend: Backend, mesh: range, notes: Notes) -> CallEntry:
    if backend.engine == "megatron":
        layout = CallEntry(devices=mesh, tp=backend.t, pp=backend.p, cp=backend.c, ep=backend.e, engine="megatron")
        megatron.check_experts(job, layout)
        return entry(layout, sequence_parallel=True)
    if backend.engine == "archon" or backend.t > 1:
        effect: Effect = "memory" if backend.engine == "archon" else "more activations"
        notes.unmodelled[f"{backend}, which is priced as FSDP with context parallelism"] = effect
        return CallEntry(devices=mesh, cp=math.gcd(len(mesh) // backend.d, job.shapes[model].heads), engine="fsdp")
    return CallEntry(devices=mesh, cp=backend.c, engine="fsdp")


def _budget(config: Config, job: Job, name: str, backend: Backend, notes: Notes) -> Document:
    key = f"{name}.mb_spec.max_tokens_per_mb"
    if not (tokens := config.optional(key)):
        count = fewest_micro_batches(config, name, backend)
        return {"micro_batch_sequences": math.ceil(job.batch.samples / backend.d / count)}
    # AReaL stops when it meets a sequence beyond the budget. Whether it will is certain only for a full response.
    response = job.lengths.response.max
    if job.environment:
        response = min(response, config.count("gconfig.max_new_tokens"))
    if tokens <= response:
        notes.require(False, f"{key} {tokens} does not hold a prompt and a response of {response}")
    elif tokens < job.lengths.longest:
        notes.assume(
            f"No sequence exceeds {key} {tokens}, although the caps allow {job.lengths.longest:,} tokens. "
            "AReaL stops at the first that does."
        )
    if config.flag(f"{name}.pad_to_maximum"):
        # Memory is priced for a whole budget, unless a replica's share is less.
        sequences = job.batch.samples / job.batch.minibatches / backend.d
        share = sequences * (job.lengths.prompt.moment(1) + job.lengths.response.moment(1))
        padding = f"micro-batches that are padded to their budget ({name}.pad_to_maximum)"
        notes.unmodelled[padding] = "time" if share >= tokens else "more memory"
    return helpers.token_budget(job, tokens)
