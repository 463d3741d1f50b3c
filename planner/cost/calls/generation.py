"""Prices generation: prefill, then decoding in a batch that the KV cache bounds and that shrinks at the end."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.communication import block_collectives, block_communication_s, combine_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.passes import COLLECTIVE_OPERATIONS, StageTimes
from realplan.planner.cost.calls.workload import dispatch_s, drain, replica_sequences, slowest_replica_load
from realplan.planner.cost.hardware import kernel_counts
from realplan.planner.cost.layers.roofline import BLOCK_OPERATIONS
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import KV_GROWTH_ALLOWANCE
from realplan.planner.spec.dataflow import Call


def replica_prompts(layouts: LayoutBatch, call: Call) -> Values:
    """Return how many prompts a replica has. A prompt's samples share its prefill and its place in the cache."""
    return np.ceil(replica_sequences(layouts, call) * layouts.costs.job.batch.prompts / call.sequences)


def running_and_cached(layouts: LayoutBatch, call: Call, most_alive: float = 1.0) -> tuple[Values, Values]:
    """Return, for each stretch, the slowest replica's running sequences and the tokens that they hold if all fit."""
    lengths, sequences = layouts.costs.job.lengths, replica_sequences(layouts, call)
    alive, steps, age = drain(lengths.response, call.sequences)
    running = np.clip(sequences * np.minimum(alive, most_alive) * slowest_replica_load(layouts, call), 1, sequences)
    prompt, claimed = lengths.prompt.moment(1), age + steps / 2
    if layouts.engine.reserves_growth:
        claimed = np.clip(KV_GROWTH_ALLOWANCE * claimed, lengths.response.moment(1), lengths.response.max)
    shared = prompt // layouts.engine.page_tokens * layouts.engine.page_tokens
    prompts = np.minimum(running, replica_prompts(layouts, call))
    return running, prompts * shared + running * layouts.engine.in_pages(prompt - shared + claimed - 1)


def generation_time_s(layouts: LayoutBatch, call: Call, prefill_tokens: Values, cache_tokens: Values) -> Values:
    prefill_s, token_s = whole_batch_s(layouts, call, prefill_tokens, cache_tokens)
    return prefill_s + np.sum(drain(layouts.costs.job.lengths.response, call.sequences).steps * token_s, axis=0)


def whole_batch_s(
    layouts: LayoutBatch, call: Call, prefill_tokens: Values, cache_tokens: Values
) -> tuple[Values, Values]:
    """Return the time until decoding starts, and for each stretch that of one more token for all that are running."""
    running, cached = running_and_cached(layouts, call)
    tokens = prefilled_tokens(layouts, call, cached, cache_tokens)
    prefill_s = prefill_time_s(
        layouts, replica_sequences(layouts, call), tokens, prompt_context(layouts), prefill_tokens
    )
    return dispatch_s(layouts, call) + prefill_s, token_time_s(layouts, call, running, cached, cache_tokens)


def prefilled_tokens(layouts: LayoutBatch, call: Call, cached: Values, cache_tokens: Values) -> Values:
    """Return the tokens of a replica's prompts, and of sequences that were preempted and are prefilled again."""
    admitted = np.maximum(cache_tokens, cached[:1].max(axis=0, initial=0))
    preempted = np.maximum(0, cached.max(axis=0, initial=0) - admitted)
    return replica_prompts(layouts, call) * layouts.costs.job.lengths.prompt.moment(1) + preempted


def prompt_context(layouts: LayoutBatch) -> float:
    """Return the length of the prompt that a random token of the prefill is in."""
    prompt = layouts.costs.job.lengths.prompt
    return prompt.moment(2) / prompt.moment(1)


def prefill_time_s(
    layouts: LayoutBatch, sequences: Values, tokens: Values, context: Values, budget_tokens: Values
) -> Values:
    prefills = np.ceil(tokens / budget_tokens)
    times = stage_times(layouts, "block_prefill_s", tokens / prefills, context, sequences / prefills)
    return times.pipeline_s(layouts.stage_layers, prefills) + prefills * layouts.engine.overheads.step_s


def waves_of(layouts: LayoutBatch, running: Values, cached: Values, cache_tokens: Values) -> Values:
    """Return in how many waves the sequences pass through each stretch, where they cannot all run at once."""
    return np.ceil(np.clip(cached / cache_tokens, running / layouts.engine.most_running_sequences, running))


def token_time_s(layouts: LayoutBatch, call: Call, running: Values, cached: Values, cache_tokens: Values) -> Values:
    """Return, for each stretch, the time of one more token for every running sequence."""
    lengths, waves = layouts.costs.job.lengths, waves_of(layouts, running, cached, cache_tokens)
    context = lengths.prompt.moment(1) + drain(lengths.response, call.sequences).age
    return waves * sum(decoding_step(layouts, running / waves, context))


class DecodingStep(NamedTuple):
    """Divides an engine step into the device's work, and the time in which the device waits for the host."""

    device_s: Values
    host_s: Values


def decoding_step(layouts: LayoutBatch, batch: Values, context: Values) -> DecodingStep:
    """Return the time of one engine step, which gives each sequence one more token.

    A pipeline has a micro-batch in flight for each stage.
    """
    overheads = layouts.engine.overheads
    micro_batches = np.clip(np.floor(batch), 1, layouts.pp)
    share = batch / micro_batches
    times = stage_times(layouts, "block_decode_s", share, context, share)
    turns = layouts.pp if layouts.engine.lock_step_pipeline else micro_batches

    def passes_s(times: StageTimes) -> Values:
        # The last stage tells the others which tokens it drew.
        tick_s = times.slowest_s(layouts.stage_layers) + layouts.stage_send_s(8 * share)
        return np.maximum(times.latency_s(layouts.stage_layers), turns * tick_s)

    device_s, host_s = passes_s(times), micro_batches * overheads.step_s + batch * overheads.sequence_s
    if overheads.eager_operation_s:
        issuing_s = (share > layouts.engine.most_graphed_sequences) * _eager_block_s(layouts)
        host_s = host_s + passes_s(replace(times, block_s=np.maximum(times.block_s, issuing_s))) - device_s
    if layouts.engine.agrees_on_step_size:
        device_s = device_s + turns * layouts.collective_s("all_reduce", 24, layouts.ep, layouts.expert_tp)
    return DecodingStep(device_s, host_s)


def _eager_block_s(layouts: LayoutBatch) -> float:
    """Return Python's time to issue a decoding block that no CUDA graph replays."""
    kernels = kernel_counts.EXPERT_LAYER_KERNELS if layouts.shape.experts else kernel_counts.DENSE_LAYER_KERNELS
    operations = kernels + COLLECTIVE_OPERATIONS * block_collectives(layouts, sequence_parallel=False)
    return operations * layouts.engine.overheads.eager_operation_s


def stage_times(
    layouts: LayoutBatch, block: LayerQuantity, tokens: Values, context: Values, sampled: Values
) -> StageTimes:
    layers = layouts.layers
    in_step_s = layouts.engine.overheads.tp_layer_s if layouts.tp > 1 and not layers.measured else 0.0
    replays = layouts.engine.fused_kernels and block == "block_decode_s"
    block_s = layers(block, tokens, context) + block_communication_s(layouts, tokens, pools=replays) + in_step_s
    if layouts.shape.experts and not (replays or layers.measured):
        # Without a CUDA graph, Python issues each operation.
        block_s = np.maximum(block_s, layers.roofline.launch_s(BLOCK_OPERATIONS))
    return StageTimes(
        embedding_s=layers("embedding_forward_s", tokens) + combine_s(layouts, tokens, sequence_parallel=False),
        block_s=block_s,
        head_s=layers("head_sample_s", sampled) + layouts.tp_collective_s("all_gather", 16 * layouts.tp * sampled),
        send_s=layouts.stage_send_s(layouts.hidden_bytes(tokens)),
    )
