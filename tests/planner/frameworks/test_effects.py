"""A setting that is not modelled leaves memory undecided only if it could turn the answer."""

from dataclasses import replace

import pytest

import realplan
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.effects import could_fit, could_overflow
from tests.planner.frameworks.configs import VERL_SMALL, A
from tests.planner.spec import samples

LAUNCH = VERL_SMALL.replace("\\", "").split()
GIB = 2**30


def predicted(offload=False, **cluster):
    """Return a prediction whose peak is in training, where the state takes 16 bytes for each of 8 billion weights."""
    job = samples.job(
        algorithm="sft",
        models={"actor": "llama-3-8b"},
        cluster={"device": "h100", "devices_per_node": 1, **cluster},
        batch={"prompts": 8},
    )
    call = {"devices": 0, "micro_batch_tokens": 8192, "recompute": "none", "offload": offload}
    return realplan.load_plan({"job": job, "calls": {"default": call}}).predict()


def peak_gib(**factors):
    """Return the peak with some of its tensors scaled."""
    peak = predicted().peak
    tensors = {label: size * factors.get(label.split()[-1], 1) for label, size in peak.tensors.items()}
    return replace(peak, tensors=tensors).total_bytes / GIB


@pytest.mark.parametrize(
    ("effects", "factors"),
    [
        (["less state"], {"weights": 1 / 3, "gradients": 0, "optimizer": 0}),
        (["less weights"], {"weights": 1 / 8, "gradients": 0, "optimizer": 0}),
        (["less activations"], {"activations": 0}),
        (["less MLP activations"], {"activations": 0.3}),
        (["less state", "less activations"], {"weights": 1 / 3, "gradients": 0, "optimizer": 0, "activations": 0}),
        (["time", "more memory", "less rollout memory"], {}),
    ],
)
def test_a_saving_closes_a_gap_up_to_its_bound_and_no_further(effects, factors):
    least_gib = peak_gib(**factors)
    assert [could_fit(predicted(memory_gib=share * least_gib), 1, effects) for share in (1.02, 0.98)] == [True, False]


@pytest.mark.parametrize(
    ("effects", "factors"),
    [
        (["more activations"], {"activations": 2}),
        (["more state"], {"weights": 2, "gradients": 2, "optimizer": 2}),
        (["time", "less memory"], {}),
    ],
)
def test_a_cost_fills_the_room_up_to_its_bound_and_no_further(effects, factors):
    most_gib = peak_gib(**factors)
    assert [could_overflow(predicted(memory_gib=share * most_gib), effects) for share in (0.98, 1.02)] == [True, False]


def test_an_effect_without_a_bound_can_turn_any_answer():
    small, large = predicted(memory_gib=10), predicted(memory_gib=10_000)
    assert [could_fit(small, 100, [effect]) for effect in ("less memory", "memory")] == [True, True]
    assert [could_overflow(large, [effect]) for effect in ("more memory", "memory")] == [True, True]


def test_a_starved_rollout_engine_is_helped_only_by_what_shrinks_it():
    large = predicted(memory_gib=10_000)
    assert [could_fit(large, starved_by, ["less rollout memory"]) for starved_by in (7, 9)] == [True, False]
    assert not could_fit(large, 1.1, ["less state", "less activations"])


def checked(words, *overrides, advise=False):
    return check(None, [*LAUNCH, *words.split()], device="h100", overrides=overrides, advise=advise)


def test_the_hosts_memory_is_bounded_too():
    offload = f"{A}.actor.fsdp_config.param_offload=True {A}.actor.fsdp_config.optimizer_offload=True"
    used_gib = checked(offload).prediction.peak_host_memory_gib
    short, roomy = (checked(offload, f"cluster.host_memory_gib={share * used_gib}").prediction for share in (0.9, 1.5))
    assert [could_fit(short, 1, [effect]) for effect in ("less state", "less activations")] == [True, False]
    assert [could_overflow(roomy, [effect]) for effect in ("more state", "more activations")] == [True, False]


def test_another_optimizer_excuses_its_state_and_not_the_weights():
    sgd = f"{A}.actor.optim.optimizer=SGD {A}.model.path=Qwen/Qwen3-"
    small, huge = checked(f"{sgd}14B", advise=True), checked(f"{sgd}235B-A22B")
    assert (small.fits, small.exit_status, small.suggestions) == (None, 0, [])
    assert "Predicted not to fit, but that is undecided" in repr(small)
    assert (huge.fits, huge.exit_status) == (False, 3)


@pytest.mark.parametrize("setting", [f"{A}.model.use_liger=True", f"{A}.rollout.quantization=torchao"])
def test_a_saving_elsewhere_does_not_excuse_the_optimizers_state(setting):
    verdict = checked(f"{A}.model.path=Qwen/Qwen3-14B {setting}")
    assert (len(verdict.to_dict()["unmodelled"]), verdict.fits, verdict.exit_status) == (1, False, 3)


def test_an_entropy_loss_puts_in_doubt_only_a_config_with_little_room():
    words = f"{A}.actor.calculate_entropy=True"
    assert checked(words).fits is True
    tight = checked(f"{words} {A}.actor.ppo_max_token_len_per_gpu=48000")
    assert (tight.limits, tight.fits) == ([], None)


def test_no_advice_takes_the_room_that_an_entropy_loss_may_need():
    words = [*LAUNCH, f"{A}.actor.calculate_entropy=True", f"{A}.actor.ppo_max_token_len_per_gpu=8192"]
    verdict = check(None, words, device="h100")
    assert verdict.fits
    assert {trial.reading.fits for trial in verdict.suggestions} == {True}
