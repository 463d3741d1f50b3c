"""What `realplan init` writes, and the schemas that editors read."""

import json
import os
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.io.documents import parse_yaml, read_document
from realplan.planner.spec.schemas import SCHEMA_FOLDER, schemas
from realplan.planner.spec.template import ALGORITHMS
from tests.planner.spec import samples

PLANS = Path(__file__).parents[3] / "plans"


def problems(kind, document):
    schema = json.loads((SCHEMA_FOLDER / f"{kind}.json").read_text())
    return [error.message for error in Draft202012Validator(schema).iter_errors(document)]


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *options: CliRunner().invoke(app, ["init", *options], catch_exceptions=False).stdout


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_starter_job_has_a_plan_that_fits(init, algorithm):
    assert "realplan search" in init("--algorithm", algorithm)
    plan = realplan.load_plan({"job": "job.yaml", "calls": {"default": {"devices": "0-7", "tp": 4}}})
    assert (plan.job.algorithm.name, plan.predict().fits) == (algorithm, True)
    text = Path("job.yaml").read_text()
    assert problems("job", parse_yaml(text, "job")) == []
    assert Path(unquote(urlparse(text.splitlines()[0].partition("$schema=")[2]).path)).is_file()


def test_a_starter_job_has_verls_safeguards(init):
    init()
    job = realplan.load_job("job.yaml")
    assert (job.algorithm.dual_clip, job.algorithm.kl_clamp, job.training.weight_decay) == (3, 10, 0.01)


def test_a_starter_job_can_turn_its_kl_term_off_and_its_plan_on_again(init):
    init()
    plan = realplan.load_plan(samples.plan(job="job.yaml"), ["algorithm.kl_coef=0"])
    assert "reference_infer" not in plan.calls
    assert realplan.load_job({"job": plan.job, "calls": {}}, ["algorithm.kl_coef=0.1"]).algorithm.kl_clamp == 10


def test_a_starter_job_that_only_generates_takes_each_prompt_once(init):
    init("--algorithm", "generate")
    assert realplan.load_job("job.yaml").training.given == {"epochs": 1}


@pytest.mark.parametrize("folder", ["a: #model", "123", "plain"])
def test_a_models_folder_is_found_from_the_jobs(init, tmp_path, folder):
    samples.write(tmp_path / folder / "config.json", json.dumps(samples.CONFIG))
    init("--model", folder, "--device", "cpu", "--out", "jobs/first.yaml")
    assert realplan.load_job("jobs/first.yaml").models.actor.path == tmp_path / folder


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--algorithm grop", "did you mean 'grpo'"),
        ("--model lama-3-8b", "did you mean 'llama-3-8b'"),
        ("--device h1000", "did you mean 'h100'"),
        ("--nodes 0", "cluster.nodes"),
        ("--out mine.yaml", "never overwritten"),
    ],
)
def test_bad_options_write_nothing(init, options, message):
    Path("mine.yaml").write_text("mine")
    assert message in samples.refusal(init, *options.split())
    assert (os.listdir(), Path("mine.yaml").read_text()) == (["mine.yaml"], "mine")  # noqa: PTH208


def test_the_shipped_schemas_are_those_of_the_types():
    for name, schema in schemas().items():
        Draft202012Validator.check_schema(schema)
        is_current = json.loads((SCHEMA_FOLDER / name).read_text()) == schema
        assert is_current, "run: python -m realplan.planner.spec.schemas"


@pytest.mark.parametrize("path", sorted(PLANS.rglob("*.yaml")), ids=lambda path: str(path.relative_to(PLANS)))
def test_the_schemas_accept_the_examples(path):
    document = read_document(path)
    assert problems("plan" if "job" in document else "job", document) == []


def test_the_schemas_accept_the_short_forms():
    job = samples.job(models={"actor": samples.CONFIG, "reward": "rewards.py:score"}, sampling={"stop": "\n"})
    calls = {"actor_train": {"devices": 3, "offload": True}, "critic_train": {"devices": "0-1", "offload": "optimizer"}}
    plan = samples.plan(
        calls, job=job | {"training": None, "data": "prompts.jsonl", "lengths": {"prompt": 8, "response": 8}}
    )
    realplan.load_plan(plan)
    assert problems("plan", plan) == []


@pytest.mark.parametrize(
    "change",
    [
        {"algorithm": "pop"},
        {"batch": {"promts": 4}},
        {"batch": {"prompts": 0}},
        {"cluster": {"device": "h1000", "devices_per_node": 8}},
        {"lengths": {"prompt": 8, "response": {"mean": 4}}},
        {"pin": {"actor_train": {"devices": "all"}}},
    ],
)
def test_the_schemas_reject_what_realplan_rejects(change):
    samples.refusal(realplan.load_job, samples.job(**change))
    assert problems("job", samples.job(**change))
    assert problems("plan", samples.plan(job=samples.job(**change)))
