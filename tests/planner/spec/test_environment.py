"""What a job may say about an agent's environment and turns, and the calls that it gets."""

import pytest
from jsonschema import Draft202012Validator

from realplan import load_job
from realplan.planner.spec.job import Job
from realplan.planner.spec.schemas import schemas
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal

AGENT = samples.job(
    algorithm={"name": "grpo", "kl_coef": 0},
    models={"actor": "qwen3-0.6b"},
    batch={"prompts": 8, "samples_per_prompt": 4},
    lengths={"prompt": 64, "response": {"mean": 1000, "max": 2048}, "turns": 3.5, "observation": 200},
    environment={"class": "game.py:Guess", "max_turns": 8, "time_per_turn_s": 0.5, "on_error": "stop"},
)
TOOLS = AGENT | {"environment": {"tools": ["tools.py:add", "math:sqrt"]}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["environment.tools=[tools.py:add]"], "environment: has both a class and tools"),
        (["environment={tools: []}"], "the list of tools is empty"),
        (["environment={tools: [a.py:add, b.py:add]}"], "two tools are named 'add'"),
        (["environment={tools: a.py:add, on_error: 0}"], "on_error is for a class"),
        (["environment.class=Guess"], "environment.class: write the class as FILE.py:NAME"),
        (["environment.clas=game.py:Guess"], "unknown key 'clas'; did you mean 'class'"),
        (["environment.class_=game.py:Guess"], "unknown key 'class_'"),
        (["environment.concurrency=0"], "environment.concurrency: must be greater than or equal to 1"),
        (["environment=null"], "lengths.turns: is for a job with an environment"),
        (["algorithm=sft", "batch.samples_per_prompt=1"], "environment: sft generates nothing"),
        (["lengths.turns=0.5"], "lengths.turns: must be greater than or equal to 1"),
        (["lengths.turns=9"], "a mean of 9 cannot exceed environment.max_turns, 8"),
        (["lengths.observation=400"], "take at least 1,004 tokens, where its mean is 1,000"),
    ],
)
def test_refusals(overrides, message):
    assert message in refusal(load_job, AGENT, overrides)


@pytest.mark.parametrize("document", [AGENT, TOOLS, AGENT | {"environment": "game.py:Guess"}])
def test_a_job_is_stored_under_the_keys_that_its_schema_has(document, tmp_path):
    job = Job.parse(document, "job", tmp_path)
    stored = job.to_document(tmp_path / "runs")
    for each in (document, stored):
        Draft202012Validator(schemas()["job.json"]).validate(each)
    assert "../game.py:Guess" in str(stored) or "../tools.py:add" in str(stored)
    assert Job.parse(stored, "plan", tmp_path / "runs").environment == job.environment


def test_an_override_reaches_into_an_environment_that_is_given_as_its_class():
    environment = load_job(AGENT | {"environment": "game:Guess"}, ["environment.max_turns=5"]).environment
    assert (environment.class_, environment.max_turns) == ("game:Guess", 5)


def test_a_class_gives_rewards_without_a_call_and_tools_do_not():
    dataflow = load_job(AGENT).dataflow
    assert dataflow.names == ("actor_generate", "actor_train")
    assert dataflow["actor_generate"].scored.name == "reward"
    assert "reward_infer" in load_job(TOOLS).dataflow.names
    assert "reward_infer" in load_job(AGENT, ["models.reward=qwen3-0.6b"]).dataflow.names
