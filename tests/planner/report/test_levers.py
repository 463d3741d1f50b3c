"""Partial rollouts, dynamic sampling, drafts and a tail's own TP, as the views show them."""

import json

import numpy as np
import pytest

import realplan
from realplan.planner.plan import view_of
from realplan.planner.report.analysis.decoding_curve import decoding_curve
from realplan.planner.report.drawing import kinds_for
from realplan.planner.report.page import html_page
from tests.planner.report.test_views import assert_legible, words
from tests.planner.spec import samples

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "qwen2.5-7b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 64, "samples_per_prompt": 8, "minibatches": 2},
    "lengths": {"prompt": 150, "response": {"median": 800, "p99": 8000, "max": 16384}},
}
LEVERS = {
    "partial": (["training.partial_rollout_tokens=4096"], {}),
    "filtered": (["algorithm.dynamic_sampling.kept_share=0.5"], {}),
    "drafts": (["speculation.acceptance=0.5"], {"draft_tokens": 4}),
    "tail": ([], {"tail": {"samples": 16, "devices": "0-7", "tp": 4}}),
}


def plan_with(*levers):
    overrides = [override for lever in levers for override in LEVERS[lever][0]]
    options = {key: value for lever in levers for key, value in LEVERS[lever][1].items()}
    calls = {"default": {"devices": "0-7", "tp": 4}, "actor_generate": {"devices": "0-7", "kv_cache_gib": 30} | options}
    return realplan.load_plan({"job": JOB, "calls": calls}, overrides)


def generation_s(plan):
    return plan.predict().calls["actor_generate"].time_s


@pytest.mark.parametrize("lever", ["partial", "filtered", "drafts"])
def test_a_lever_is_explained_by_what_generation_takes_without_it(lever):
    plan, plain = plan_with(lever), plan_with()
    with_s, without_s = (f"{float(f'{generation_s(each):.2g}'):g} s" for each in (plan, plain))
    assert f"actor_generate takes {with_s} in place of {without_s}" in words(plan)
    assert "in place of" not in words(plain)


def test_responses_that_outlive_a_step_are_not_said_to_be_waited_for():
    assert "waiting for its longest responses" in words(plan_with())
    assert "larger caches and new prefills" in words(plan_with("partial"))


def test_a_tails_own_tp_is_explained_and_its_shares_stay_whole():
    plan = plan_with("tail")
    assert "its last 16 samples go on with tp 4" in words(plan)
    assert "if it stayed at tp 1. It shares the weights of a call" in words(plan)
    apart = plan.with_call("actor_train", tp=2)
    assert "Reallocating the weights for it takes 0.0" in words(apart)
    assert sum("for the tail" in axes.get_title("left") for axes in apart.figure("transfers").axes) == 1
    shares = [record["share"] for record in plan.to_records("device_time")]
    assert (sum(shares), min(shares) >= 0) == (pytest.approx(1), True)


def test_a_prediction_says_what_it_assumed():
    plan = plan_with("partial", "filtered", "drafts")
    figures = json.loads(json.dumps(plan.predict().to_dict()))["rollouts"]
    assert [figures[key] for key in ("acceptance", "kept_share", "groups_started", "max_age")] == [0.5, 0.5, 128, 4]
    assert 0 < figures["stale_token_share"] < figures["mean_age"] < 4
    assert plan_with().predict().to_dict()["rollouts"] is None
    assert "Assumed: 50% of drafted tokens are accepted" in words(plan)
    assert "Assumed: 50% of the groups are kept" in words(plan)
    assert "drafts no tokens" in words(plan.with_call("actor_generate", draft_tokens=None))
    assert "as if none were accepted" in words(plan_with().with_call("actor_generate", draft_tokens=4))


def test_a_comparison_has_the_price_in_age():
    comparison = realplan.compare(plan_with(), partial=plan_with("partial"), drafts=plan_with("drafts"))
    assert [record["max_age"] for record in comparison.to_records()] == [None, 4, None]
    for row in ("age at most 4", "drafts accepted 50%", "drafts 4 tokens"):
        assert row in words(comparison)
    assert max(map(len, repr(comparison).splitlines())) <= 80


@pytest.mark.parametrize("levers", [(), ("partial", "filtered", "drafts"), ("filtered",), ("drafts", "tail")], ids=str)
def test_the_figure_of_generation_ends_when_the_call_does(levers):
    plan = plan_with(*levers)
    view = view_of(plan)
    resumed = next((run for run in view.program.runs if run.resumes), None)
    curve = decoding_curve(view.costs, view.runs["actor_generate"], resumed)
    assert curve.edges_s[-1] == pytest.approx(generation_s(plan))
    assert np.all(np.diff(curve.edges_s, prepend=0) >= 0)
    assert curve.drafted[-1] == 4 * ("drafts" in levers)
    assert curve.drafted[0] < 4
    assert ("generation" in kinds_for(view)) == bool(levers)
    for kind in ("generation", "timeline"):
        assert_legible(plan.figure(kind))


def test_the_page_has_the_figure_of_generation():
    assert '<img alt="Generation"' in html_page(view_of(plan_with("tail")))


def test_responses_of_one_token_have_a_figure_and_a_job_without_any_has_none():
    assert_legible(realplan.load_plan(samples.plan(), ["lengths.response=1"]).figure("generation"))
    offline = realplan.load_plan(samples.plan(job=samples.job(algorithm="sft")))
    assert "generates nothing" in samples.refusal(offline.figure, "generation")


@pytest.mark.parametrize(
    ("kept_share", "max_rounds", "stops"),
    # The first round starts one batch, and each later one at most eight.
    [(0.9, 1, True), (1, 1, False), (0.5, 2, False), (0.01, 10, True), (0.01, 100, False)],
)
def test_a_job_with_too_few_rounds_for_its_kept_share_is_told_so(kept_share, max_rounds, stops):
    sampling = {"algorithm.dynamic_sampling": {"kept_share": kept_share, "max_rounds": max_rounds}}
    plan = realplan.load_plan({"job": JOB, "calls": {"default": {"devices": "0-7", "tp": 4}}}, sampling)
    assert ("raise algorithm.dynamic_sampling.max_rounds" in words(plan)) == stops


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["algorithm.dynamic_sampling=true", "training.partial_rollout_tokens=16384"], "let surplus groups wait"),
        (["training.partial_rollout_tokens=4096", "pin.actor_infer.tp=4"], "stop a response after 4,096 tokens"),
    ],
)
def test_a_lever_is_explained_where_another_key_cannot_stand_without_it(overrides, phrase):
    plan = realplan.load_plan({"job": JOB, "calls": {"default": {"devices": "0-7", "tp": 4}}}, overrides)
    assert phrase in words(plan)
