"""What every report says of a prediction: its range, its hours and cost, its digits, and how full memory is."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.cost.profile.file import Logged, Observed, Profile
from realplan.planner.cost.step.rounding import describe_need, rough, rough_gib
from realplan.planner.cost.step.uncertainty import Uncertainty
from realplan.planner.report.headline import explain_ranges, headline
from realplan.planner.report.profiles import profile_summary
from realplan.planner.report.rehearsal import Rehearsal
from realplan.planner.rules import tensor_room_bytes
from realplan.planner.units import GIB
from tests.planner.report.test_views import words
from tests.planner.spec import samples

WARNING = "Close to the memory limit"
OWN_DEVICE = "cluster.device={name: x1, tflops: 300, memory_gib: 64, memory_gbyte_s: 1500}"


def plan_with(*overrides, profile=None):
    """The options are spelled out, so that the peak does not follow the memory."""
    calls = {name: placement.to_entry() for name, placement in realplan.load_plan(samples.plan()).calls.items()}
    return realplan.load_plan({"job": samples.job(), "calls": calls}, overrides, profile)


def leaving_free(share, *overrides):
    return plan_with(f"cluster.memory_gib={plan_with().predict().peak_memory_gib / (1 - share)}", *overrides)


def test_a_headline_worked_by_hand():
    prediction = plan_with("training.steps=1000", "cluster.price_per_device_hour=2.5").predict()
    prediction = replace(prediction, step_s=140.7, uncertainty=Uncertainty(0.8, 1.5, ("fog", "rain")))
    assert prediction.step_range_s == pytest.approx((112.56, 211.05))
    assert (prediction.run_hours, prediction.run_cost) == pytest.approx((39.0833, 781.667), rel=1e-5)
    step, run = (paragraph.text for paragraph in headline(prediction))
    assert step == "Predicted step: 140 s (110 to 210 s), an upper bound."
    assert run == "Predicted run of 1,000 steps: 39 h (31 to 59 h), costing 780 (630 to 1,200) at 2.5 a device-hour."
    assert "widened for fog and rain." in explain_ranges([prediction])
    assert headline(replace(prediction, step_s=0.02))[1].text.startswith(
        "Predicted run of 1,000 steps: 20 s (16 to 30 s)"
    )


def test_one_device_has_no_network_to_price():
    alone = {
        "job": samples.job(cluster={"device": "h100", "devices_per_node": 1}),
        "calls": {"default": {"devices": 0}},
    }
    assert "Priced from the h100 preset. " in words(realplan.load_plan(alone))
    assert "Priced from the h100 preset (network: " in words(plan_with())


@pytest.mark.parametrize(
    ("overrides", "has_hours", "has_cost"),
    [
        ((), False, False),
        (("training.steps=10",), True, False),
        (("cluster.price_per_device_hour=2",), False, False),
        (("training.steps=10", "cluster.price_per_device_hour={a100: 1, H100: 2}"), True, True),
    ],
)
def test_hours_need_steps_and_a_cost_needs_a_price_too(tmp_path, overrides, has_hours, has_cost):
    plan_with(*overrides).save(tmp_path / "plan.yaml")
    shown = json.loads(CliRunner().invoke(app, ["show", str(tmp_path / "plan.yaml"), "--json"]).stdout)
    hours = 10 * shown["step_s"] / 3600
    assert shown["run_hours"] == (pytest.approx(hours) if has_hours else None)
    assert shown["run_cost"] == (pytest.approx(hours * 8 * 2) if has_cost else None)
    assert shown["step_range_s"][0] < shown["step_s"] < shown["step_range_s"][1]
    assert shown["memory_headroom_gib"] == pytest.approx(shown["memory_limit_gib"] - shown["peak_memory_gib"])


@pytest.mark.parametrize(
    ("price", "message"),
    [("{a100: 1}", "no price for h100"), ("{h100: 0}", "hour.h100: must be greater than 0"), ("[1]", "a number")],
)
def test_a_bad_price_is_refused(price, message):
    assert message in samples.refusal(plan_with, f"cluster.price_per_device_hour={price}")


def test_only_lengths_at_their_cap_make_an_upper_bound():
    capped, typical = plan_with(), plan_with("lengths.response={mean: 100, max: 256}")
    for plan, is_bound in ((capped, True), (typical, False)):
        assert plan.predict().to_dict()["step_is_upper_bound"] == is_bound
        for text in (words(plan), words(realplan.compare(plan)), plan.figure().axes[0].get_title("left")):
            assert ("an upper bound" in text) == is_bound


def test_a_report_names_what_widened_its_range():
    usual, own = plan_with(), plan_with(OWN_DEVICE)
    (doubt,) = set(own.predict().doubts) - set(usual.predict().doubts)
    assert doubt in words(own)
    assert doubt in own._repr_html_()
    assert doubt not in words(usual)


@pytest.mark.parametrize(
    ("strategy", "is_doubted"), [("actor_rollout_ref.actor.strategy=fsdp", True), ("model_engine=megatron", False)]
)
def test_experts_under_fsdp_widen_the_range(strategy, is_doubted):
    model = "actor_rollout_ref.model.path=Qwen/Qwen3-30B-A3B"
    batches = [f"actor_rollout_ref.{role}use_dynamic_bsz=True" for role in ("actor.", "rollout.log_prob_")]
    settings = ["python", "-m", "verl.trainer.main_ppo", "algorithm.adv_estimator=grpo", model, strategy, *batches]
    doubts = realplan.check(device="h200", settings=settings).prediction.doubts
    assert any("experts under FSDP" in doubt for doubt in doubts) == is_doubted


def test_rounding_keeps_two_digits():
    for value in 10 ** np.random.default_rng(0).uniform(-3, 7, 500):
        digits = rough(value).replace(",", "")
        assert float(digits) == pytest.approx(value, rel=0.05)
        assert len(digits.replace(".", "").strip("0")) <= 2
    assert [rough_gib(size) for size in (0.123, 9.96, 79.04, 139.0)] == ["0.12", "10", "79", "139"]
    assert [describe_need(size, 79.1) for size in (79.0, 79.2, 81)] == [
        "about 79 GiB",
        "just over 79 GiB",
        "about 81 GiB",
    ]


def test_no_time_in_a_report_has_more_than_two_digits():
    plan = plan_with("batch.prompts=8192")
    times = re.findall(r"([\d,.]+) s\b", words(plan) + words(realplan.compare(plan)))
    assert len(times) > 20
    assert [time for time in times if len(re.sub(r"\D", "", time).strip("0")) > 2] == []


@pytest.mark.parametrize(
    ("free", "margin", "warns"),
    [
        (0.04, 0.05, True),
        (0.06, 0.05, False),
        (0.06, 0.1, True),
        (0.04, 0, False),
        (0.01, 0, True),
        (-0.01, 0.05, False),
    ],
)
def test_a_plan_that_fits_inside_the_margin_is_warned_of(free, margin, warns):
    plan = leaving_free(free, f"cluster.memory_margin={margin}")
    assert (plan.predict().fits, plan.predict().to_dict()["near_memory_limit"]) == (free > 0, warns)
    assert (WARNING in words(plan)) == (WARNING in words(realplan.compare(plan))) == warns


def test_a_notebook_and_a_listing_of_the_program_warn_too(tmp_path, caplog):
    plan = leaving_free(0.035)
    assert "about 3% of a device is free" in plan._repr_html_()
    plan.save(tmp_path / "plan.yaml")
    CliRunner().invoke(app, ["show", str(tmp_path / "plan.yaml"), "--program"], catch_exceptions=False)
    assert WARNING in caplog.text


def test_host_memory_that_is_nearly_full_is_warned_of():
    plan = realplan.load_plan(samples.plan({"reference_infer": {"devices": "0-7", "offload": True}}))
    needed_gib = plan.predict().peak_host_memory_gib
    for spare, warns in ((1.01, True), (1.1, False)):
        source = {"job": samples.job(), "calls": {name: call.to_entry() for name, call in plan.calls.items()}}
        tight = realplan.load_plan(source, [f"cluster.host_memory_gib={spare * needed_gib}"])
        assert ("Close to the limit of host memory" in words(tight)) == warns


@pytest.mark.parametrize(("filled", "warns"), [(0.9, False), (0.97, True), (1.1, False)])
def test_a_rehearsal_warns_of_its_own_peak(filled, warns):
    prediction = leaving_free(0.2).predict()
    tensor_bytes = int(tensor_room_bytes(filled * prediction.memory_limit_gib * GIB))
    rehearsal = Rehearsal(prediction, {0: dict.fromkeys(prediction.run_peaks, tensor_bytes)}, np.zeros(1), 0)
    shown = rehearsal.to_dict()
    assert (WARNING in words(rehearsal)) == shown["near_memory_limit"] == warns
    assert shown["memory_headroom_gib"] == pytest.approx((1 - filled) * prediction.memory_limit_gib)
    assert shown["step_range_s"] == list(prediction.step_range_s)


def test_a_report_gives_the_models_and_the_links_that_it_assumed():
    # Qwen3-0.6B has 28 layers, each with 8 heads of 128 for keys and for values.
    assert "actor: qwen3-0.6b 596M 596M 112 KiB" in words(plan_with())
    assert "Links assumed" not in words(plan_with())
    assumed = words(plan_with(OWN_DEVICE, "cluster.nodes=2"))
    assert "each x1: 32 GB/s inside a node (cluster.intra_node_gbyte_s), 25 GB/s between nodes" in assumed
    assert "Host memory assumed: 1,024 GiB a node" in assumed
    stated = words(plan_with(OWN_DEVICE, "cluster.intra_node_gbyte_s=300", "cluster.host_memory_gib=256"))
    assert "Host memory assumed" not in stated
    assert "each x1: 32 GB/s to its host." in stated


def test_a_correction_from_a_log_is_shown_as_one(tmp_path):
    job = samples.job(framework="verl")
    lengths = [realplan.load_job(job, changes).lengths for changes in ((), ["lengths.response.mean=100"])]
    logged = Logged(framework="verl", calls={"actor_generate": 1.5}, weight_sync=2, between_calls_s=3.14)
    observed = Observed(assumed_lengths=lengths[0], lengths=lengths[1], slowdowns=(), logged=logged)
    samples.profile_of(job, observed=observed).save(tmp_path / "profile.json")
    profile = Profile.load(tmp_path / "profile.json")
    plan = realplan.load_plan(samples.plan(job=job), profile=profile)
    for text in (words(plan), profile_summary(profile)):
        assert "actor_generate 1.50x, weight sync 2.00x, 3.1 s more between calls" in text
        assert "responses of 100 tokens" in text
        assert "verl" in text
    assert "Profiled" not in profile_summary(profile)
    other_lengths = realplan.load_plan(samples.plan(job=job), ["lengths.response=512"], profile)
    assert "responses of" not in words(other_lengths)
    assert "Only the prompts' lengths are the log's" in words(other_lengths)
