"""The search over fused plans: its bound against random ones, its pins, and a gain that is there to be found."""

import numpy as np
import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.plan import Plan
from realplan.planner.search.bound.branch_and_bound import REACHED, REFUTED
from realplan.planner.search.fusion import fuse
from realplan.planner.search.fusion.tail_migration import Migration
from realplan.planner.search.fusion.trainer_pairs import Pairing
from realplan.planner.spec.call_entry import Tail
from tests.planner.search.random_jobs import outcome, random_job, random_options, random_plan, space_of
from tests.planner.search.test_search import PPO_8B

LONG_TAILED = PPO_8B | {"lengths": {"prompt": 512, "response": {"mean": 600, "max": 4096}}}
# Enough to infer beside the tail for moving it to gain several percent.
MUCH_TO_INFER = LONG_TAILED | {"batch": {"prompts": 1024, "minibatches": 4}}
ON_ONE_MESH = {"devices": "0-23", "pp": 6}
FUSED = {"actor_train": ON_ONE_MESH, "critic_train": ON_ONE_MESH | {"fuse_with": "actor_train"}}


def random_fused_plan(space, rng, pair, tail):
    """Returns the plan, and the identities of its rows. Raises InputError for about half of the draws."""
    choices, rows = random_plan(space, rng), space.tables.rows

    def redraw(call, wanted):
        own = np.flatnonzero(wanted(space.rows_of(call)))
        if len(own):
            choices[call]["row"], choices[call]["first_device"] = (
                space.tables.calls[call]["first_row"] + rng.choice(own),
                0,
            )

    devices = space.job.cluster.devices
    for call in (4, 5) if pair else ():
        redraw(call, lambda own: (own["size"] == devices) & (own["pp"] > 1))
    if tail:
        redraw(0, lambda own: (own["size"] == devices) & (own["pp"] == 1))
    entries, order = space.decode(choices)
    for call in space.job.dataflow.calls:
        entry = entries[call.name]
        if rng.random() < 0.4:
            options = random_options(space.job, call, entry.tp, entry.stage_layers, rng)
            entries[call.name] = entry.model_copy(update=options)
    if pair:
        entries["critic_train"] = entries["critic_train"].model_copy(update={"fuse_with": "actor_train"})
    if tail:
        moved = Tail(samples=int(rng.integers(1, space.job.batch.prompts)), devices=range(devices // 2, devices))
        entries["actor_generate"] = entries["actor_generate"].model_copy(update={"tail": moved})
    return Plan(space.job, entries, order), rows["identity"][choices["row"]]


@pytest.mark.parametrize(("pair", "tail"), [(True, False), (False, True), (True, True)])
@pytest.mark.slow
def test_no_fused_plan_that_fits_is_ever_refuted(pair, tail):
    checked = tight = 0
    for seed in range(10):
        job = random_job(
            seed, "ppo", nodes=1 + seed % 2, node=4, lengths={"prompt": 64, "response": {"mean": 40, "max": 400}}
        )
        whole, rng = space_of(job).executable(), np.random.default_rng(seed)
        for _ in range(14):
            try:
                plan, identities = random_fused_plan(whole, rng, pair, tail)
            except realplan.InputError:
                continue
            if not plan.predict().fits:
                continue
            space = whole.narrowed(lambda call, rows, own=identities: np.isin(rows["identity"], own)).optimistic()
            optimistic = Pairing(space, 4, 5).optimistic() if pair else space
            if tail:
                optimistic = Migration(CostModel(job), space, job.dataflow.generator).optimistic(optimistic)
            assert outcome(optimistic, plan.predict().step_s * (1 + 1e-9)) == REACHED
            checked += 1
            tight += outcome(optimistic, plan.predict().step_s * 0.8) == REFUTED
    assert checked >= 15
    assert tight >= 3, "the relaxation comes near enough to these plans for an error in it to show"


def test_it_moves_a_long_tail_unless_a_pin_forbids_that(tmp_path):
    plan = realplan.search(MUCH_TO_INFER, proposals=100_000)
    summary = plan.search
    assert plan.calls["actor_generate"].tail
    assert summary.lower_bound_s < plan.predict().step_s < summary.unfused.step_s
    assert plan.predict().step_s < summary.unfused.lower_bound_s, "the bound for whole calls would not have held"
    plan.save(tmp_path / "plan.yaml")
    assert realplan.load_plan(tmp_path / "plan.yaml").predict().step_s == pytest.approx(plan.predict().step_s, rel=1e-9)

    pins = {"actor_generate": {"tail": False}, "actor_train": {"fuse_with": False}}
    whole = realplan.search(MUCH_TO_INFER | {"pin": pins}, proposals=100_000)
    assert whole.search.unfused is None
    assert not any(call.tail or call.fuse_with for call in whole.calls.values())


@pytest.mark.slow
def test_a_fusion_that_gains_under_two_percent_is_not_kept(monkeypatch):
    def gain_of_any_fusion(job):
        plan = realplan.search(job, proposals=100_000)
        return 1 - plan.predict().step_s / plan.search.unfused.step_s

    jobs = (LONG_TAILED | {"batch": {"prompts": prompts, "minibatches": 4}} for prompts in (256, 192, 128, 96, 64))
    with monkeypatch.context() as patch:
        patch.setattr(fuse, "LEAST_FUSION_GAIN", 0)
        job = next(job for job in jobs if 0.002 < gain_of_any_fusion(job) < 0.02)
    plan = realplan.search(job, proposals=100_000)
    assert not any(call.tail or call.fuse_with for call in plan.calls.values())
    assert "No fusion was found to gain 2%" in " ".join(repr(plan).split())


def test_the_bound_covers_a_tail_that_is_larger_than_any_that_the_search_tries():
    mostly_capped = {"prompt": 512, "response": {"max": 1024, "mean": 990}}
    job = realplan.load_job(PPO_8B | {"lengths": mostly_capped})
    assert not Migration(CostModel(job), space_of(job), job.dataflow.generator).thresholds
    pins = {"actor_train": {"fuse_with": False}}
    summary = realplan.search(PPO_8B | {"lengths": mostly_capped, "pin": pins}, proposals=1000).search
    assert summary.lower_bound_s < summary.unfused.lower_bound_s


def test_it_fuses_two_deep_pipelines_that_must_share_their_devices(tmp_path):
    job = PPO_8B | {"batch": {"prompts": 64, "minibatches": 4}, "pin": dict.fromkeys(FUSED, ON_ONE_MESH)}
    plan = realplan.search(job, proposals=100_000)
    assert plan.calls["critic_train"].fuse_with == "actor_train"
    assert plan.search.lower_bound_s <= plan.predict().step_s < 0.95 * plan.search.unfused.step_s
    plan.save(tmp_path / "plan.yaml")
    assert realplan.load_plan(tmp_path / "plan.yaml").predict().step_s == pytest.approx(plan.predict().step_s, rel=1e-9)


@pytest.mark.slow
def test_pinned_fusion_holds_even_where_it_loses():
    pins = {
        "actor_generate": {"tail": {"samples": 200, "devices": "0-1"}},
        "actor_train": {"fuse_with": "critic_train", "fused_memory_factor": 1.1, "pp": 2},
    }
    plan = realplan.search(LONG_TAILED | {"pin": pins}, proposals=100_000)
    generate, train = plan.calls["actor_generate"], plan.calls["actor_train"]
    assert generate.tail == Tail(samples=200, devices=range(2))
    assert (train.fuse_with, train.options.fused_memory_factor, train.layout.reversed) == ("critic_train", 1.1, True)
    assert plan.predict().fits
    assert plan.predict().step_s > plan.search.unfused.step_s
    assert "The pins fuse" in repr(plan)


@pytest.mark.slow
def test_either_trainers_pinned_devices_hold_and_context_parallel_trainers_can_be_fused():
    pins = {"critic_train": {"fuse_with": "actor_train", "devices": "8-23"}}
    calls = realplan.search(PPO_8B | {"pin": pins}, proposals=1000).calls
    assert calls["actor_train"].layout.mesh == calls["critic_train"].layout.mesh == range(8, 24)
    pins = {name: {"cp": 2, "pp": 2} for name in FUSED}
    pins["critic_train"]["fuse_with"] = "actor_train"
    calls = realplan.search(PPO_8B | {"pin": pins}, proposals=1000).calls
    assert [calls[name].layout.cp for name in FUSED] == [2, 2]
    assert calls["critic_train"].fuse_with == "actor_train"


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"critic_train": {"fuse_with": "actor_train", "pp": 1}}, "no two layouts that can be fused"),
        (FUSED | {"actor_train": {"fuse_with": "critic_train"}}, "give fuse_with only once"),
        (FUSED | {"actor_train": {"fuse_with": False}}, "give fuse_with only once"),
        (
            FUSED | {"actor_train": {"devices": "0-11"}, "critic_train": FUSED["critic_train"] | {"devices": "12-23"}},
            "no two layouts",
        ),
        ({"actor_generate": {"devices": "0-7", "tail": {"samples": 4, "devices": "8-15"}}}, "on tail.devices"),
    ],
)
def test_pins_that_cannot_be_fused(pins, message):
    with pytest.raises(realplan.InputError, match=message):
        realplan.search(PPO_8B | {"pin": pins}, proposals=1000)
