"""The search splits long sequences where that gains, and only in ways that the runtime executes."""

import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.report.search_summary import LEAST_CP_GAIN
from realplan.planner.search import best_plan
from realplan.planner.search.fusion import fuse
from realplan.planner.search.space.candidates import layout_batches, usual_degrees
from tests.planner.test_tail_tp import JOB as LONG_TAILED

SFT = {
    "algorithm": "sft",
    "models": {"actor": "qwen2.5-7b"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 1},
    "lengths": {"prompt": 1024, "response": 64_512},
}
# With four KV heads and 28 others, TP stops at 4. One sequence leaves replicas and stages nothing to do.
NARROW = SFT | {"pin": {"actor_train": {"tp": 2}}}


def head_cuts(job, name="actor_train"):
    job = realplan.load_job(job)
    call = job.dataflow[name]
    return {(each.tp, each.cp) for each in layout_batches(CostModel(job), call, usual_degrees(job, call, "megatron"))}


def test_the_space_has_the_cuts_of_the_heads_that_tile_a_node():
    assert head_cuts(SFT) == {(1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (4, 1)}


def test_short_sequences_generation_and_models_that_do_not_run_are_not_split():
    grpo = SFT | {"algorithm": "grpo", "batch": {"prompts": 1, "samples_per_prompt": 2}}
    grpo["models"] = SFT["models"] | {"reward": "rewards.py:score"}
    for cuts in (
        head_cuts(SFT | {"lengths": {"prompt": 1024, "response": 15_000}}),
        head_cuts(grpo, "actor_generate"),
        head_cuts(SFT | {"models": {"actor": "gemma-2-2b"}}),
    ):
        assert {cp for _, cp in cuts} == {1}


def test_a_pinned_cp_gets_a_tp_that_runs_or_else_a_warning(caplog):
    assert head_cuts(SFT | {"pin": {"actor_train": {"cp": 2}}}) == {(1, 2), (2, 2)}
    realplan.search(SFT | {"pin": {"actor_train": {"cp": 8}}}, proposals=1000)
    assert "to run, tp 1 x cp 8 must divide the 28 attention heads" in caplog.text


def test_the_search_says_what_cp_gains():
    plan = realplan.search(NARROW, proposals=5000)
    plain = realplan.search(SFT | {"pin": {"actor_train": {"tp": 2, "cp": 1}}}, proposals=5000)
    assert plan.calls["actor_train"].layout.cp == 2
    assert plan.search.cp == pytest.approx((plan.predict().step_s, plain.predict().step_s))
    assert plan.predict().step_s < plain.predict().step_s * (1 - LEAST_CP_GAIN)
    assert f"makes it {plain.predict().step_s / plan.predict().step_s:.2f}x as fast" in " ".join(repr(plan).split())
    assert plain.search.cp is None


def test_too_small_a_gain_is_not_taken_but_the_bound_covers_it(monkeypatch):
    split = realplan.search(NARROW, proposals=5000)
    monkeypatch.setattr(best_plan, "LEAST_CP_GAIN", 0.9)
    plan = realplan.search(NARROW, proposals=5000)
    assert plan.calls["actor_train"].layout.cp == 1
    assert plan.search.lower_bound_s <= split.predict().step_s < plan.predict().step_s


def test_the_search_says_where_nothing_fits_without_cp():
    job = SFT | {"lengths": {"prompt": 1024, "response": 80_000}, "pin": {"actor_train": {"tp": 1, "pp": 1}}}
    plan = realplan.search(job, proposals=5000)
    assert plan.calls["actor_train"].layout.cp == 4
    assert plan.search.cp.step_without_s is None
    assert "Without context parallelism (cp), no plan" in " ".join(repr(plan).split())


def searched_where_cp_leaves_no_room_for_a_tail(monkeypatch, without_cp=fuse._with_tails):
    """cp gains under 1% on this job, and moving the tail 4%."""

    def with_tails(plan, migrations):
        return plan if plan.calls["actor_train"].layout.cp > 1 else without_cp(plan, migrations)

    monkeypatch.setattr(fuse, "_with_tails", with_tails)
    monkeypatch.setattr(best_plan, "LEAST_CP_GAIN", 0)
    job = LONG_TAILED | {"batch": LONG_TAILED["batch"] | {"minibatches": 4}}
    return realplan.search(job | {"pin": {"actor_train": {"tp": 1, "pp": 2}}}, proposals=5000)


def test_fusion_is_tried_on_the_plan_without_cp_too(monkeypatch):
    plan = searched_where_cp_leaves_no_room_for_a_tail(monkeypatch)
    assert plan.calls["actor_generate"].tail
    assert (plan.calls["actor_train"].layout.cp, plan.search.cp) == (1, None)
    assert plan.search.lower_bound_s <= plan.predict().step_s < 0.98 * plan.search.unfused.step_s


def test_ctrl_c_during_that_try_keeps_the_plan_with_cp_and_counts_as_a_stop(monkeypatch):
    def interrupt(plan, migrations):
        raise KeyboardInterrupt

    plan = searched_where_cp_leaves_no_room_for_a_tail(monkeypatch, interrupt)
    assert plan.calls["actor_train"].layout.cp > 1
    assert plan.search.interrupted
