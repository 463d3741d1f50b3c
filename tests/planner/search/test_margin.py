"""Every search leaves the job's margin of memory free, says what that costs, and says so where nothing leaves it."""

import math
import re
import shlex
from dataclasses import replace
from functools import cache

import pytest

import realplan
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.plan import entries_of
from realplan.planner.report.search_summary import MarginCost, describe_margin
from realplan.runtime.replanning.policy import ReplanningPolicy
from realplan.runtime.replanning.subprocess_search import SearchRequest, answer

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "qwen2.5-7b", "reward": "rewards.py:score"},
    "cluster": {"device": "a100-40gb", "devices_per_node": 8},
    "batch": {"prompts": 256, "samples_per_prompt": 16, "minibatches": 4},
    "lengths": {"prompt": 512, "response": 4096},
}
FRAMEWORKS = [None, "verl"]


def job_with(margin, *overrides):
    return realplan.load_job(JOB, [f"cluster.memory_margin={margin}", *overrides])


def searched(job, framework=None):
    return realplan.search(job, framework=framework, proposals=12 if framework else 50_000)


@cache
def best_with(margin, framework):
    return searched(job_with(margin), framework)


def free_share(plan):
    return 1 - plan.predict().peak_memory_gib / plan.predict().memory_limit_gib


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_margin_is_left_free_and_its_cost_is_that_against_a_search_without(framework):
    careful, bold = (best_with(margin, framework) for margin in (0.3, 0))
    assert 0 <= free_share(bold) < 0.3 <= free_share(careful)
    assert careful.search.lower_bound_s <= bold.predict().step_s < careful.predict().step_s
    cost = careful.search.to_dict()["margin"]
    assert (cost["share"], cost["step_s"]) == (0.3, careful.predict().step_s)
    assert cost["step_without_s"] == pytest.approx(bold.predict().step_s, rel=0.01)
    text = " ".join(repr(careful).split())
    said = re.search(r"Leaving 30% of each device free \(cluster.memory_margin\) costs about ([\d.]+)%", text)
    assert float(said[1]) == pytest.approx(100 * (careful.predict().step_s / bold.predict().step_s - 1), abs=1)
    assert bold.search.margin is None
    assert "Leaving" not in repr(bold)
    assert describe_margin(replace(careful.search, margin=MarginCost(0.3, 10.0, 10.0))) is None


def test_baselines_leave_it_too():
    careful, bold = (best_with(margin, None).search.baselines for margin in (0.3, 0))
    assert all((careful[name] or math.inf) > bold[name] for name in ("symmetric", "deepspeed_chat", "hybridflow"))


def test_open_options_leave_it_but_stated_ones_fit_up_to_the_limit():
    bold = best_with(0, None)
    stated = {name: placement.to_entry() for name, placement in bold.calls.items()}
    kept, chosen = (realplan.Plan(job_with(0.15), entries, bold.order) for entries in (stated, entries_of(bold)))
    assert (kept.predict().fits, kept.predict().leaves_margin) == (True, False)
    assert free_share(kept) == free_share(bold) < 0.15 <= free_share(chosen)


@pytest.mark.parametrize(("framework", "memory_gib"), [(None, 56), ("verl", 24)])
@pytest.mark.slow
def test_where_only_the_margin_is_in_the_way_the_advice_works(framework, memory_gib):
    small = "cluster.devices_per_node=4", f"cluster.memory_gib={memory_gib}"
    with pytest.raises(realplan.DoesNotFitError, match=r"no plan found leaves 50% .* predicted to fit") as refusal:
        searched(job_with(0.5, *small), framework)
    margin, nodes = re.findall(r"--set (\S+)", str(refusal.value))
    assert 0 < searched(job_with(0.5, *small, margin), framework).job.cluster.memory_margin < 0.5
    assert free_share(searched(job_with(0.5, *small, nodes), framework)) >= 0.5


def test_where_more_devices_cannot_keep_the_margin_the_refusal_says_only_that():
    job = job_with(0.5, "cluster.devices_per_node=4", "cluster.memory_gib=56", "pin.actor_train.devices=0-3")
    with pytest.raises(realplan.DoesNotFitError, match=r"runs out\. More devices do not help with the job's margin: "):
        searched(job)


def test_a_sweep_has_no_plan_at_such_a_point_and_says_why(caplog):
    job = job_with(0.5, "cluster.devices_per_node=4")
    result = realplan.sweep(job, {"cluster.memory_gib": [10, 56, 120]}, minutes=0.001)
    verdicts = [(point["fits"], point["lacks_margin"]) for point in result.to_dict()["points"]]
    assert verdicts == [(False, False), (False, True), (True, False)]
    assert "no plan found leaves 50%" in caplog.text
    assert re.search(r"10 +4 +no fit\s+56 +4 +too tight", repr(result))
    assert "only with a lower cluster.memory_margin: 56." in result.findings()[0]
    assert "Nothing fits" not in replace(result, points=result.points[:2]).findings()[0]


@pytest.mark.parametrize("margin", [0.05, 0.3])
def test_the_repairs_that_check_suggests_leave_it(margin, tmp_path):
    words = export(DIALECTS["verl"], best_with(0, "verl")).words
    (tmp_path / "run.sh").write_text(f"launch {shlex.join(words)} actor_rollout_ref.rollout.gpu_memory_utilization=1\n")
    verdict = check(tmp_path / "run.sh", device="a100-40gb", overrides=[f"cluster.memory_margin={margin}"])
    assert verdict.fits is False
    assert verdict.suggestions
    assert all(free_share(trial.reading.plan) >= margin for trial in verdict.suggestions)


def test_replanning_offers_only_a_plan_that_leaves_it():
    def replanned(job):
        found = answer(SearchRequest(job, None, 1e6, 100, ReplanningPolicy(proposals=50_000)))
        return found and realplan.Plan(job, *found)

    assert free_share(replanned(job_with(0.3))) >= 0.3
    assert replanned(job_with(0.5, "cluster.devices_per_node=4", "cluster.memory_gib=56")) is None


@pytest.mark.parametrize("margin", [0.02, 0.05, 0.08])
def test_an_open_kv_budget_takes_the_little_room_that_large_weights_leave(margin):
    job = job_with(margin, "models.actor=qwen2.5-32b", "cluster.device=h100", "cluster.nodes=4")
    calls = {"default": {"devices": "0-23", "tp": 8}, "actor_generate": {"devices": "24-31"}}
    predicted = realplan.load_plan({"job": job, "calls": calls}).predict()
    unused_gib = predicted.memory_limit_gib * (1 - margin) - predicted.calls["actor_generate"].peak_memory_gib
    assert 0 <= unused_gib < 0.5
