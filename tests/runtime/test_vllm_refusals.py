"""What `run` says of a plan for vLLM before a worker starts. The tests that start vLLM are in `tests/with_vllm`."""

import configparser
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import realplan
from realplan.runtime import run as running
from realplan.runtime.vllm import installation
from tests import tiny
from tests.runtime.test_families import MODELS
from tests.with_vllm.jobs import TP_2, grpo, on_vllm


@pytest.fixture
def refusal(monkeypatch, tmp_path):
    def refuse(job, calls, installed="0.35.1"):
        monkeypatch.setattr(installation, "installed_version", lambda: installed)
        monkeypatch.setattr(running, "_workers", lambda *_: pytest.fail("workers were started"))
        with pytest.raises(realplan.InputError) as refused:
            realplan.run(realplan.load_plan({"job": job, "calls": calls}), out=tmp_path / "run")
        assert not (tmp_path / "run").exists()
        return str(refused.value)

    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    return refuse


@pytest.mark.parametrize(
    ("installed", "words"),
    [
        (None, "calls.actor_generate: engine vllm needs the extra realplan[vllm]"),
        ("0.36.0", "needs vLLM 0.35, and 0.36.0 is installed; run: pip install 'vllm==0.35.*'"),
        ("0.3.5", "needs vLLM 0.35, and 0.3.5 is installed"),
        ("0.35.1+cu130", "engine vllm needs GPUs"),
    ],
)
def test_the_installation_is_checked(installed, words, inputs, refusal):
    assert words in refusal(grpo(inputs), TP_2, installed)


def test_the_extra_installs_the_version_that_runs():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    allowed = Requirement(setup["options.extras_require"]["vllm"].strip()).specifier
    major, minor = map(int, installation.VERSION.split("."))
    assert [f"{major}.{minor + step}.1" in allowed for step in (-1, 0, 1)] == [False, True, False]


@pytest.mark.parametrize(
    ("changes", "calls", "words"),
    [
        ({}, on_vllm("0-1", pp=2), "with pp above 1"),
        ({}, on_vllm("0-1", tail={"samples": 2, "devices": 0}), "with a tail"),
        ({"training": {"lora": {"rank": 2}}}, TP_2, "with training.lora"),
        ({"lengths": {"prompt": 8, "response": 2048}}, TP_2, "beyond the model's 2,048 positions"),
        (
            {"algorithm": "remax"},
            {"default": {"devices": 0}, "actor_generate_greedy": {"devices": 0, "engine": "vllm"}},
            "any call but the first that generates",
        ),
    ],
)
def test_what_vllm_does_not_run_is_named(changes, calls, words, inputs, refusal):
    assert f"engine vllm does not run {words}" in refusal(grpo(inputs, **changes), calls)


@pytest.mark.parametrize(
    ("family", "ep", "words"), [("mixtral", 2, "with ep above 1"), ("glm4_moe", 1, "glm4_moe models")]
)
def test_so_are_models(family, ep, words, inputs, refusal, tmp_path):
    job = grpo(inputs, tiny.save_model(tmp_path / "actor", family, **MODELS[family]))
    assert f"engine vllm does not run {words}" in refusal(job, on_vllm("0-1", ep=ep))


def test_a_rehearsal_says_how_to_play_the_other_calls(inputs):
    with pytest.raises(realplan.InputError, match="write engine: megatron there in a copy of the plan"):
        realplan.rehearse(realplan.load_plan({"job": grpo(inputs), "calls": TP_2}))
