"""Diagnosing a log from end to end: its config, the changes, the saved correction and the command."""

import json
import pprint
import shlex

import pytest
import yaml
from typer.testing import CliRunner

import realplan
from realplan import InputError
from realplan.cli import app
from realplan.planner.cost.profile.file import Profile
from realplan.planner.diagnosis.stages import predicted_stages
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.verl import Verl
from tests.planner.diagnosis import logs
from tests.planner.diagnosis.logs import LENGTHS, TIMES_S, A, verl_dump, verl_launch, verl_steps

MEANS = {"prompt_length/mean": 100, "response_length/mean": 900}
EAGER = {f"{A}.rollout.enforce_eager": True}
quick = pytest.mark.usefixtures("without_changes")


def predicted(diagnosis):
    return {stage: times["predicted_s"] for stage, times in diagnosis.stages.items() if times["predicted_s"]}


def command(*words):
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


@quick
def test_the_prediction_is_checks_for_the_logs_lengths(diagnosed):
    diagnosis = diagnosed(verl_dump() + verl_steps(3, MEANS))
    means = ["lengths.prompt.mean=100", "lengths.response.mean=900"]
    plan = check(None, logs.verl_words(), device="h100", overrides=means, advise=False).reading.plan
    assert predicted(diagnosis) == pytest.approx(
        {stage: each for stage, each in predicted_stages(plan).items() if each}
    )
    assert {stage: times["measured_s"] for stage, times in diagnosis.stages.items()} == TIMES_S | {"step": 90}


WANDB = {"_wandb": {"value": {"cli_version": "0.23"}}} | {k: {"value": v} for k, v in logs.nested(logs.VERL).items()}
CONFIGS = {
    "run.sh": shlex.join(logs.verl_words()),
    "hydra.yaml": yaml.safe_dump(logs.nested(logs.VERL)),
    "config.yaml": yaml.safe_dump(WANDB),
    "debug.log": f"12:00 INFO [wandb_init.py:init():845] called\nconfig: {logs.nested(logs.VERL)}\n",
}


@quick
@pytest.mark.parametrize("name", [*CONFIGS, "set -x", "settings"])
def test_the_config_may_come_from_elsewhere(diagnosed, saved, name):
    options = {"config": saved(CONFIGS[name], name)} if name in CONFIGS else {}
    options |= {"settings": logs.verl_words()} if name == "settings" else {}
    diagnosis = diagnosed(verl_launch() * (name == "set -x") + verl_steps(), **options)
    assert diagnosis.stages == diagnosed(verl_dump() + verl_steps()).stages


@quick
def test_settings_variables_and_overrides_change_what_is_priced(diagnosed, saved):
    expected = diagnosed(verl_dump({"trainer.nnodes": 2}) + verl_steps()).stages
    script = saved(f"{CONFIGS['run.sh']} trainer.nnodes=$NODES", "run.sh")
    assert diagnosed(verl_dump() + verl_steps()).stages != expected
    assert diagnosed(verl_dump() + verl_steps(), settings=["trainer.nnodes=2"]).stages == expected
    assert diagnosed(verl_steps(), config=script, env={"NODES": "2"}).stages == expected
    unnamed = verl_dump({"trainer.nnodes": 2, f"{A}.model.path": "/ckpt/sft"}) + verl_steps()
    assert diagnosed(unnamed, overrides=["models.actor=qwen2.5-7b"]).stages == expected


@quick
def test_a_script_that_differs_from_the_log_and_a_misspelt_setting_are_told(diagnosed, saved):
    text = verl_dump({f"{A}.rollout.n": 8}) + verl_steps()
    diagnosis = diagnosed(text, config=saved(CONFIGS["run.sh"], "run.sh"), settings=["trainer.n_gpu_per_node=2"])
    assert diagnosis.findings[-1].endswith(f"the log has a config of its own, with another {A}.rollout.n.")
    assert any("did you mean trainer.n_gpus_per_node" in each for each in diagnosis.to_dict()["assumptions"])


@quick
def test_early_verl_always_ran_a_reference_and_timed_more_in_generation(diagnosed):
    today_s = predicted(diagnosed(verl_dump() + verl_steps()))
    steps = verl_steps(old_log_prob=None, update_weights=None)
    early_s = predicted(diagnosed(verl_dump({f"{A}.actor.use_kl_loss": False}) + steps))
    assert early_s["gen"] == pytest.approx(today_s["gen"] + today_s["old_log_prob"] + today_s["update_weights"])
    assert early_s["ref"] == pytest.approx(today_s["ref"])


@quick
def test_a_pass_that_todays_slime_would_skip_is_priced_where_the_log_times_it(diagnosed):
    assert "actor_infer" not in check(None, logs.SLIME.split(), device="h100", advise=False).reading.plan.calls
    found = diagnosed(f"{logs.SLIME}\n{logs.slime_steps()}").to_dict()
    assert found["stages"]["old_log_prob"]["predicted_s"] > 0
    assert any("--set framework.recompute_logprobs=true" in each for each in found["assumptions"])


@quick
def test_prompts_beyond_a_guessed_cap_raise_it(diagnosed):
    steps = logs.slime_steps().replace("3150.0", "9000.0")
    found = diagnosed(f"{logs.SLIME}\n{steps}").to_dict()
    assert (found["lengths"]["prompt"]["mean"], found["lengths"]["prompt"]["cap"]) == (6000, 12000)
    assert any("--set lengths.prompt.max=12000" in each for each in found["assumptions"])


@quick
def test_a_log_without_lengths_is_priced_at_the_caps_and_says_so(diagnosed):
    found = diagnosed(verl_dump() + verl_steps(3, {})).to_dict()
    assert (found["step_is_upper_bound"], found["lengths"]["response"]["fitted"]) == (True, None)
    assert any("no length of a response: taken as 2,048" in each for each in found["assumptions"])


@quick
def test_slimes_overlapping_stages_show_an_asynchronous_run(diagnosed):
    words = logs.SLIME.replace("--colocate", "--rollout-num-gpus 8").split()[2:]
    flags = " ".join(words).removeprefix("--").split(" --")
    rows = ((*flag.split(), "True")[:2] for flag in flags)
    table = "".join(f"  {name.replace('-', '_')} ...... {value}\n" for name, value in rows)

    def predicted_s(wait_s):
        steps = "".join(logs.slime_rollout(number) + logs.slime_training(number, wait_s) for number in range(3))
        return predicted(diagnosed(f"---- arguments ----\n{table}-- end of arguments --\n{steps}"))

    in_turn, overlapping = predicted_s(58.0), predicted_s(28.0)
    assert overlapping["step"] < overlapping["gen"] + overlapping["update_actor"] < in_turn["step"]


def test_changes_are_ranked_and_each_is_what_check_predicts_under_the_correction(diagnosed):
    diagnosis = diagnosed(verl_launch(EAGER) + verl_steps(gen=400))
    gains_s = [each["gain_s"] for each in diagnosis.suggestions]
    assert gains_s == sorted(gains_s, reverse=True)
    assert {f"{A}.rollout.enforce_eager": False} in [each["settings"] for each in diagnosis.suggestions]
    for each in diagnosis.suggestions:
        words = [*logs.verl_words(EAGER), *shlex.split(each["change"])]
        verdict = check(None, words, device="h100", profile=diagnosis.profile, advise=False)
        assert verdict.valid
        assert verdict.fits
        assert verdict.prediction.step_s == pytest.approx(each["step_s"])
        assert each["step_s"] + each["gain_s"] == pytest.approx(450, rel=0.01)


def test_a_change_suits_the_version_that_wrote_the_log(diagnosed):
    """This is the whole dump of a fork of verl 0.4.1 that has no fused kernels."""
    defaults = Verl().at("0.4.1").config("the dump", {}).defaults
    listed = Verl().at("0.4.1").schema(Config("the dump", {})).defaults
    dump = {key: Config("the dump", logs.VERL, defaults).get(key) for key in listed} | EAGER
    del dump[f"{A}.model.use_fused_kernels"]
    text = pprint.pformat(logs.nested(dump))
    diagnosis = diagnosed(f"{text}\n{verl_steps(gen=400)}")
    assert any("taken as verl 0.4.1" in each for each in diagnosis.to_dict()["assumptions"])
    changes = [each["settings"] for each in diagnosis.suggestions]
    assert {f"{A}.rollout.enforce_eager": False, f"{A}.rollout.free_cache_engine": False} in changes
    assert set().union(*changes) <= set(dump)


@pytest.mark.parametrize(("step_s", "is_told"), [(450, False), (300, True)])
def test_a_corrected_step_that_misses_the_measured_one_is_told(diagnosed, step_s, is_told):
    page = diagnosed(verl_dump(EAGER) + verl_steps(gen=400, step=step_s))._repr_html_()
    assert ("counted from the corrected step of 450 s" in page) == is_told


def test_a_slow_wake_is_no_reason_to_shrink_the_cache(diagnosed):
    steps = verl_steps(3, LENGTHS | {"response_length/mean": 50}, update_weights=900)
    for each in diagnosed(verl_dump() + steps).suggestions:
        assert each["settings"].get(f"{A}.rollout.gpu_memory_utilization", 0.6) >= 0.6


RUNS = {
    "verl": (CONFIGS["run.sh"], "run.sh", verl_steps(step=100), 100),
    "slime": (f"{logs.SLIME} --global-batch-size 128", "run.sh", logs.slime_steps(), 84),
    "areal": (logs.AREAL, "run.yaml", logs.areal_steps(rollout_s=10.5), 21),
}


@quick
@pytest.mark.parametrize("framework", RUNS)
def test_the_saved_correction_serves_check_and_search(saved, tmp_path, framework):
    config, name, steps, step_s = RUNS[framework]
    script, profile, plan = saved(config, name), tmp_path / "log.json", tmp_path / "plan.yaml"
    command("diagnose", saved(steps), "--device=h100", "--config", script, "--out", profile)
    checked = json.loads(
        command("check", script, "--device=h100", "--profile", profile, "--out", plan, "--json").stdout
    )
    assert checked["step_s"] == pytest.approx(step_s, rel=0.05)
    found = realplan.search(plan, proposals=1, profile=profile)
    assert found.profile.logged.framework == framework
    assert not found.predict().step_is_upper_bound


@quick
def test_a_correction_replaces_only_another(diagnosed, tmp_path):
    text = verl_dump() + verl_steps()
    with pytest.raises(InputError, match="would be lost"):
        diagnosed(text, out=tmp_path / "run.log")
    assert (tmp_path / "run.log").read_text() == text
    diagnosed(verl_dump() + verl_steps(gen=9), out=tmp_path / "log.json")
    later = diagnosed(text, out=tmp_path / "log.json")
    assert Profile.load(tmp_path / "log.json").logged == later.profile.logged


def test_the_command_prints_a_page_or_one_object(saved):
    log = saved(verl_dump(EAGER | {f"{A}.model.path": "/[red]\x07<b>/Qwen2.5-7B"}) + verl_steps())
    found = json.loads(command("diagnose", log, "--device", "h100", "--json").stdout)
    assert (found["framework"], found["steps"], found["lengths"]["response"]["mean"]) == ("verl", 3, 900)
    assert found["step_range_s"][0] < found["stages"]["step"]["predicted_s"] < found["step_range_s"][1]
    page = command("diagnose", log, "--device", "h100").stdout
    for text in (*found["findings"], found["suggestions"][0]["change"], "/[red]\\x07<b>/", "Predicted step: "):
        assert text in page


@quick
def test_the_measured_step_is_set_against_the_predicted_range(diagnosed):
    low_s, high_s = diagnosed(verl_dump() + verl_steps()).to_dict()["step_range_s"]
    sides = {low_s / 2: "below", low_s + 1e-4: "within", high_s + 1e-4: "at the edge of", 2 * high_s: "above"}
    for step_s, side in sides.items():
        assert f"lies {side} that range" in diagnosed(verl_dump() + verl_steps(step=step_s))._repr_html_()


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (verl_steps(), {}, "has steps of verl, which take 90.0 s, but not its whole config; .* --config"),
        (logs.areal_steps(), {}, "has steps of AReaL.* give the run's YAML file"),
        (verl_steps(), {"config": "run.log"}, "run.log: has no whole config of verl"),
        (verl_steps(), {"config": "slime.sh"}, "no PPO or GRPO launch of verl"),
        (verl_steps(), {"config": "absent.log"}, "absent.log: no such file"),
        (verl_dump() + verl_steps(), {"device": None}, "name it, as in --device h100"),
        (verl_dump() + verl_steps(), {"settings": ["second.log"]}, "second.log: is not a setting"),
        (verl_dump() + verl_steps(), {"settings": "trainer.nnodes=2"}, "settings is a list of words"),
        (verl_dump({f"{A}.rollout.tensor_model_parallel_size": 3}) + verl_steps(), {}, "no layout that can be priced"),
    ],
    ids=[
        "no config",
        "no YAML",
        "log without",
        "another framework",
        "absent",
        "no device",
        "two logs",
        "a string",
        "no layout",
    ],
)
def test_what_is_missing_is_named(diagnosed, saved, monkeypatch, text, options, cause):
    monkeypatch.chdir(saved(logs.SLIME, "slime.sh").parent)
    with pytest.raises(InputError, match=cause):
        diagnosed(text, **options)


@pytest.mark.parametrize("option", ["--json", "--out=log.json", "--set=cluster.nodes=2"])
def test_our_own_option_after_the_dashes_is_refused(saved, option):
    with pytest.raises(InputError, match="move it before the --"):
        command("diagnose", saved(verl_dump() + verl_steps()), "--device", "h100", "--", "trainer.nnodes=1", option)


def with_peak(gib):
    return LENGTHS | {"perf/max_memory_allocated_gb": f"np.float64({gib})", "perf/max_memory_reserved_gb": gib + 1}


def test_a_logged_peak_above_the_predicted_one_puts_the_changes_in_doubt(diagnosed):
    config = verl_dump({f"{A}.actor.ppo_micro_batch_size_per_gpu": 1})
    low, high = (diagnosed(config + verl_steps(3, with_peak(gib), update_actor=300)) for gib in (10, 78))
    memory = high.to_dict()["memory"]
    assert (memory["allocated_gib"], memory["reserved_gib"]) == (78, 79)
    assert memory["excess_gib"] == 78 - memory["predicted_gib"]
    assert "10 GiB of tensors (11 reserved)" in low._repr_html_()
    assert ["less sure that they fit" in each._repr_html_() for each in (low, high)] == [False, True]
    assert [each.suggestions[0]["fits"] for each in (low, high)] == [True, None]


def test_a_change_that_check_finds_undecided_may_not_fit(saved):
    launch = f"{logs.SLIME} --optimizer-cpu-offload --use-opd --global-batch-size 8 --hf-checkpoint /models/Qwen3-8B"
    log = saved(f"{launch}\n{logs.slime_steps()}")
    diagnosis = realplan.diagnose(log, device="h200")
    assert realplan.check(log, device="h200", profile=diagnosis.profile).fits
    for suggestion in diagnosis.suggestions:
        verdict = realplan.check(log, device="h200", profile=diagnosis.profile, settings=suggestion["change"])
        assert suggestion["fits"] == verdict.fits
        assert "already good" not in repr(verdict)
    assert None in [suggestion["fits"] for suggestion in diagnosis.suggestions]


@quick
def test_a_dumps_keys_of_other_versions_take_one_line(diagnosed):
    older = {f"{role}.fsdp_config.grad_offload": False for role in (f"{A}.actor", "critic.model")}
    older |= {"reward_model.model.fsdp_config.min_num_params": 0, f"{A}.rollout.engine_kwargs.vllm.swap_space": 4}
    older |= {"critic.kl_ctrl.type": "fixed", "critic.kl_ctrl.kl_coef": 0.001}
    newer = {f"{A}.actor.calculate_sum_pi_squared": False, f"{A}.model.mtp.enable": False}
    newer |= {f"{A}.model.mtp.detach_encoder": False, f"{A}.actor.use_prefix_grouper": False}
    assumptions = diagnosed(verl_dump(older | newer) + verl_steps()).to_dict()["assumptions"]
    assert sum("between releases, or of a fork" in each for each in assumptions) == 1
    assert not any("is a key of" in each for each in assumptions)


@quick
def test_miles_is_named(diagnosed):
    page = diagnosed(f"{logs.SLIME} --spec miles_plugins.models.qwen3 spec\n{logs.slime_steps()}")._repr_html_()
    assert "miles, a fork of slime: " in page
    at_home = logs.SLIME.replace("/models/", "/home/miles/")
    assert "a fork of" not in diagnosed(f"{at_home}\n{logs.slime_steps()}")._repr_html_()


@quick
def test_an_early_areal_on_one_gpu_is_told_what_is_priced_and_what_slows_its_sync(diagnosed):
    config = logs.AREAL.replace("d4", "d1").replace("n_gpus_per_node: 8", "n_gpus_per_node: 1")
    steps = logs.areal_steps().replace("1.0000e+00", "9.0000e+01")
    diagnosis = diagnosed(f"{config}async_training: true\n{steps}")
    assert "2 x h100 as priced; the run" in diagnosis._repr_html_()
    assert any("go through a disk" in each and "weight_update_mode=xccl" in each for each in diagnosis.findings)
    assert any("The supported versions are 1.0.0 to" in each for each in diagnosis.to_dict()["assumptions"])
