"""The decoder's log-probabilities against the trainer's, in bf16, while batches of uneven lengths drain.

And its tokens with drafts against those without, in fp32.
"""

import gc
import random
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.machine import ask
from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS
from realplan.runtime.output.health import LARGE_LOGPROB_GAP
from tests.runtime.test_speculation import Scripted

MODELS = {
    "llama-3-8b": {"layers": 4},
    "mistral-7b": {"layers": 2, "sliding_window": 200},
    "qwen3-30b-a3b": {"layers": 2},
    "qwen3.5-35b-a3b": {"layers": 2, "layer_pattern": "RA"},
}
PROMPT_TOKENS, RESPONSE_TOKENS = range(257, 900), 48
BATCHES = (1, 2, 3, 5, 8, 9, 200)


def check(machine, findings):
    batches, limit = (2, 8) if machine.is_cpu else BATCHES, LARGE_LOGPROB_GAP["bf16"]
    with machine.workers(1) as use:
        for name, changes in MODELS.items():
            job = models.job_of(name, machine.cluster(1), max(batches), PROMPT_TOKENS.stop, RESPONSE_TOKENS)
            with findings.guard(name):
                gaps, kept, spoilt = ask(use, measure_gaps, job, models.shape_of(job, **changes), batches)
                for batch, gap in zip(batches, gaps, strict=True):
                    findings.at_most(f"{name}, gap in nats of the worst of {batch} sequences", gap, limit)
                findings.note(f"{name}, graphs that a second call kept", kept)
                for part, gap in spoilt.items():
                    findings.at_least(f"{name}, gap with sequences' {part} swapped on purpose", gap, 2 * limit)
            with findings.guard(f"{name} with drafts"):
                changed, share = ask(use, measure_drafts, job, models.shape_of(job, **changes))
                findings.at_most(f"{name}, responses that drafts changed", changed, 0)
                findings.at_most(f"{name}, engine steps with drafts over those without", share, 0.7)


def measure_gaps(process, job, shape, batches):
    """One decoder serves all batches, and the last again once another decoder has come and gone with its graphs."""
    from realplan.runtime.generation.decoder import Decoder

    model = models.random_model(process, shape)
    decoder = Decoder(model)
    gaps = [_worst_gap(decoder, job, batch) for batch in batches]
    _worst_gap(Decoder(model), job, 1)
    gc.collect()
    model.device.release_cache()
    earlier = set(decoder._graphs.values())
    gaps[-1] = max(gaps[-1], _worst_gap(decoder, job, batches[-1]))
    kept = len(earlier & set(decoder._graphs.values()))
    return gaps, kept, _gaps_with_faults(model, job)


def _gaps_with_faults(model, job):
    """Return the gap when decoding gives sequences one another's attention, and one another's recurrent states."""
    from realplan.runtime.generation.decoder import Decoder

    kernels = model.kernels

    def swapped_attention(batch):
        is_decoding = len(batch.sizes) == len(batch.tokens)
        return lambda *arguments: kernels.paged_attention(batch)(*arguments).roll(int(is_decoding), dims=0)

    def swapped_states(rows, weights, states, recent, batch):
        states.copy_(states.roll(1, dims=0))
        return kernels.delta_step(rows, weights, states, recent, batch)

    with mock.patch.object(model, "kernels", replace(kernels, paged_attention=swapped_attention)):
        gaps = {"attention": _worst_gap(Decoder(model), job, 4)}
    if model.shape.recurrence:
        with mock.patch.object(model.config, "kernels", replace(kernels, delta_step=swapped_states)):
            gaps["states"] = _worst_gap(Decoder(model), job, 4)
    return gaps


def measure_drafts(process, job, shape):
    """Seven drafted tokens in ten are right. Return the responses that differ, and the share of engine steps left."""
    from realplan.runtime.generation.decoder import Decoder

    steps = []

    class Counted(Decoder):
        def __call__(self, planned, received, decoding):
            steps.append(planned)
            return super().__call__(planned, received, decoding)

    decoder = Counted(models.random_model(process, shape, torch.float32))
    lengths = random.Random(0).choices(PROMPT_TOKENS, k=3 if process.device.is_cpu else 9)
    plain = models.generated(decoder, job, lengths, stop_tokens=())
    plain_steps, drafter = len(steps), Scripted([(rollout.tokens, None) for rollout in plain], chance=0.7)
    drafted = models.generated(decoder, job, lengths, (), MAX_DRAFT_TOKENS, drafter)
    changed = sum(own.tokens != wanted.tokens for own, wanted in zip(drafted, plain, strict=True))
    return changed, len(steps) / plain_steps - 1


def _worst_gap(decoder, job, sequences):
    lengths = random.Random(sequences).choices(PROMPT_TOKENS, k=sequences)
    stop_tokens = range(decoder.model.shape.vocab // RESPONSE_TOKENS)
    return models.worst_gap(decoder.model, models.generated(decoder, job, lengths, stop_tokens))
