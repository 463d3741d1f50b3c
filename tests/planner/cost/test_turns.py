"""The price of an agent's generation, against an event simulation of one H100."""

from collections import deque

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.generation import generation_time_s, running_and_cached
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.spec.lengths import percentiles_of
from tests.planner.cost.agents import Agent, Replica

PROMPT = 500
CALLS = {
    "actor_generate": {"outputs": ["tokens", "logprobs"]},
    "actor_train": {"inputs": ["tokens", "logprobs"], "loss": "losses.py:loss"},
}


def geometric(rng):
    """Most end after a few turns, and some go on to the limit."""
    return rng.integers(50, 250, min(16, rng.geometric(1 / 5)))


def fixed(rng):
    """All have four turns, of very different lengths."""
    return np.ceil(rng.lognormal(np.log(60), 0.8, 4)).astype(int)


def priced_and_played(turns, wait_s, samples, cache_share=2.0, changes=None, steps=12):
    rng, changes = np.random.default_rng(0), changes or {}
    draft_tokens = 4 if "speculation.acceptance" in changes else 0
    observation = changes.get("lengths.observation", 200)
    seen = [turns(rng) for _ in range(5000)]
    lengths = [sum(each) + observation * (len(each) - 1) for each in seen]
    job = {
        "algorithm": {"name": "custom", "calls": CALLS},
        "models": {"actor": "qwen2.5-7b"},
        "cluster": {"device": "h100", "devices_per_node": 1},
        "batch": {"prompts": samples},
        "environment": {"class": "game.py:Game", "max_turns": max(map(len, seen)), "time_per_turn_s": wait_s},
        "lengths": {"prompt": PROMPT, "response": {"percentiles": percentiles_of(lengths), "max": int(max(lengths))}},
    }
    job["lengths"] |= {"turns": np.mean([*map(len, seen)]), "observation": observation}
    job = realplan.load_job(job, changes)
    layouts, call = LayoutBatch(CostModel(job), "actor", 1, (28,), np.array([[1]])), job.dataflow.generator
    cache_tokens = cache_share * running_and_cached(layouts, call)[1].max()
    replica, limit = Replica(layouts, cache_tokens, draft_tokens), job.training.partial_rollout_tokens
    shape = (wait_s / job.environment.turn_deviation_s) ** 2 if job.environment.turn_deviation_s else 4
    agents, times_s = [], []
    for _ in range(steps + 8 * bool(limit)):
        agents = [each for each in agents if each.turns] + [Agent(deque(turns(rng)), PROMPT) for _ in range(samples)]
        for agent in agents:
            agent.held, agent.limit = 0, agent.tokens + (limit or np.inf)
            agent.waits_s = deque(rng.gamma(shape, wait_s / shape, len(agent.turns)))
        times_s.append(replica.round_s(agents))
    return generation_time_s(layouts, call, 8192, cache_tokens, draft_tokens).item(), np.mean(times_s[-steps:])


CASES = {
    "computing": (0.2, 64, {}),
    "waiting": (2, 32, {}),
    "slow tools": (20, 16, {}),
    "uneven answers": (2, 16, {"environment.turn_deviation_s": 3}),
    "tools": (2, 16, {"environment.class": None}),
    "long observations": (2, 16, {"lengths.observation": 2000}),
    "queues": (2, 64, {"environment.concurrency": 8}),
    "drafts": (0.5, 16, {"speculation.acceptance": 0.6}),
    "partial rollouts": (2, 24, {"training.partial_rollout_tokens": 600}),
}


@pytest.mark.parametrize("turns", [geometric, fixed])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_except("waiting-fixed", "partial rollouts-geometric")
def test_generation_takes_what_is_priced(turns, case):
    wait_s, samples, changes = CASES[case]
    priced_s, played_s = priced_and_played(turns, wait_s, samples, changes=changes, steps=1000 // samples)
    assert priced_s == pytest.approx(played_s, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("turns", "most"), [(geometric, 1.15), (fixed, 1.5)])
@pytest.mark.parametrize("cache_share", [0.5, 0.2])
def test_a_short_cache_costs_no_more_than_is_priced(turns, most, cache_share):
    priced_s, played_s = priced_and_played(turns, 0.2, 128, cache_share, steps=4)
    assert played_s > 1.2 * priced_and_played(turns, 0.2, 128, steps=4)[1]
    assert 0.9 < priced_s / played_s < most
