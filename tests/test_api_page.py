"""docs/api.md lists the whole public API, with its real signatures, and nothing that does not exist."""

import inspect
import re
from pathlib import Path

import pytest

import realplan
from tests.planner.diagnosis import logs
from tests.planner.frameworks.configs import VERL_SMALL

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/api.md").read_text(encoding="utf-8")
FIRST_CELLS = " ".join(re.findall(r"^\| (`.*?) \|", PAGE, re.MULTILINE))
# An entry is `search(job, ...)`, `plan.order` or `plan.save(path)`: an owner, a name and parameters.
ENTRIES = re.findall(r"`(?:(\w+)\.)?(\w+)(\(.*?\))?`", FIRST_CELLS)
PLAN_OWNERS = ("job", "plan", "layout", "prediction")


def listed(owner):
    return {name: parameters for whose, name, parameters in ENTRIES if whose == owner}


def written(function):
    """Return a function's parameters as the page writes them: without types, and `...` for a default function."""
    parameters = [
        parameter.replace(annotation=parameter.empty) for parameter in inspect.signature(function).parameters.values()
    ]
    return re.sub(r"<function .*?>", "...", str(inspect.Signature(parameters))).replace("'", '"')


def assert_has_what_is_listed(owner, value):
    real = {name: getattr(value, name) for name in listed(owner)}
    assert real
    assert listed(owner) == {name: written(part) if inspect.ismethod(part) else "" for name, part in real.items()}


@pytest.fixture(scope="module")
def plan():
    return realplan.load_plan(ROOT / "plans/searched/grpo-8b-2-lora.yaml")


def test_the_functions_are_the_public_ones_with_their_signatures():
    public = {name: getattr(realplan, name) for name in realplan.__all__}
    functions = {name: written(value) for name, value in public.items() if inspect.isfunction(value)}
    assert {name: parameters for owner, name, parameters in ENTRIES if parameters and not owner} == functions


def test_every_public_class_has_a_row_or_a_section():
    described = {*listed(""), *re.findall(r"^## (\w+)$", PAGE, re.MULTILINE)}
    assert set(realplan.__all__) <= described


def test_a_job_and_a_plan_have_what_is_listed(plan):
    values = plan.job, plan, plan.calls["actor_train"].layout, plan.predict()
    for owner, value in zip(PLAN_OWNERS, values, strict=True):
        assert_has_what_is_listed(owner, value)


def test_every_key_of_a_job_and_of_a_prediction_is_listed(plan):
    assert set(listed("job")) == set(realplan.Job.model_fields)
    assert set(listed("prediction")) == {*plan.predict().to_dict(), "to_dict"}


@pytest.mark.slow
def test_the_other_results_have_what_is_listed(plan, tmp_path):
    script, log = tmp_path / "run.sh", tmp_path / "train.log"
    script.write_text(VERL_SMALL)
    log.write_text(logs.verl_dump() + logs.verl_steps())
    verdict = realplan.check(script, device="h100")
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 128}
    small = {
        "algorithm": "sft",
        "models": {"actor": shape | {"vocab_size": 256}},
        "cluster": {"device": "h100", "devices_per_node": 1},
        "batch": {"prompts": 2},
        "lengths": {"prompt": 8, "response": 8},
    }
    results = {
        "found": realplan.search(plan.job, proposals=1000).search,
        "comparison": realplan.compare(plan),
        "sweep": realplan.sweep(plan.job, {"cluster.nodes": [1]}),
        "rehearsal": realplan.rehearse({"job": small, "calls": {"default": {"devices": 0}}}),
        "verdict": verdict,
        "export": realplan.export(verdict.plan, "verl", against=script),
        "diagnosis": realplan.diagnose(log, device="h100"),
    }
    assert {owner for owner, _, _ in ENTRIES} == {"", *PLAN_OWNERS, *results}
    assert set(listed("found")) == set(results["found"].to_dict())
    for owner, value in results.items():
        assert_has_what_is_listed(owner, value)
