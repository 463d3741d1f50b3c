"""The search for a tail's own TP: against trying them all, under pins, and its bound against random plans."""

from itertools import combinations, product

import numpy as np
import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.plan import Plan
from realplan.planner.search.bound.branch_and_bound import REACHED, REFUTED
from realplan.planner.search.fusion.tail_migration import Migration
from realplan.planner.search.search import search
from realplan.planner.spec.call_entry import Tail
from tests.planner.search.random_jobs import outcome, random_job, random_options, random_plan, space_of
from tests.planner.test_tail_tp import JOB


def searched(pin=None, **changes):
    return realplan.search(JOB | {"pin": {"actor_generate": pin} if pin else {}} | changes, proposals=20_000)


def test_it_narrows_the_main_part_and_widens_the_tail_though_nothing_runs_beside_it():
    plan, whole = searched(), searched({"tail": False})
    generate = plan.calls["actor_generate"]
    assert generate.layout.tp < whole.calls["actor_generate"].layout.tp <= generate.tail.tp
    assert plan.search.lower_bound_s < plan.predict().step_s < plan.search.unfused.lower_bound_s
    others = (
        whole.with_call("actor_generate", tp=tp, tail={"samples": samples, "devices": devices, "tp": wider})
        for (tp, wider), samples, devices in product(combinations((1, 2, 4), 2), (16, 100, 400, 1600), ("0-7", "4-7"))
    )
    assert plan.predict().step_s < 1.005 * min(other.predict().step_s for other in others)


@pytest.mark.parametrize(
    "changes",
    [
        {"speculation": {"acceptance": 0.5}},
        {"algorithm": JOB["algorithm"] | {"dynamic_sampling": {"kept_share": 0.9}}},
        {"training": {"partial_rollout_tokens": 24_000}},
    ],
    ids=["drafts", "dynamic sampling", "partial rollouts"],
)
@pytest.mark.slow_except("drafts")
def test_it_still_finds_the_tail_beside(changes):
    plan, whole = searched(**changes), searched({"tail": False}, **changes)
    generate = plan.calls["actor_generate"]
    assert generate.tail.tp > generate.layout.tp
    assert bool(generate.options.draft_tokens) == ("speculation" in changes)
    assert plan.search.lower_bound_s < plan.predict().step_s < 0.98 * whole.predict().step_s


@pytest.mark.parametrize("can_move", [True, False])
def test_fusion_is_announced_only_where_there_is_any_to_try(can_move):
    said, pin = [], {} if can_move else {"actor_generate": {"tail": False}}
    search(realplan.load_job(JOB | {"pin": pin}), None, minutes=1, proposals=1000, seed=0, status=said.append)
    assert ("Trying to fuse calls" in said) == can_move


def test_a_pinned_tp_is_the_main_parts():
    generate = searched({"tp": 1}).calls["actor_generate"]
    assert (generate.layout.tp, generate.tail.tp) == (1, 4)


def test_a_pinned_tail_holds_even_where_it_loses():
    tail = {"samples": 64, "devices": "0-7", "tp": 1}
    plan = searched({"tail": tail})
    assert plan.calls["actor_generate"].tail == Tail(**tail)
    assert plan.calls["actor_generate"].layout.tp > 1
    assert plan.predict().step_s > plan.search.unfused.step_s


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ({"tail": {"samples": 64, "devices": "0-7", "tp": 8}}, "tail.tp can be 1, 2, 4"),
        ({"tp": 4, "tail": {"samples": 64, "devices": "0-7", "tp": 4}}, "unless tail.tp differs"),
        ({"pp": 2, "tail": {"samples": 64, "devices": "0-7", "tp": 4}}, "needs pp 1"),
        ({"devices": "0-3", "tail": {"samples": 64, "devices": "4-7", "tp": 4}}, "among the call's devices"),
    ],
)
def test_pins_that_leave_no_such_tail(pin, message):
    with pytest.raises(realplan.InputError, match=message):
        searched(pin)


def random_plan_with_tail(space, rng):
    """Returns the plan, and the identities of its rows. Raises InputError for some of the draws."""
    job, choices, rows = space.job, random_plan(space, rng), space.rows_of(0)
    choices[0]["row"], choices[0]["first_device"] = rng.choice(np.flatnonzero(rows["pp"] == 1)), 0
    entries, order = space.decode(choices)
    call, entry = job.dataflow.generator, entries["actor_generate"]
    tp = int(rng.choice(job.shapes["actor"].tp_degrees(job.cluster.devices_per_node)))
    devices = entry.devices[: tp * int(rng.integers(1, 2 * len(entry.devices) // tp + 2))]
    keys = {"tail": Tail(samples=int(rng.integers(1, call.sequences)), devices=devices, tp=tp)}
    keys |= random_options(job, call, entry.tp, entry.stage_layers, rng) if rng.random() < 0.4 else {}
    entries[call.name] = entry.model_copy(update=keys)
    return Plan(job, entries, order), space.tables.rows["identity"][choices["row"]]


LEVERS = {
    "plain": {},
    "drafts": {"speculation": {"acceptance": 0.7}},
    "partial rollouts": {"training": {"partial_rollout_tokens": 500}},
    "dynamic sampling": {"algorithm": {"name": "grpo", "dynamic_sampling": True}},
}


@pytest.mark.parametrize(("algorithm", "lever"), [("ppo", "plain"), *(("grpo", lever) for lever in LEVERS)])
@pytest.mark.slow_except("grpo-plain")
def test_no_such_plan_that_fits_is_ever_refuted(algorithm, lever):
    checked = tight = 0
    # The bound is looser with drafts, so it takes more plans to find some that it comes near.
    for seed in range(30 if lever == "drafts" else 10):
        lengths = {"prompt": 64, "response": {"mean": 100, "max": 2000}}
        keys = {"algorithm": algorithm, "lengths": lengths} | LEVERS[lever]
        job = random_job(seed, nodes=1 + seed % 2, node=4, **keys)
        whole, rng = space_of(job).executable(), np.random.default_rng(seed)
        for _ in range(14):
            try:
                plan, identities = random_plan_with_tail(whole, rng)
            except realplan.InputError:
                continue
            if not plan.predict().fits:
                continue
            space = whole.narrowed(lambda call, rows, own=identities: np.isin(rows["identity"], own)).optimistic()
            optimistic = Migration(CostModel(job), space, job.dataflow.generator).optimistic(space)
            assert outcome(optimistic, plan.predict().step_s * (1 + 1e-9)) == REACHED
            checked += 1
            tight += outcome(optimistic, plan.predict().step_s * 0.9) == REFUTED
    assert checked >= 30
    assert tight >= 5, "the relaxation comes near enough to these plans for an error in it to show"
