"""A verdict says the same in its text, its JSON and its exit status, from the command and from Python."""

import json
import re
import shlex

import pytest
from typer.testing import CliRunner

import realplan
from realplan import InputError
from realplan.cli import app
from tests.planner.frameworks.configs import VERL_SMALL, A

TOO_LARGE = f"{A}.rollout.gpu_memory_utilization=0.01"
NO_LAYOUT = f"{A}.rollout.tensor_model_parallel_size=4"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.sh").write_text(VERL_SMALL)
    return "run.sh"


def command(*words):
    return CliRunner().invoke(app, [*words], catch_exceptions=False)


@pytest.mark.parametrize(
    ("settings", "status", "valid", "fits", "sentence"),
    [
        ("", 0, True, True, "Predicted to fit."),
        ("max_turns=2", 0, None, True, "checked as for a fork"),
        (f"{A}.actor.fsdp_config.grad_offload=False", 0, None, True, "defaults are known but not its rules"),
        (f"{A}.model.path=Qwen/Qwen2.5-VL-3B-Instruct", 0, True, None, "but that is undecided"),
        (TOO_LARGE, 3, True, False, "Predicted not to fit."),
        (f"{TOO_LARGE} max_turns=2", 3, None, False, "Predicted not to fit."),
        (f"{TOO_LARGE} +trainer.nnodes=1", 4, False, False, "would reject this config"),
        (NO_LAYOUT, 4, False, None, "would reject this config"),
    ],
    ids=["good", "fork", "old", "undecided", "large", "large-fork", "large-invalid", "no-layout"],
)
@pytest.mark.slow_except("good", "large")
def test_each_verdict_from_the_command_and_from_python(script, settings, status, valid, fits, sentence):
    verdict = realplan.check(script, device="h100", settings=settings)
    assert (verdict.exit_status, verdict.valid, verdict.fits) == (status, valid, fits)
    assert sentence in " ".join(repr(verdict).split())
    assert ("Valid for" in repr(verdict)) == (valid is True)
    result = command("check", script, "--device=h100", "--json", "--", *settings.split())
    assert (result.exit_code, json.loads(result.stdout)) == (status, verdict.to_dict())


def test_a_verdict_without_a_layout_has_the_same_keys_and_is_not_saved(script, tmp_path):
    good, bad = (realplan.check(script, device="h100", settings=settings) for settings in ("", NO_LAYOUT))
    assert bad.to_dict().keys() <= good.to_dict().keys()
    assert (bad.plan, bad.to_dict()["step_s"], bad.to_dict()["peak"]) == (None, None, None)
    with pytest.raises(InputError, match="no valid layout"):
        bad.save("plan.yaml")
    assert command("check", script, "--device=h100", "--out=plan.yaml", "--", NO_LAYOUT).exit_code == 4
    assert not (tmp_path / "plan.yaml").exists()


def test_only_a_config_that_is_understood_is_called_already_good(script):
    best = min(realplan.check(script, device="h100").to_dict()["suggestions"], key=lambda each: each["step_s"])
    assert "already good" in repr(realplan.check(script, device="h100", settings=best["change"]))
    for unknown in ("max_turns=2", "+trainer.max_turns=2"):
        verdict = realplan.check(script, device="h100", settings=f"{best['change']} {unknown}")
        assert (verdict.suggestions, "already good" in repr(verdict)) == ([], False)


def test_a_group_of_one_sample_is_remarked(script):
    for samples, is_remarked in ((1, True), (4, False)):
        verdict = realplan.check(script, device="h100", settings=[f"{A}.rollout.n={samples}"])
        assert ("Each prompt has one sample" in repr(verdict)) == is_remarked


def test_a_notebook_gets_html_in_which_a_config_is_only_text(script):
    html = realplan.check(script, device="h100", settings=["data.shuffle=<b>"])._repr_html_()
    assert "would reject this config" in html
    assert "&lt;b&gt;" in html
    assert "'<b>'" not in html


def test_settings_without_a_script_are_the_launch(script):
    options = {"device": "h100", "framework_version": "0.7", "overrides": ["lengths.response.mean=200"]}
    from_file = realplan.check(script, **options)
    from_words = realplan.check(settings=VERL_SMALL.replace("\\", ""), **options)
    assert from_file.to_dict() == from_words.to_dict() | {"files": [script]}
    assert (from_words.plan.job.framework.version, from_words.to_dict()["step_is_upper_bound"]) == ("0.7.1", False)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "--device h100"), ({"device": "h100", "framework": "vrel"}, "not a known framework.*verl")],
)
def test_check_refuses_bad_options(script, options, message):
    with pytest.raises(InputError, match=message):
        realplan.check(script, **options)


JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "Qwen/Qwen3-1.7B", "reward": "reward.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 2},
    "batch": {"prompts": 32, "samples_per_prompt": 4},
    "lengths": {"prompt": 256, "response": 1024},
}


@pytest.mark.parametrize("framework", ["verl", "openrlhf", "areal", "slime"])
@pytest.mark.slow_except("verl")
def test_a_plan_is_searched_exported_and_checked_from_python(script, framework):
    plan = realplan.search(JOB, framework=framework, proposals=2)
    assert (plan.job.framework.name, plan.search.lower_bound_s <= plan.predict().step_s) == (framework, True)
    plan.save("plan.yaml")
    words = realplan.export(plan, framework).words
    assert realplan.export("plan.yaml", framework).words == words
    assert shlex.split(command("export", "plan.yaml", "--to", framework).stdout) == words
    verdict = realplan.check(settings=words, device="h100", framework=framework)
    assert (verdict.valid, verdict.fits) == (True, True)
    assert verdict.plan.predict().step_s == pytest.approx(plan.predict().step_s)


def test_an_export_is_in_the_named_version_and_takes_variables_only_for_a_script(script):
    plan = realplan.check(script, device="h100", settings="model_engine=megatron").plan
    assert "model_engine=megatron" in realplan.export(plan, "verl").words
    older = realplan.export(plan, "verl", framework_version="0.6")
    assert "--config-name=ppo_megatron_trainer" in older.words
    assert "The plan was made for verl 0.10, and is priced for 0.6.1." in older.remarks
    with pytest.raises(InputError, match="name it with --against"):
        realplan.export(plan, "verl", env={"N": "2"})


def test_python_takes_numbers_as_variables_and_one_override_but_no_number_as_a_version(script, tmp_path):
    (tmp_path / script).write_text(f"{VERL_SMALL.strip()} trainer.nnodes=${{NODES:-1}}")
    verdict = realplan.check(script, device="h100", env={"NODES": 2}, overrides="lengths.response.mean=200")
    assert (verdict.plan.job.cluster.nodes, verdict.plan.job.lengths.response.mean) == (2, 200)
    assert realplan.export(verdict.plan, "verl", against=script, env={"NODES": 2}).changes == []
    with pytest.raises(InputError, match="is text"):
        realplan.check(script, device="h100", framework_version=0.10)


def test_advice_is_listed_best_first_with_the_values_that_it_replaces_and_its_proviso(script):
    sizes = ("actor.ppo_micro_batch_size_per_gpu=1", "rollout.log_prob_micro_batch_size_per_gpu=1")
    keys = ("rollout.name=trtllm", "rollout.enforce_eager=True", "actor.use_dynamic_bsz=False", *sizes)
    text = command("check", script, "--device=h100", "--", *(f"{A}.{key}" for key in keys)).stdout
    advice = re.findall(r"^ - ([\d.]+)x as fast, (.*?): (.*)\n(?:   \(was: (.*)\)\n)?", text, re.MULTILINE)
    gains = [float(gain) for gain, *_ in advice]
    assert len(set(gains)) == 3
    assert gains == sorted(gains, reverse=True)
    for _, outcome, change, _ in advice:
        assert ("if trtllm behaves as vLLM does" in outcome) == ("enforce_eager" in change)
    assert "tensor_model_parallel_size=1" in advice[0][2]
    assert "tensor_model_parallel_size 2" in advice[0][3]
