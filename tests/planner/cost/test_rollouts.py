"""The steady state of partial rollouts and dynamic sampling, against a simulation of the buffer's rule."""

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.rollouts import SteadyState, steady_state_of
from realplan.planner.cost.model import CostModel
from realplan.planner.program.admission import Admission, Counts
from realplan.planner.spec.lengths import percentiles_of

LONG_TAILED = np.ceil(np.random.default_rng(0).lognormal(np.log(80), 1.2, 100_000)).clip(1, 2000).astype(int)
PARTIAL, KEPT = "training.partial_rollout_tokens", "algorithm.dynamic_sampling.kept_share"


def job_with(changes, lengths=LONG_TAILED):
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": "qwen2.5-1.5b", "reward": {"function": "rewards.py:score", "time_per_sample_s": 0.01}},
        "cluster": {"device": "h100", "devices_per_node": 2},
        "batch": {"prompts": 64, "samples_per_prompt": 4},
        "lengths": {"prompt": 16, "response": {"percentiles": percentiles_of(lengths), "max": int(max(lengths))}},
    }
    return realplan.load_job(job, changes)


def plan_with(changes, **generating):
    job = job_with(changes)
    calls = {name: {"devices": "0-1"} for name in job.dataflow.names}
    calls["actor_generate"] |= generating
    return realplan.load_plan({"job": job, "calls": calls})


def simulated(job, steps, start_up=30):
    """Returns the means of a step, and the engine steps and the tokens of decoding, with each group as a dict."""
    rng, rule, limit = np.random.default_rng(1), Admission.of(job), job.training.partial_rollout_tokens or 10**6
    sampling, prompts, samples = job.algorithm.dynamic_sampling, job.batch.prompts, job.batch.samples_per_prompt
    counts, groups = Counts(), []
    for step in range(-start_up, steps):
        if step in (-start_up, 0):
            total = dict.fromkeys(
                ("rounds", "started", "first", "again", "engine", "decoded", "all", "stale", "age"), 0
            )
        ready, is_first = [group for group in groups if not group["left"].any()], True
        while is_first or len(ready) < prompts:
            new = rule.groups_to_start(counts, len(groups) - len(ready), len(ready))
            groups += [{"left": rng.choice(LONG_TAILED, samples), "had": 0, "drawn": []} for _ in range(new)]
            running, longest = [group for group in groups if group["left"].any()], 1
            for group in running:
                gained = np.minimum(group["left"], limit)
                total["again"] += np.sum(group["had"] * (gained > 0))
                total["decoded"] += np.maximum(gained - 1, 0).sum()
                group["drawn"].append((step, gained.sum()))
                group["left"], group["had"] = group["left"] - gained, group["had"] + gained
                longest = max(longest, gained.max())
            ended = [group for group in running if not group["left"].any()]
            dropped = {id(group) for group in ended if sampling and rng.random() > sampling.kept_share}
            counts = counts.after(len(running), len(ended), len(ended) - len(dropped))
            groups = [group for group in groups if id(group) not in dropped]
            for name, count in {"rounds": 1, "started": new, "first": is_first * len(running)}.items():
                total[name] += count
            total["engine"] += longest - 1
            ready, is_first = [group for group in groups if not group["left"].any()], False
        for version, tokens in (each for group in ready[:prompts] for each in group["drawn"]):
            for name, weight in {"all": 1, "stale": version < step, "age": step - version}.items():
                total[name] += tokens * weight
        trained = set(map(id, ready[:prompts]))
        groups = [group for group in groups if id(group) not in trained and rule.most_steps_waited]
    means = (total[name] / steps for name in ("rounds", "started", "first"))
    state = SteadyState(*means, total["stale"] / total["all"], total["age"] / total["all"], 0, total["again"] / steps)
    return state, total["engine"] / steps, total["decoded"] / steps


@pytest.mark.parametrize(
    ("changes", "steps", "within"),
    [
        ({PARTIAL: 400}, 100, 0.05),
        ({PARTIAL: 100}, 60, 0.05),
        ({PARTIAL: 400, KEPT: 0.5}, 60, 0.05),
        ({KEPT: 0.6}, 60, 0.05),
        ({PARTIAL: 400, "batch.prompts": 4}, 1500, 0.15),
        ({KEPT: 0.5, "batch.prompts": 4}, 500, 0.15),
        ({KEPT: 0.08, "batch.prompts": 8, "algorithm.dynamic_sampling.max_rounds": 100}, 100, 0.2),
    ],
    ids=str,
)
def test_the_steady_state_is_that_of_a_long_run(changes, steps, within):
    job = job_with(changes)
    costs, (expected, engine_steps, decoded) = CostModel(job), simulated(job, steps)
    assert list(steady_state_of(costs.job)._replace(segment_tokens=0)) == pytest.approx(list(expected), rel=within)
    work = work_of(costs, job.dataflow.generator)
    assert np.sum(work.steps * work.alive) * work.sequences == pytest.approx(decoded, rel=within)
    assert work.steps.sum() == pytest.approx(engine_steps, rel=2 * within)


def test_a_case_worked_by_hand():
    """Half the responses have 50 tokens and half 150, of which 100 are carried. So many prompts need little reserve."""
    job = job_with({PARTIAL: 100, "batch.prompts": 10**6, "batch.samples_per_prompt": 2}, [50, 150] * 500)
    costs = CostModel(job)
    state, work = steady_state_of(costs.job), work_of(costs, job.dataflow.generator)
    # Of the pairs (50, 50), (50, 150), (150, 50) and (150, 150), these tokens are drawn a step early.
    stale_share = (0 + 150 + 150 + 200) / 800
    assert tuple(state) == pytest.approx((1, 1e6, 1.75e6, stale_share, stale_share, 100, 1e6 * 100), rel=0.02)
    assert work.sequences == pytest.approx(3e6, rel=0.01)
    assert work.steps.sum() == pytest.approx(99)
    # At the round's start a third of the sequences have 100 tokens, and at its end only new 150s run.
    assert work.age[0].item() == pytest.approx(100 / 3 + work.steps[0].item() / 2, rel=0.05)
    assert (work.alive[-1].item(), work.held[-1].item()) == pytest.approx((1 / 3, 100), rel=0.05)


def test_staleness_adds_to_every_age():
    plain, ahead = (steady_state_of(job_with({PARTIAL: 400, "training.staleness": k})) for k in (0, 2))
    assert list(ahead) == pytest.approx(list(plain._replace(stale_token_share=1, mean_age=plain.mean_age + 2)))
    assert steady_state_of(job_with({})) == SteadyState(1, 64, 64, 0, 0)


def test_shorter_segments_gain_until_their_prefill_outweighs_it():
    def generating_s(tokens):
        return plan_with({PARTIAL: tokens}).predict().calls["actor_generate"].time_s

    whole_s, long_s, short_s, shortest_s = map(generating_s, (None, 1999, 100, 2))
    assert long_s == pytest.approx(whole_s, rel=0.1)
    assert short_s < whole_s / 4
    assert shortest_s > 2 * short_s


def test_dropped_groups_are_generated_and_scored():
    """Dynamic sampling costs what a plain batch of all the groups that it starts does, and trains on fewer."""
    filtered = plan_with({KEPT: 0.5})
    started = round(steady_state_of(filtered.job).groups_started)
    small, large = (plan_with({"batch.prompts": prompts}).predict() for prompts in (64, started))

    def scoring_s(prediction):
        return sum(e.end_s - e.start_s for e in prediction.timeline if type(e.instruction).__name__ == "Score")

    predicted = filtered.predict()
    assert started > 128
    assert scoring_s(predicted) == pytest.approx(started * 4 / 2 * 0.01, rel=0.01)
    assert predicted.calls["actor_generate"].time_s == pytest.approx(large.calls["actor_generate"].time_s, rel=0.02)
    assert predicted.calls["actor_train"].time_s == small.calls["actor_train"].time_s


def test_carried_responses_take_cache_prefill_and_host_memory():
    whole, partial = (plan_with({PARTIAL: tokens}) for tokens in (None, 100))
    before, after = (plan.calls["actor_generate"].options for plan in (whole, partial))
    assert after.kv_cache_gib > 1.5 * before.kv_cache_gib
    assert (before.micro_batch_tokens, after.micro_batch_tokens) == (32 * 16, 8192)
    state = steady_state_of(partial.job)
    assert whole.predict().peak_host_memory_gib == 0
    assert partial.predict().peak_host_memory_gib * 2**30 > 8 * state.prefilled_again_tokens > 0


def test_memory_is_planned_for_the_most_that_the_buffer_may_start():
    """Whatever share is expected to be kept, a run may keep few, and then starts eight batches at once."""
    stated = {"kv_cache_gib": 1, "micro_batch_tokens": 8192}
    hopeful, plain = plan_with({KEPT: 1}, **stated), plan_with({"batch.prompts": 8 * 64}, **stated)
    peaks_gib = [plan.predict().calls["actor_generate"].peak_memory_gib for plan in (hopeful, plain)]
    assert peaks_gib[0] == peaks_gib[1] > plan_with({}, **stated).predict().calls["actor_generate"].peak_memory_gib


@pytest.mark.parametrize(
    "changes",
    [
        {PARTIAL: 1},
        {PARTIAL: 10, "lengths.response": 30},
        {PARTIAL: 7, "lengths.response": {"median": 3, "p99": 5, "max": 100_000}},
        {PARTIAL: 1000, "lengths.response": {"percentiles": percentiles_of([2, 9]), "max": 4000}},
        {PARTIAL: 50, KEPT: 1e-6, "batch.prompts": 1},
        {KEPT: 1e-6, "algorithm.dynamic_sampling.max_rounds": 1000},
        {KEPT: 0.5, "lengths.response": 1},
    ],
    ids=lambda changes: " ".join(f"{key.split('.')[-1]}={str(value)[:12]}" for key, value in changes.items()),
)
@pytest.mark.filterwarnings("error")
def test_extreme_jobs_are_searched(changes):
    plan = realplan.search(job_with(changes | {"speculation.acceptance": 1}), proposals=500)
    assert 0 < plan.search.lower_bound_s <= plan.predict().step_s < np.inf
    state = steady_state_of(plan.job)
    assert 0 <= state.stale_token_share <= 1
    assert 0 <= state.mean_age <= Admission.of(plan.job).most_age
