"""Prices one step of a generation engine: a pass that decodes a batch, or one that prefills."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.communication import block_collectives, blocks_communication_s, combine_s
from realplan.planner.cost.calls.drafts import drafted_tokens, lookup_s, tokens_gained
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.passes import COLLECTIVE_OPERATIONS, StageTimes
from realplan.planner.cost.calls.step_rates import StepRates, TimedSteps, fitted_rates
from realplan.planner.cost.layers.block import BlockSizes
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.cost.values import Values
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.stages import kinds_of


def decoding_context(layouts: LayoutBatch, call: Call) -> Values:
    """Return, for each stretch, the mean length of the running sequences."""
    return layouts.costs.job.lengths.prompt.moment(1) + work_of(layouts.costs, call).age


def one_token_s(layouts: LayoutBatch, batch: Values, context: Values, draft_tokens: Values = 0) -> Values:
    """Return the time in which each sequence of a batch gains one token."""
    step = decoding_step(layouts, batch, context, draft_tokens)
    return (step.device_s + step.host_s) / tokens_gained(layouts.costs, step.drafted)


class DecodingStep(NamedTuple):
    """Divides an engine step into the device's work, and the time in which the device waits for the host."""

    device_s: Values
    host_s: Values
    # The length of each sequence's draft.
    drafted: Values


def decoding_step(layouts: LayoutBatch, batch: Values, context: Values, draft_tokens: Values = 0) -> DecodingStep:
    """Return the time of one engine step, which draws each sequence's next token and verifies its draft.

    A pipeline has a micro-batch in flight for each stage.
    """
    rates = step_rates(layouts)
    micro_batches = np.clip(np.floor(batch), 1, layouts.pp)
    share = batch / micro_batches
    drafted = drafted_tokens(layouts, share, draft_tokens) if np.any(draft_tokens) else 0
    rows = share * (1 + drafted)
    times = stage_times(layouts, "block_decode_s", rows, context, rows, span=1 + drafted)
    turns = layouts.pp if layouts.engine.lock_step_pipeline else micro_batches

    def passes_s(times: StageTimes) -> Values:
        # The last stage tells the others which tokens it drew.
        tick_s = times.slowest_s + layouts.stage_send_s(8 * rows)
        return np.maximum(times.latency_s, turns * tick_s) * rates.decode_factor

    device_s, host_s = passes_s(times), micro_batches * rates.step_s + batch * rates.sequence_s
    if layouts.engine.overheads.eager_operation_s:
        is_eager = rows > layouts.engine.most_graphed_sequences
        issuing_s = (is_eager * _eager_block_s(layouts, layer.roofline.block) for layer in layouts.blocks)
        host_s = host_s + passes_s(replace(times, blocks_s=list(map(np.maximum, times.blocks_s, issuing_s)))) - device_s
    if layouts.engine.agrees_on_step_size:
        device_s = device_s + turns * layouts.collective_s("all_reduce", 24, layouts.ep, layouts.expert_tp)
    if np.any(draft_tokens) and layouts.engine.drafter_layers:
        plain = stage_times(layouts, "block_decode_s", share, context, share)
        # A drafter's layer is like the model's last.
        drafter_s = (
            layouts.engine.drafter_layers * plain.blocks_s[kinds_of(layouts.shape).index(layouts.shape.layer_kinds[-1])]
        )
        device_s = device_s + micro_batches * drafted * (drafter_s + plain.head_s)
    elif np.any(draft_tokens):
        host_s = host_s + micro_batches * lookup_s(share, drafted)
    return DecodingStep(device_s, host_s, drafted)


def step_rates(layouts: LayoutBatch) -> StepRates:
    """Return the engine's rates: those that explain the steps that a profile timed, or else its preset's."""
    if not (timed := layouts.costs.timed_steps(layouts.model, layouts.engine_key, layouts.tp)):
        return StepRates(layouts.engine.overheads.step_s, layouts.engine.overheads.sequence_s)
    decode, prefill = [], []
    for steps in timed:
        cut = replace(layouts, tp=steps.tp, stage_layers=(steps.layers,), dp=np.ones((1, 1), int), first_device=0)
        sequences, context, measured_s = np.array(steps.decode).T
        modelled_s = stage_times(cut, "block_decode_s", sequences, context, sequences).latency_s
        decode.append([sequences, np.ravel(modelled_s), measured_s])
        tokens, context, measured_s = np.array(steps.prefill).T
        modelled_s = stage_times(cut, "block_prefill_s", tokens, context, tokens / context).latency_s
        prefill.append([tokens, np.ravel(modelled_s), measured_s])
    return fitted_rates(TimedSteps(*np.hstack(decode)), TimedSteps(*np.hstack(prefill)))


def _eager_block_s(layouts: LayoutBatch, block: BlockSizes) -> float:
    """Return Python's time to issue a decoding block that no CUDA graph replays."""
    operations = block.decoding_kernels + COLLECTIVE_OPERATIONS * block_collectives(layouts, block, False)
    return operations * layouts.engine.overheads.eager_operation_s


def stage_times(
    layouts: LayoutBatch, block: LayerQuantity, tokens: Values, context: Values, sampled: Values, span: Values = 1
) -> StageTimes:
    """Return the times of a pass over so many tokens. In decoding, each sequence has a `span` of them."""
    layers, decodes, blocks_s = layouts.layers, block == "block_decode_s", []
    replays = layouts.engine.fused_kernels and decodes
    part_s = layouts.engine.overheads.tp_layer_s / 2 if layouts.tp > 1 and not layers.measured else 0.0
    for layer, communication_s in zip(
        layouts.blocks, blocks_communication_s(layouts, tokens, pools=replays), strict=True
    ):
        kernels_s, roofline = (
            layer.decode_s(tokens, context, span) if decodes else layer(block, tokens, context),
            layer.roofline,
        )
        block_s = kernels_s + communication_s + roofline.block.parts * part_s
        if layouts.shape.experts and not (replays or layer.measured):
            # Without a CUDA graph, Python issues each operation.
            block_s = np.maximum(block_s, roofline.launch_s(roofline.operations))
        blocks_s.append(block_s)
    return StageTimes(
        layouts.stages,
        embedding_s=layers("embedding_forward_s", tokens) + combine_s(layouts, tokens, sequence_parallel=False),
        blocks_s=blocks_s,
        head_s=layers("head_sample_s", sampled) + layouts.tp_collective_s("all_gather", 16 * layouts.tp * sampled),
        send_s=layouts.stage_send_s(layouts.hidden_bytes(tokens)),
    )
