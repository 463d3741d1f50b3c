"""The kernel repeats the simulator's rules, and the relaxed problem never asks more than either."""

import math
from dataclasses import replace

import numpy as np
import pytest

from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.program.instructions import AwaitReallocation
from realplan.planner.program.limits import DRAFT_HISTORY_BYTES, DRAFT_TABLE_BYTES
from realplan.planner.search.bound.branch_and_bound import REACHED, REFUTED
from realplan.planner.search.bound.prover import plain_bound_s
from realplan.planner.search.mcmc.chains import scorer
from realplan.planner.search.mcmc.kernel import DOES_NOT_FIT
from tests.planner.search.random_jobs import outcome, random_job, random_plan, random_space, space_of

ALGORITHMS = ["ppo", "remax", "dpo", "stale remax", "grpo with levers", "ppo on racks", "grpo in fp8", "long ppo"]
ALGORITHMS += [f"{name} with lora" for name in ("grpo", "ppo", "dpo", "stale remax")]
# In these no call comes before a reallocation.
NEVER_OVERLAPPED = ("dpo", "dpo with lora", "grpo in fp8", "grpo with lora")


def random_plans(algorithm, jobs, plans):
    for seed in range(jobs):
        space, rng = random_space(seed, algorithm), np.random.default_rng(seed)
        yield from ((space, *scorer(space.tables)(random_plan(space, rng))) for _ in range(plans))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow_except("ppo", "grpo with levers")
def test_the_kernel_agrees_with_the_simulator(algorithm):
    verdicts, overlapped, split = [], 0, 0
    for space, score, choices in random_plans(algorithm, jobs=12, plans=25):
        plan = Plan(space.job, *space.decode(choices))
        predicted = plan.predict()
        check_program(plan.program, space.job.dataflow)
        verdicts.append(predicted.leaves_margin)
        split += predicted.leaves_margin and any(call.layout.cp > 1 for call in plan.calls.values())
        overlapped += any(
            e.end_s > e.start_s for e in predicted.timeline if isinstance(e.instruction, AwaitReallocation)
        )
        if predicted.leaves_margin:
            assert math.exp(score) == pytest.approx(predicted.step_s, rel=1e-6)
        else:
            fillable_gib = predicted.memory_limit_gib * (1 - space.job.cluster.memory_margin)
            assert score - DOES_NOT_FIT == pytest.approx(predicted.peak_memory_gib / fillable_gib)
    assert min(verdicts.count(True), verdicts.count(False)) >= 20
    assert split >= 20 or algorithm != "long ppo"
    assert overlapped or algorithm in NEVER_OVERLAPPED, "some reallocation outlasts the call that it goes on beside"


def test_the_kernel_agrees_with_the_simulator_on_host_memory():
    verdicts = []
    for seed in range(6):
        job, rng = random_job(seed, "ppo"), np.random.default_rng(seed)
        cluster = job.cluster.model_copy(update={"memory_gib": 1000, "host_memory_gib": 3})
        space = space_of(job.model_copy(update={"cluster": cluster}))
        for score, choices in (scorer(space.tables)(random_plan(space, rng)) for _ in range(10)):
            predicted = Plan(space.job, *space.decode(choices)).predict()
            verdicts.append(predicted.fits)
            assert predicted.fits == (score < DOES_NOT_FIT)
            assert predicted.fits or score - DOES_NOT_FIT == pytest.approx(predicted.peak_host_memory_gib / 3)
    assert min(verdicts.count(True), verdicts.count(False)) >= 10


def test_the_kernel_leaves_host_memory_for_the_drafters():
    verdicts, job, rng = [], random_job(0, "ppo", speculation={"acceptance": 0.5}), np.random.default_rng(0)
    cluster = job.cluster.model_copy(update={"memory_gib": 1000, "host_memory_gib": 3})
    space = space_of(job.model_copy(update={"cluster": cluster}))
    drafters_gib = cluster.devices_per_node * (DRAFT_TABLE_BYTES + DRAFT_HISTORY_BYTES) / 2**30
    for score, choices in (scorer(space.tables)(random_plan(space, rng)) for _ in range(60)):
        predicted = Plan(space.job, *space.decode(choices)).predict()
        verdicts.append(3 < predicted.peak_host_memory_gib < 3 + drafters_gib)
        assert predicted.fits == (score < DOES_NOT_FIT)
    assert any(verdicts), "some plan would fit without them"


def only(space, choices):
    """The space that has nothing but this plan's layouts and offloads."""
    narrowed = space.narrowed(
        lambda call, rows: np.isin(rows["identity"], space.tables.rows["identity"][choices["row"]])
    )
    calls = narrowed.tables.calls.copy()
    calls["offloads"] = 1 << choices["offload"]
    return replace(narrowed, tables=narrowed.tables._replace(calls=calls))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.slow_except("ppo", "dpo", "grpo with lora")
def test_no_plan_that_fits_is_ever_refuted(algorithm):
    fitting = [each for each in random_plans(algorithm, jobs=12, plans=25) if each[1] < DOES_NOT_FIT]
    tight = 0
    for space, score, choices in fitting:
        narrowed = only(space, choices)
        assert outcome(narrowed, math.exp(score) * (1 + 1e-9)) == REACHED
        assert plain_bound_s(narrowed) <= math.exp(score) * (1 + 1e-9)
        tight += outcome(narrowed, math.exp(score) * 0.97) == REFUTED
    assert tight >= 10, "the relaxation comes near enough to these plans for an error in it to show"
