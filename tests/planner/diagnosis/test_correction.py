"""The stages of a predicted step, and the profile that makes them take what a log measured."""

import shlex

import pytest

from realplan.planner.correction import repriced
from realplan.planner.diagnosis.correction import correction_of, with_lengths
from realplan.planner.diagnosis.stages import comparable, predicted_stages
from realplan.planner.frameworks.check import check
from realplan.planner.spec.lengths import Lengths
from tests.planner.diagnosis.logs import SLIME, A, verl_plan

SEEN = Lengths.parse({"prompt": {"mean": 100, "max": 512}, "response": {"mean": 700, "max": 2048}}, "seen")
OFFLOADED = {f"{A}.actor.fsdp_config.param_offload": True, f"{A}.actor.fsdp_config.optimizer_offload": True}
PPO = {
    "algorithm.adv_estimator": "gae",
    "critic.model.path": "Qwen/Qwen2.5-1.5B",
    "critic.ppo_micro_batch_size_per_gpu": 8,
}


def test_each_call_goes_by_verls_name_for_its_stage():
    plan = verl_plan(PPO)
    stages_s, calls = predicted_stages(plan), plan.predict().calls
    names = {"old_log_prob": "actor_infer", "values": "critic_infer", "update_critic": "critic_train"}
    for stage, call in (names | {"update_actor": "actor_train"}).items():
        assert stages_s[stage] == pytest.approx(calls[call].time_s, rel=1e-3)
    assert list(stages_s)[:: len(stages_s) - 1] == ["gen", "step"]
    assert stages_s["step"] == plan.predict().step_s


def test_verl_times_offloading_inside_its_calls_and_slime_apart():
    verl, slime = verl_plan(OFFLOADED), check(None, shlex.split(SLIME), device="h100", advise=False).reading.plan
    assert "sleep_and_wake" not in predicted_stages(verl)
    assert predicted_stages(verl)["update_actor"] > verl.predict().calls["actor_train"].time_s
    assert predicted_stages(slime)["sleep_and_wake"] > 0
    assert predicted_stages(slime)["update_actor"] == pytest.approx(slime.predict().calls["actor_train"].time_s)


def test_a_weight_sync_without_a_timer_is_part_of_generation():
    predicted_s = {"gen": 10, "update_weights": 2, "step": 20}
    assert comparable(predicted_s, ["gen", "step"]) == {"gen": 12, "step": 20}
    assert comparable(predicted_s, ["gen", "update_weights"]) == predicted_s


def test_other_lengths_change_the_price_and_no_choice():
    plan = verl_plan()
    shorter = with_lengths(plan, SEEN)
    assert shorter.calls == plan.calls
    assert shorter.predict().step_s < plan.predict().step_s


@pytest.mark.parametrize("changes", [{}, OFFLOADED, PPO], ids=["plain", "offloaded", "ppo"])
@pytest.mark.parametrize("times_the_sync", [True, False])
def test_under_its_correction_a_run_takes_what_it_took(changes, times_the_sync):
    plan = verl_plan(changes)
    predicted_s = comparable(predicted_stages(with_lengths(plan, SEEN)), ["update_weights"] * times_the_sync)
    measured_s = {stage: (0.9 + 0.2 * index) * time_s for index, (stage, time_s) in enumerate(predicted_s.items())}
    measured_s["step"] = sum(measured_s.values()) - measured_s["step"] + 0.5 * predicted_s["step"]
    corrected = repriced(plan, correction_of(plan, SEEN, measured_s))
    assert comparable(predicted_stages(corrected), measured_s) == pytest.approx(measured_s, rel=1e-3)


def test_a_stage_that_the_log_lacks_or_timed_at_zero_stays_as_predicted():
    plan = verl_plan()
    before_s = predicted_stages(with_lengths(plan, SEEN))
    after_s = predicted_stages(repriced(plan, correction_of(plan, SEEN, {"update_actor": 500, "ref": 0})))
    assert after_s["update_actor"] == pytest.approx(500)
    assert [after_s[stage] for stage in ("gen", "ref")] == pytest.approx([before_s["gen"], before_s["ref"]])


def test_a_stage_faster_than_its_predicted_offloading_keeps_a_positive_time():
    plan = verl_plan(OFFLOADED)
    corrected = repriced(plan, correction_of(plan, SEEN, {"update_actor": 0.004}))
    assert corrected.predict().calls["actor_train"].time_s == pytest.approx(0.001)


def test_only_a_log_of_the_same_mixture_removes_the_doubt_of_its_routing():
    dense, mixture = verl_plan(), verl_plan({f"{A}.model.path": "Qwen/Qwen3-30B-A3B"})

    def doubts(logged):
        correction = correction_of(logged, SEEN, {stage: 2 * s for stage, s in predicted_stages(logged).items()})
        return repriced(mixture, correction).predict().doubts

    assert doubts(dense) == ("a mixture of experts", *doubts(mixture))
