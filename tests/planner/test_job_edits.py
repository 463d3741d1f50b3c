"""A plan notices edits to the job that it came from, and `update` takes them over."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import realplan
from realplan import load_job, load_plan
from realplan.cli import app
from realplan.planner.io.documents import read_document
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal, write

JOB = samples.job(algorithm="grpo", batch={"prompts": 64, "samples_per_prompt": 4}, training={"learning_rate": 2e-6})
CALLS = {"default": {"devices": "0-7"}, "actor_train": {"devices": "4-7", "tp": 2, "pp": 2}}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("job.yaml"), JOB)


def planned(*overrides, name="plan.yaml"):
    plan = load_plan({"job": load_job("job.yaml", overrides), "calls": CALLS})
    plan.save(name)
    return plan


def edit(**sections):
    write(Path("job.yaml"), read_document(Path("job.yaml")) | sections)


def typed(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def keys(job):
    return job.to_document(Path())


def layouts(plan):
    return {name: call.layout for name, call in plan.calls.items()}


def test_the_printed_command_takes_over_the_edits_and_keeps_the_placement(caplog):
    name = "-it's a $plan.yaml"
    typed("search", "--proposals", "200", "--set", "cluster.nodes=2", f"--out={name}")
    caplog.clear()
    before = load_plan(name)
    assert not caplog.text
    edit(training={"learning_rate": 5e-6, "steps": 7}, data="train.jsonl")
    assert load_plan(name).job == before.job
    assert "training.learning_rate: 2.0e-06 in the plan, 5.0e-06 in job.yaml" in caplog.text
    assert "training.steps: none in the plan, 7 in job.yaml" in caplog.text
    assert "cluster" not in caplog.text
    typed(*shlex.split(caplog.messages[0].rpartition("placement: realplan")[2]))
    caplog.clear()
    after = load_plan(name)
    assert keys(after.job) == keys(load_job("job.yaml", ["cluster.nodes=2"]))
    assert (after.calls, after.order, caplog.text) == (before.calls, before.order, "")


@pytest.mark.parametrize(
    "line",
    [
        "show",
        "search plan.yaml --proposals 200 --out other.yaml",
        "sweep plan.yaml batch.prompts=8,16 --minutes 0.01",
    ],
)
def test_a_command_that_reads_the_plan_says_so_once(caplog, line):
    planned()
    edit(training={"learning_rate": 5e-6})
    typed(*line.split())
    assert caplog.text.count("realplan update plan.yaml") == 1


def test_what_changes_no_value_is_no_edit(caplog):
    planned("batch.prompts=32")
    edit(algorithm={"name": "GRPO", "clip_low": 0.2}, batch={"prompts": 32, "samples_per_prompt": 4})
    load_plan("plan.yaml")
    edit(training={"learning_rate": 5e-6})
    load_plan("plan.yaml", ["training.learning_rate=5e-6"])
    Path("job.yaml").unlink()
    load_plan("plan.yaml")
    assert not caplog.text


def test_an_edit_ends_the_override_of_its_key_and_no_other_change():
    planned("training.learning_rate=9e-6", "training.seed=4")
    by_hand = read_document(Path("plan.yaml"))
    by_hand["job"]["training"]["weight_decay"] = 0.5
    write(Path("plan.yaml"), by_hand)
    edit(training={"learning_rate": 5e-6})
    training = realplan.update("plan.yaml").job.training
    assert (training.learning_rate, training.seed, training.weight_decay) == (5e-6, 4, 0.5)


@pytest.mark.slow
def test_a_plan_for_a_framework_stays_one(caplog):
    realplan.search("job.yaml", framework="verl", proposals=50).save("plan.yaml")
    before = load_plan("plan.yaml")
    edit(training={"learning_rate": 5e-6})
    after = realplan.update("plan.yaml")
    assert (after.job.framework, after.calls) == (before.job.framework, before.calls)
    assert after.job.training.learning_rate == 5e-6


def test_a_job_that_cannot_be_read_now_leaves_the_plan_usable(caplog):
    planned()
    write(Path("job.yaml"), "algorithm: [")
    load_plan("plan.yaml")
    assert "is not valid YAML" in caplog.text
    assert "is not valid YAML" in refusal(realplan.update, "plan.yaml")


def test_a_model_is_replaced_although_the_earlier_one_has_gone():
    write(Path("old/config.json"), json.dumps(samples.CONFIG))
    edit(models={"actor": "./old"})
    planned()
    Path("old").rename("new")
    write(Path("new/config.json"), json.dumps(samples.CONFIG | {"num_hidden_layers": 10}))
    edit(models={"actor": "./new"})
    plan = realplan.update("plan.yaml")
    assert keys(plan.job) == keys(load_job("job.yaml"))
    assert plan.job.models.model("reference").path == Path("new").resolve()
    assert (plan.calls["actor_train"].layout.pp, sum(plan.calls["actor_train"].layout.stage_layers)) == (2, 10)


def test_budgets_follow_longer_responses_and_a_call_that_is_not_needed_goes():
    before = layouts(planned())
    edit(lengths={"prompt": 128, "response": 30_000}, algorithm={"name": "grpo", "kl_coef": 0})
    after = realplan.update("plan.yaml")
    del before["reference_infer"]
    assert layouts(after) == before
    assert after.calls["actor_train"].options.micro_batch_tokens >= 30_128


@pytest.mark.parametrize(
    ("sections", "reason", "status"),
    [
        ({"cluster": {"device": "h100", "devices_per_node": 4}}, "go beyond the cluster", 2),
        ({"algorithm": "ppo"}, "no place for the new call critic_infer", 2),
        ({"pin": {"actor_train": {"tp": 4}}}, "pin.actor_train.tp", 2),
        ({"models": {"actor": "llama-3-70b"}}, "GiB", 3),
    ],
)
def test_a_placement_that_cannot_hold_is_refused_with_the_search_that_replaces_it(sections, reason, status):
    planned("sampling.stop=[a, b]")
    text = Path("plan.yaml").read_text()
    edit(**sections)
    with pytest.raises(realplan.InputError, match=reason) as caught:
        realplan.update("plan.yaml")
    assert caught.value.exit_status == status
    assert str(caught.value).endswith("realplan search job.yaml --set 'sampling.stop=[a, b]' --out plan.yaml")
    assert Path("plan.yaml").read_text() == text


def test_only_a_plans_file_can_be_updated():
    for plan in (planned(), samples.plan()):
        assert "the path of a plan's file" in refusal(realplan.update, plan)


def test_a_plan_that_names_no_job_file_is_given_one(caplog):
    load_plan({"job": JOB, "calls": CALLS}).save("plan.yaml")
    edit(training={"seed": 3})
    assert "--job job.yaml" in refusal(realplan.update, "plan.yaml")
    assert keys(realplan.update("plan.yaml", job="job.yaml").job) == keys(load_job("job.yaml"))
    edit(training={"seed": 4})
    load_plan("plan.yaml")
    assert "training.seed: 3 in the plan, 4 in job.yaml" in caplog.text


@pytest.mark.parametrize(
    ("name", "named"), [("job.yaml", ["reference"]), ("plan.yaml", ["reference"]), ("plan.yaml", [])]
)
def test_a_reference_that_is_spelled_out_stays_with_a_remark(caplog, name, named):
    edit(models=dict.fromkeys(["actor", *named], "qwen3-0.6b"))
    planned()
    assert load_job(name, ["models.actor=qwen3-1.7b"]).models.model("reference").name == "qwen3-0.6b"
    (remark,) = caplog.messages
    assert remark.startswith("models.reference stays qwen3-0.6b")
    assert (
        load_job(name, ["models.actor=qwen3-1.7b", remark.split()[-1]]).models.model("reference").name == "qwen3-1.7b"
    )
    assert caplog.messages == [remark]


@pytest.mark.parametrize(
    "override", ["algorithm.name=gspo", "cluster.device=cpu", "data.as_messages=true", "cluster.nodes=2"]
)
def test_the_remarks_on_an_override_make_a_plans_job_what_its_file_would_be(caplog, override):
    edit(data="train.jsonl", validation={"data": "test.jsonl", "every": 5})
    planned()
    load_job("plan.yaml", [override])
    advice = [message.partition("add --set ")[2] for message in caplog.messages]
    from_plan, from_file = load_job("plan.yaml", [override, *advice]), load_job("job.yaml", [override])
    assert keys(from_plan) | {"models": from_plan.shapes} == keys(from_file) | {"models": from_file.shapes}
    assert bool(advice) == (override != "cluster.nodes=2")


def test_overrides_are_a_mapping_too():
    values = {"cluster.nodes": np.int64(2), "training": {"seed": 3}, "data": Path("a b.jsonl"), "sampling.stop": ["no"]}
    words = ["cluster.nodes=2", "training.seed=3", "data=a b.jsonl", "sampling.stop=['no']"]
    assert load_job("job.yaml", values) == load_job("job.yaml", words)
    assert load_plan(samples.plan(), {"batch.prompts": 8}).job.batch.prompts == 8
    assert "cannot hold" in refusal(load_job, "job.yaml", {"training.seed": object()})


def test_an_override_reaches_into_a_list():
    edit(models={"actor": "qwen3-0.6b", "reward": ["r.py:a", "r.py:b"]})
    assert [each.weight for each in load_job("job.yaml", ["models.reward.1.weight=0.5"]).reward_functions] == [1, 0.5]
    assert "no item of a list of 2" in refusal(load_job, "job.yaml", ["models.reward.weight=0.5"])
