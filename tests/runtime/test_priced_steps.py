"""The engine steps and the prefill that generation is priced with, against those that the scheduler plans."""

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.drafts import tokens_gained
from realplan.planner.cost.calls.engine_step import decoding_context, decoding_step
from realplan.planner.cost.calls.generation import prefilled_tokens, running_and_cached, waves_of
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.program.limits import draft_length
from realplan.planner.spec.lengths import percentiles_of
from realplan.runtime.generation.limits import Limits
from realplan.runtime.generation.scheduler import Scheduler

PROMPT, STOP, RIGHT, WRONG = 16, 0, 1, 2
LENGTHS = np.ceil(np.random.default_rng(0).lognormal(np.log(60), 1.0, 100_000)).clip(1, 600).astype(int)


def job_with(changes):
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": "qwen2.5-1.5b", "reward": "rewards.py:score"},
        "cluster": {"device": "h100", "devices_per_node": 1},
        "batch": {"prompts": 40, "samples_per_prompt": 4},
        "lengths": {"prompt": PROMPT, "response": {"percentiles": percentiles_of(LENGTHS), "max": 600}},
    }
    return realplan.load_job(job, changes)


def priced(job, cache_share, draft_tokens):
    """Returns the cache's tokens, and a step's engine steps, rows, keys read in decoding, and tokens of prefill."""
    costs, call = CostModel(job), job.dataflow.generator
    layouts = LayoutBatch(costs, "actor", 1, (28,), np.array([[1]]))
    (running, cached), context = running_and_cached(layouts, call), decoding_context(layouts, call)
    cache_tokens = cache_share * cached.max()
    waves = waves_of(layouts, running, cached, cache_tokens)
    drafted = decoding_step(layouts, running / waves, context, draft_tokens).drafted
    steps = work_of(costs, call).steps / tokens_gained(costs, drafted)
    totals = (np.sum(steps * each) for each in (waves, running * (1 + drafted), running * context))
    return cache_tokens, (*totals, prefilled_tokens(layouts, call, cached, cache_tokens).item())


def scheduled(job, cache_tokens, draft_tokens, rounds, start_up):
    """Returns the same for a mean round, in which a batch of groups starts beside the responses that are carried."""
    rng, limit = np.random.default_rng(1), job.training.partial_rollout_tokens or 600
    limits = Limits(int(cache_tokens) // 16, 16, 8192, 1, LENGTHS.mean(), 600)
    responses, totals = [], np.zeros(4)
    for round_ in range(-start_up, rounds):
        prompts = rng.integers(3, 10**6, (job.batch.prompts, PROMPT)).repeat(4, axis=0).tolist()
        responses += [(prompt, PROMPT + rng.choice(LENGTHS)) for prompt in prompts]
        scheduler = Scheduler([STOP], limits)
        for index, (tokens, _) in enumerate(responses):
            scheduler.add(index, tokens, PROMPT, len(tokens) - PROMPT + limit)
        while scheduler.unfinished:
            step = scheduler.schedule()
            if not step.prefill_tokens and (length := int(draft_length(False, draft_tokens, len(step.draws)))):
                drafts = np.where(rng.random((len(step.draws), length)) < job.speculation.acceptance, RIGHT, WRONG)
                scheduler.append_drafts(step, drafts.tolist(), length)
            decoded = [span for span in step.spans if len(span.tokens) == 1 or step.draft_length]
            prefilled = step.tokens - (rows := sum(len(span.tokens) for span in decoded))
            totals += (round_ >= 0) * np.array([1, rows, sum(span.start + 1 for span in decoded), prefilled])
            ends = (responses[sequence.index][1] for sequence in step.draws.values())
            scheduler.accept(
                step, [RIGHT if at + 1 < end else STOP for at, end in zip(step.positions, ends, strict=True)]
            )
        responses = [(tokens, end) for tokens, end in responses if len(tokens) < end]
    return tuple(totals / rounds)


@pytest.mark.parametrize(
    ("limit", "acceptance", "cache_share", "within"),
    [
        (100, None, 1.0, 0.1),
        (100, None, 0.4, 0.15),
        (None, 0.5, 1.2, 0.1),
        (100, 0.5, 1.0, 0.1),
    ],
)
def test_the_scheduler_takes_the_steps_that_are_priced(limit, acceptance, cache_share, within):
    changes = {"training.partial_rollout_tokens": limit} | (
        {"speculation.acceptance": acceptance} if acceptance else {}
    )
    job, draft_tokens = job_with(changes), 4 if acceptance else 0
    cache_tokens, expected = priced(job, cache_share, draft_tokens)
    counted = scheduled(job, cache_tokens, draft_tokens, rounds=12, start_up=4 if limit else 0)
    assert expected == pytest.approx(counted, rel=within)
