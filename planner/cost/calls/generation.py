"""Prices generation: prefill, then decoding in a batch that the KV cache bounds and that shrinks at the end."""

import numpy as np

from realplan.planner.cost.calls.cache import held_tokens, paged_share, shares_prompts
from realplan.planner.cost.calls.engine_step import decoding_context, one_token_s, stage_times, step_rates
from realplan.planner.cost.calls.flow_work import queued_waves, resident_tokens
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.parking import parks, unfilled_wave_s, with_turns_s
from realplan.planner.cost.calls.workload import dispatch_s
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission
from realplan.planner.spec.dataflow import Call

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
    reserves = engine.reserves_growth and not parks(layouts)
    prompt, claimed = layouts.costs.job.lengths.prompt.moment(1), work.claimed if reserves else work.held
    shared = prompt // engine.page_tokens * engine.page_tokens
    prompts = np.minimum(running, replica_prompts(layouts, call))
    spare = _SPARE_DEVIATIONS * work.claim_deviation * np.sqrt(running)
    paged = prompts * shared + running * engine.in_pages(prompt - shared + claimed - 1) + spare
    return running, held_tokens(layouts, sequences, running, paged, draft_tokens)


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
    if parks(layouts):  # Those that lose their cache are priced with their turns.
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
