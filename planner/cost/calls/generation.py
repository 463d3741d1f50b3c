"""Prices generation: prefill, then decoding in a batch that the KV cache bounds and that shrinks at the end."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.cache import held_tokens, paged_share, shares_prompts
from realplan.planner.cost.calls.communication import block_collectives, blocks_communication_s, combine_s
from realplan.planner.cost.calls.drafts import drafted_tokens, lookup_s, tokens_gained
from realplan.planner.cost.calls.flow_work import queued_waves, resident_tokens
from realplan.planner.cost.calls.generation_work import pacing_for, work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.passes import COLLECTIVE_OPERATIONS, StageTimes
from realplan.planner.cost.calls.step_rates import StepRates, TimedSteps, fitted_rates
from realplan.planner.cost.calls.turns import Rates, overlapped_s, turns_of
from realplan.planner.cost.calls.workload import dispatch_s
from realplan.planner.cost.layers.block import BlockSizes
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.stages import kinds_of

# A sequence that waits for room in the KV cache holds up its round by a whole segment. So the cache that lets all run
# at once is this many standard deviations above their mean claim.
_SPARE_DEVIATIONS = 2


def round_sequences(layouts: LayoutBatch, call: Call) -> Values:
    """Return how many sequences a replica is expected to have when decoding starts."""
    return np.ceil(work_of(layouts.costs, call).sequences / layouts.dp)


def most_sequences(layouts: LayoutBatch, call: Call) -> Values:
    """Return the sequences of a replica that memory is planned for, which a buffer may fill beyond those expected."""
    job, expected = layouts.costs.job, round_sequences(layouts, call)
    if not (admission := Admission.of(job)):
        return expected
    most = np.ceil(admission.most_running * job.batch.samples_per_prompt / layouts.dp)
    return np.maximum(expected, np.minimum(most, layouts.engine.most_running_sequences))


def replica_prompts(layouts: LayoutBatch, call: Call) -> Values:
    """Return how many prompts a replica prefills and caches, which is once for all samples that can share one."""
    work, sequences = work_of(layouts.costs, call), round_sequences(layouts, call)
    return np.ceil(sequences * work.groups / work.sequences) if shares_prompts(layouts) else sequences


def slowest_replica_load(layouts: LayoutBatch, call: Call) -> Values:
    """Return the factor by which one replica draws more tokens than the mean, as lengths are not known before."""
    work = work_of(layouts.costs, call)
    spread = np.sqrt(max(0.0, work.variation) / round_sequences(layouts, call))
    return 1 + spread * np.sqrt(np.log(np.minimum(layouts.dp, max(1, work.sequences))))


def running_and_cached(
    layouts: LayoutBatch, call: Call, draft_tokens: Values = 0, most_alive: float = 1.0
) -> tuple[Values, Values]:
    """Return, for each stretch, the slowest replica's running sequences and the cache that they hold if all fit."""
    work, sequences, engine = work_of(layouts.costs, call), round_sequences(layouts, call), layouts.engine
    alive = np.minimum(work.alive, most_alive)
    running = np.clip(sequences * alive * slowest_replica_load(layouts, call), 1, sequences)
    # A parked sequence gives up its claim, so an agent's all get in and take what they hold.
    reserves = engine.reserves_growth and not _parks(layouts)
    prompt, claimed = layouts.costs.job.lengths.prompt.moment(1), work.claimed if reserves else work.held
    shared = prompt // engine.page_tokens * engine.page_tokens
    prompts = np.minimum(running, replica_prompts(layouts, call))
    spare = _SPARE_DEVIATIONS * work.claim_deviation * np.sqrt(running)
    paged = prompts * shared + running * engine.in_pages(prompt - shared + claimed - 1) + spare
    return running, held_tokens(layouts, sequences, running, paged, draft_tokens)


def _parks(layouts: LayoutBatch) -> bool:
    """Say whether sequences are parked between turns."""
    return bool((turns := turns_of(layouts.costs.job)) and turns.mean_count > 1)


def decoding_context(layouts: LayoutBatch, call: Call) -> Values:
    """Return, for each stretch, the mean length of the running sequences."""
    return layouts.costs.job.lengths.prompt.moment(1) + work_of(layouts.costs, call).age


def generation_time_s(
    layouts: LayoutBatch, call: Call, prefill_tokens: Values, cache_tokens: Values, draft_tokens: Values = 0
) -> Values:
    prefill_s, token_s = whole_batch_s(layouts, call, prefill_tokens, cache_tokens, draft_tokens)
    return prefill_s + np.sum(work_of(layouts.costs, call).steps * token_s, axis=0)


def whole_batch_s(
    layouts: LayoutBatch, call: Call, prefill_tokens: Values, cache_tokens: Values, draft_tokens: Values = 0
) -> tuple[Values, Values]:
    """Return the time until decoding starts, and for each stretch that of one more token for all that are running."""
    running, cached = running_and_cached(layouts, call, draft_tokens)
    tokens, context = prefilled_tokens(layouts, call, cached, cache_tokens), prefill_context(layouts, call)
    prefill_s = prefill_time_s(layouts, round_sequences(layouts, call), tokens, context, prefill_tokens)
    token_s = token_time_s(layouts, call, running, cached, cache_tokens, draft_tokens)
    return dispatch_s(layouts, call) + prefill_s, token_s


def prefilled_tokens(layouts: LayoutBatch, call: Call, cached: Values, cache_tokens: Values) -> Values:
    """Return the tokens of a replica's prompts, and of sequences that were carried over or preempted."""
    work, admitted = work_of(layouts.costs, call), np.maximum(cache_tokens, cached[:1].max(axis=0, initial=0))
    preempted = np.maximum(0, cached.max(axis=0, initial=0) - admitted) * paged_share(layouts)
    if _parks(layouts):  # Those that lose their cache are priced with their turns.
        preempted = np.zeros_like(preempted)
    prompts = work.prefills * replica_prompts(layouts, call)
    carried = resident_tokens(layouts, work.carried_tokens / layouts.dp)
    return prompts * layouts.costs.job.lengths.prompt.moment(1) + carried + preempted


def prefill_context(layouts: LayoutBatch, call: Call) -> float:
    """Return the length of the sequence that a random token of the prefill is in."""
    work, prompt = work_of(layouts.costs, call), layouts.costs.job.lengths.prompt
    mean, prompts = prompt.moment(1), work.prefills * work.groups
    # A carried response's tokens see the whole prompt, and not only half of it.
    squares = prompts * prompt.moment(2) + work.carried_tokens * (2 * mean + work.carried_length)
    return squares / (prompts * mean + work.carried_tokens)


def prefill_time_s(
    layouts: LayoutBatch, sequences: Values, tokens: Values, context: Values, budget_tokens: Values
) -> Values:
    prefills = np.ceil(tokens / budget_tokens)
    times = stage_times(layouts, "block_prefill_s", tokens / prefills, context, sequences / prefills)
    rates = step_rates(layouts)
    return times.pipeline_s(prefills) * rates.prefill_factor + prefills * rates.step_s


def waves_of(layouts: LayoutBatch, running: Values, cached: Values, cache_tokens: Values) -> Values:
    """Return in how many waves the sequences pass through each stretch, where they cannot all run at once."""
    queued = np.minimum(queued_waves(layouts), running)
    needed = np.clip(cached / cache_tokens, running / layouts.engine.most_running_sequences, running)
    return queued * np.ceil(needed / queued)


def token_time_s(
    layouts: LayoutBatch, call: Call, running: Values, cached: Values, cache_tokens: Values, draft_tokens: Values = 0
) -> Values:
    """Return, for each stretch, the time of one more token for every running sequence."""
    waves = waves_of(layouts, running, cached, cache_tokens)
    decoding_s = waves * one_token_s(layouts, running / waves, decoding_context(layouts, call), draft_tokens)
    decoding_s = decoding_s - unfilled_wave_s(layouts, call, running, waves, cache_tokens / cached, draft_tokens)
    return with_turns_s(layouts, call, running, decoding_s, cache_tokens / cached, draft_tokens)


def unfilled_wave_s(
    layouts: LayoutBatch, call: Call, running: Values, waves: Values, cache_share: Values, draft_tokens: Values
) -> Values:
    """Return what an agent saves of a last wave that is partly empty, since others take the place of the parked."""
    if not (_parks(layouts) and np.any(cache_share < 1)):
        return 0.0
    least = np.maximum(np.minimum(queued_waves(layouts), running), running / layouts.engine.most_running_sequences)
    context = decoding_context(layouts, call)
    unfilled = np.clip(waves - np.maximum(np.ceil(least), 1 / cache_share), 0, 1)
    return unfilled * one_token_s(layouts, np.ones_like(context), context, draft_tokens)


def with_turns_s(
    layouts: LayoutBatch, call: Call, running: Values, decoding_s: Values, cache_share: Values, draft_tokens: Values
) -> Values:
    """Return that time for an agent, from the time that it would take to draw a token for each.

    `cache_share` is the KV cache over what the sequences hold. The search's floors rest on this: the result never
    falls with a larger `decoding_s`, or with a smaller cache.
    """
    job = layouts.costs.job
    if not (turns := turns_of(job)):
        return decoding_s
    pacing, steps = pacing_for(layouts.costs, call, turns), work_of(layouts.costs, call).steps
    usual, context, queued = pacing.usual, decoding_context(layouts, call), np.minimum(queued_waves(layouts), running)
    sequences, one = running / queued, np.ones_like(context)
    step_s = one_token_s(layouts, one, context, draft_tokens)
    observing_s, all_observing_s = (
        _observing_s(layouts, batch, context, usual, turns.observation) for batch in (one, sequences)
    )
    alone_s = pacing.longest.drawn * step_s + observing_s
    others_s = usual.drawn * np.maximum(0, decoding_s / queued - step_s) + np.maximum(0, all_observing_s - observing_s)
    if np.any((lacking := 1 - cache_share * queued) > 0):
        # What the cache lacks is taken from the parked sequences, each of which is then prefilled again.
        parked = usual.wait_s / overlapped_s(alone_s, alone_s + others_s, usual.wait_s)
        lost = np.clip(lacking / np.maximum(parked, 1e-9), 0, 1)
        again_s = lost * usual.observations * _prefill_pass_s(layouts, context, context)
        alone_s, others_s = alone_s + again_s, others_s + (sequences - 1) * again_s
    pace_s = np.sum(steps * step_s, axis=-3, keepdims=True) / max(1, steps.sum())
    token_s = overlapped_s(alone_s, alone_s + others_s, pacing.slowest_wait_s(pace_s))
    assert job.environment
    # Other frameworks bound their tools in ways of their own.
    answering_s = 0 if job.framework else sequences * usual.wait_s / job.environment.concurrency
    return queued * np.maximum(token_s, answering_s)


def _observing_s(layouts: LayoutBatch, batch: Values, context: Values, rates: Rates, tokens: float) -> Values:
    """Return what prefilling observations adds to a token of each sequence. They join the engine steps that decode."""
    if not tokens:
        return 0.0
    arrivals, steps = batch * rates.observations, max(rates.drawn, rates.observations)
    passes = -steps * np.expm1(-arrivals / steps)
    # An observation's tokens see the whole context, and not only half of it.
    with_s, without_s = (
        _prefill_pass_s(layouts, batch + more, 2 * context) for more in (arrivals * tokens / passes, 0)
    )
    return passes * np.maximum(0, with_s - without_s)


def _prefill_pass_s(layouts: LayoutBatch, tokens: Values, context: Values) -> Values:
    return stage_times(layouts, "block_prefill_s", tokens, context, 1).latency_s * step_rates(layouts).prefill_factor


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
