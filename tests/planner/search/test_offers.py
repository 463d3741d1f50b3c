"""What a search and a sweep say of partial rollouts and drafts."""

import re

import pytest

import realplan
from realplan.planner.cost.profile.file import Observed
from realplan.planner.report.offers import Offers
from tests.planner.report.test_levers import JOB
from tests.planner.report.test_views import assert_legible, words
from tests.planner.spec import samples


def searched(*overrides, job=JOB):
    return realplan.search(realplan.load_job(job, overrides), proposals=2000)


def test_what_is_offered_is_off_and_a_search_with_it_gains_about_that():
    plan = searched()
    assert (plan.job.training.partial_rollout_tokens, plan.calls["actor_generate"].options.draft_tokens) == (None, 0)
    settings = re.findall(r"--set ((?:training.partial|speculation)\S+)\.", words(plan))
    offers = plan.search.to_dict()["offers"]
    for setting, offer in zip(settings, (offers["partial_rollouts"], offers["speculation"]), strict=True):
        taken = searched(setting)
        assert 0.85 * offer["step_s"] <= taken.predict().step_s <= 1.01 * offer["step_s"] < plan.predict().step_s
        assert setting.partition("=")[0] not in words(taken).partition("The search")[2]
    assert offers["partial_rollouts"]["max_age"] == 16384 / offers["partial_rollouts"]["tokens"] <= 8


@pytest.mark.parametrize(
    "overrides",
    [
        ["lengths.response=1024"],
        ["lengths.response={mean: 1000, sigma: 0.01, max: 1024}"],
        ["algorithm=remax", "batch.samples_per_prompt=1"],
        ["algorithm=generate", "batch.minibatches=1"],
    ],
)
def test_partial_rollouts_are_not_offered_without_a_tail_or_where_they_are_refused(overrides):
    assert searched(*overrides).search.offers.partial_rollouts is None


def test_nothing_is_offered_without_generation_and_no_drafts_against_a_pin():
    assert searched(job=samples.job(algorithm="sft")).search.offers == Offers()
    assert searched("pin.actor_generate.draft_tokens=0").search.offers.speculation is None


@pytest.mark.slow
def test_a_sweep_shows_gain_against_age_with_or_without_the_plain_point():
    result = realplan.sweep(JOB, {"training.partial_rollout_tokens": [None, 1024, 4096]})
    plain, low, high = result.to_records()
    assert (plain["gain"], high["gain"]) == (1, pytest.approx(plain["step_s"] / high["step_s"]))
    assert low["mean_age"] > high["mean_age"] > 0
    assert f"4096 {high['gain']:.2f}x" in words(result)
    assert "The gain is highest at" in words(result)
    assert max(map(len, repr(result).splitlines())) <= 80
    figure = result.figure()
    assert_legible(figure)
    (axes,) = [axes for axes in figure.axes if "against age" in axes.get_title("left")]
    assert axes.lines[0].get_xydata().tolist() == [[each["mean_age"] or 0, each["gain"]] for each in (plain, high, low)]
    (alone,) = realplan.sweep(JOB, {"training.partial_rollout_tokens": [4096]}).to_records()
    assert alone["gain"] == pytest.approx(high["gain"])


@pytest.mark.slow
def test_swept_acceptances_win_over_a_profiles():
    lengths = realplan.load_job(JOB).lengths
    observed = Observed(assumed_lengths=lengths, lengths=lengths, slowdowns=(), acceptance=0.9)
    profile = samples.profile_of(JOB, observed=observed)
    result = realplan.sweep(JOB, {"speculation.acceptance": [0.3, 0.6]}, profile=profile)
    low, high = result.to_records()
    assert (low["acceptance"], high["acceptance"]) == (0.3, 0.6)
    assert 1 < low["gain"] < high["gain"]
    assert_legible(result.figure())


def test_a_sweep_over_the_kept_share_of_a_job_that_only_says_true():
    job = JOB | {"algorithm": JOB["algorithm"] | {"dynamic_sampling": True}}
    few, most = realplan.sweep(job, {"algorithm.dynamic_sampling.kept_share": [0.3, 0.9]}).to_records()
    assert few["groups_started"] > 64 / 0.3 > most["groups_started"]
    assert few["step_s"] > most["step_s"]
