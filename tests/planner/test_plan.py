import json
import logging
import shutil
from pathlib import Path

import pytest

from realplan import InputError, load_job, load_plan, run
from realplan.planner.cost.profile.discovery import check_profile_destination, profile_for
from realplan.planner.io.documents import read_document
from realplan.planner.spec.plan_file import check_plan_destination
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal, write

MIXED = {
    "actor_generate": {"devices": "0-3", "tp": 2, "kv_cache_gib": 1.5},
    "reward_infer": {"devices": 7, "micro_batch_sequences": 3, "offload": True},
    "actor_train": {"devices": "0-7", "tp": 2, "stage_layers": [20, 8], "recompute": "full", "offload": ["optimizer"]},
}


@pytest.fixture
def notices(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("realplan"), "handlers", [caplog.handler])
    return caplog


def test_what_an_entry_leaves_out_is_filled_in():
    calls = load_plan(samples.plan({"actor_train": {"devices": "0-7", "tp": 2, "pp": 2}})).calls
    train, other = calls["actor_train"], calls["critic_train"]
    assert (train.layout.dp, train.layout.pp, sum(train.layout.stage_layers)) == (2, 2, 28)
    assert (train.options.sequence_parallel, train.offload) == (True, ())
    assert train.options.micro_batch_tokens >= 384
    assert (other.layout.dp, other.layout.tp, other.layout.pp) == (8, 1, 1)
    assert calls["actor_generate"].options.kv_cache_gib > 0


def test_the_default_gives_each_call_the_keys_that_apply_to_it():
    default = {"devices": "0-7", "recompute": "full", "kv_cache_gib": 2, "offload": True}
    calls = load_plan(samples.plan({"default": default})).calls
    assert {name for name in calls if calls[name].options.recompute == "full"} == {"actor_train", "critic_train"}
    assert {name for name in calls if calls[name].options.kv_cache_gib} == {"actor_generate"}
    assert calls["actor_train"].offload == ("weights", "gradients", "optimizer")
    assert calls["reward_infer"].offload == ("weights",)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"devices": None}, "devices is missing"),
        ({"devices": "7-0"}, "write consecutive devices as 0-7"),
        ({"devices": [0, 1]}, "write consecutive devices as 0-7"),
        ({"devices": "4-11"}, "devices 4-11 go beyond the cluster, which has devices 0-7"),
        ({"devices": "0-5", "tp": 3}, "tp 3 does not divide the 16 attention heads of the actor; tp can be 1, 2, 4"),
        ({"devices": "0-5", "tp": 4}, "does not divide its 6 devices"),
        ({"tp": 4, "pp": 4}, "its 8 devices, since one replica takes 16"),
        ({"tp": 2, "dp": 2}, "make it 4"),
        ({"cp": 3}, "cp 3 does not divide its 8 devices"),
        ({"pp": 29}, "more than the 28 layers"),
        ({"stage_layers": [14, 13]}, "add up to 27"),
        ({"stage_layers": [14, 14], "pp": 4}, "lists 2 stages, but pp is 4"),
        ({"micro_batch_tokens": 383}, "one longest sequence, 384 tokens"),
        ({"micro_batch_tokens": 512, "micro_batch_sequences": 2}, "not both"),
        ({"kv_cache_gib": 1}, "kv_cache_gib does not apply"),
        ({"ep": 2}, "without experts"),
        ({"engine": "vllm"}, "engine does not apply"),
        ({"engine": "fsdp", "tp": 2}, "must be 1"),
        ({"offload": ["optimiser"]}, "'optimizer'"),
        ({"recompte": "full"}, "did you mean 'recompute'?"),
    ],
)
def test_a_bad_entry_is_refused_under_its_call(entry, expected):
    message = refusal(load_plan, samples.plan({"actor_train": {"devices": "0-7", **entry}}))
    assert message.startswith("plan: calls.actor_train")
    assert expected in message


ORDER = ["actor_generate", "critic_infer", "reference_infer", "reward_infer", "critic_train", "actor_train"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (samples.job(), "is a job, not a plan"),
        (samples.plan(job=3), "job: expected the job's keys"),
        (samples.plan(job=samples.job(batch={})), "plan: job: batch.prompts: is missing"),
        (samples.plan(format=2, novelty=1), "format 2 was written by a newer realplan"),
        (samples.plan({"actor_gen": {}}), "did you mean 'actor_generate'?"),
        (samples.plan({"actor_generate": {"devices": 0, "kv_cache_gib": 0.001}}), "one longest sequence"),
        ({"job": samples.job(), "calls": {}}, "actor_generate is missing"),
        (samples.plan(order=ORDER[1:]), "order: must list each call once"),
        (samples.plan(order=ORDER[::-1]), "order: actor_train needs the result of"),
    ],
)
def test_a_bad_plan_is_refused(document, expected):
    assert expected in refusal(load_plan, document)


@pytest.mark.parametrize(
    ("model", "call", "keys"),
    [
        ("qwen3-0.6b", "actor_train", {"cp": 2}),
        ("qwen3-0.6b", "actor_train", {"engine": "fsdp"}),
        ("qwen3-0.6b", "actor_generate", {"engine": "vllm"}),
        ("qwen3-30b-a3b", "actor_train", {"ep": 4}),
    ],
)
def test_engines_and_rarer_degrees_are_priced_and_saved(tmp_path, model, call, keys):
    plan = load_plan(samples.plan(job=samples.job(models={"actor": model}))).with_call(call, **keys)
    plan.save(tmp_path / "plan.yaml")
    assert keys.items() <= read_document(tmp_path / "plan.yaml")["calls"][call].items()
    assert load_plan(tmp_path / "plan.yaml").predict().step_s == plan.predict().step_s > 0


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo", "remax", "dpo", "sft", "generate"])
def test_a_saved_plan_reads_back_and_saves_again_the_same(tmp_path, algorithm):
    job = samples.job(
        algorithm=algorithm,
        batch={"prompts": 64, "samples_per_prompt": 4 if algorithm in ("grpo", "rloo") else 1},
        lengths={"prompt": {"mean": 50, "max": 128}, "response": {"median": 60, "p99": 200, "max": 256}},
    )
    names = load_job(job).dataflow.names
    calls = {name: entry for name, entry in MIXED.items() if name in names}
    plan = load_plan(samples.plan(calls, job=job, order=ORDER if algorithm == "ppo" else None))
    plan.save(tmp_path / "first.yaml")
    again = load_plan(tmp_path / "first.yaml")
    again.save(tmp_path / "second.yaml")
    assert (again.calls, again.order, again.program) == (plan.calls, plan.order, plan.program)
    assert again.predict().to_dict() == plan.predict().to_dict()
    assert read_document(tmp_path / "first.yaml") == read_document(tmp_path / "second.yaml")


def test_a_written_prediction_is_never_believed():
    claimed = load_plan(samples.plan(job=samples.job(models={"actor": "llama-3.1-405b"}), predicted={"fits": True}))
    assert not claimed.predict().fits
    assert claimed.predict().step_s > 0


@pytest.fixture
def project(tmp_path):
    """A hand-written plan whose job is in another folder, and names every kind of path."""
    job = samples.job(
        models={"actor": "model", "reward": "rewards.py:score"},
        lengths={"prompt": 16, "response": {"file": "lengths.txt", "max": 64}},
        data="prompts.jsonl",
    )
    write(tmp_path / "project/jobs/model/config.json", json.dumps(samples.CONFIG))
    write(tmp_path / "project/jobs/lengths.txt", "5\n9\n40\n")
    samples.profile_of(write(tmp_path / "project/jobs/job.yaml", job)).save(tmp_path / "project/jobs/profile.json")
    return write(tmp_path / "project/plan.yaml", samples.plan(job="jobs/job.yaml")).parent


def test_saving_elsewhere_rebases_every_path(project, tmp_path):
    load_plan(project / "plan.yaml").save(project / "far/away/plan.yaml")
    jobs = project.rename(tmp_path / "moved") / "jobs"
    plan = load_plan(jobs.parent / "far/away/plan.yaml")
    job = plan.job
    paths = [job.models.actor.path, job.reward_function.file, job.lengths.response.file, job.data.path]
    assert paths == [jobs / name for name in ("model", "rewards.py", "lengths.txt", "prompts.jsonl")]
    assert plan.profile.path == jobs / "profile.json"


def test_a_saved_plan_is_priced_without_its_model_and_lengths(project):
    plan = load_plan(project / "plan.yaml")
    plan.save(project / "saved.yaml")
    shutil.rmtree(project / "jobs/model")
    (project / "jobs/lengths.txt").unlink()
    assert load_plan(project / "saved.yaml").predict().to_dict() == plan.predict().to_dict()


@pytest.mark.parametrize("name", ["plan.yaml", "saved.yaml"])
def test_overrides_reach_the_job_of_a_plan(project, name):
    load_plan(project / "plan.yaml").save(project / "saved.yaml")
    assert load_plan(project / name, ["batch.prompts=8"]).job.batch.prompts == 8
    assert load_job(project / name, ["cluster.nodes=4"]).cluster.devices == 32


def test_only_a_file_of_the_same_kind_is_overwritten(project):
    job, plan, profile = project / "jobs/job.yaml", project / "plan.yaml", project / "jobs/profile.json"
    check_plan_destination(plan)
    check_profile_destination(profile)
    assert "holds a job" in refusal(check_plan_destination, job)
    assert "holds a job" in refusal(check_profile_destination, job)
    assert "holds a plan" in refusal(check_profile_destination, plan)


def test_with_call_changes_one_call_of_a_new_plan(tmp_path):
    load_plan(samples.plan(MIXED)).save(tmp_path / "plan.yaml")
    plan = load_plan(tmp_path / "plan.yaml")
    changed = plan.with_call("actor_train", tp=1, pp=4, micro_batch_sequences=2, offload=None)
    train = changed.calls["actor_train"]
    assert (train.layout.dp, train.layout.tp, train.layout.pp, train.offload) == (2, 1, 4, ())
    assert (train.options.micro_batch_tokens, train.options.recompute) == (None, "full")
    assert {name for name in plan.calls if plan.calls[name] != changed.calls[name]} == {"actor_train"}
    assert changed.predict().step_s != plan.predict().step_s


def test_a_key_set_to_none_is_one_that_a_file_leaves_out():
    given = {"devices": "0-7", "tp": 2, "pp": 2, "stage_layers": [27, 1], "recompute": "full", "offload": True}
    plan = load_plan(samples.plan({"actor_train": given}))
    for key in ("tp", "stage_layers", "recompute", "offload"):
        without = load_plan(samples.plan({"actor_train": {name: given[name] for name in given if name != key}}))
        assert plan.with_call("actor_train", **{key: None}).calls == without.calls != plan.calls, key


def test_a_changed_plan_runs_into_the_folder_of_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr("realplan.runtime.run.train", lambda plan, folder, *settings: folder)
    plan = load_plan(write(tmp_path / "first.yaml", samples.plan()))
    assert run(plan.with_call("actor_train", tp=2)) == Path("runs/first")
    assert refusal(plan.with_call, "actor_train", tp=3).startswith("with_call: ")


def test_with_call_refuses_what_a_file_would():
    plan = load_plan(samples.plan())
    assert "did you mean 'actor_train'?" in refusal(plan.with_call, "actor_trian", tp=2)
    assert "unknown key 'tensor'" in refusal(plan.with_call, "actor_train", tensor=2)
    assert "does not divide" in refusal(plan.with_call, "actor_train", tp=3)


@pytest.mark.parametrize("override", ["cluster.nodes=4", "batch.prompts=8", "algorithm=sft", "data=other.jsonl"])
def test_the_profile_beside_the_job_serves_any_cluster_size_or_batch(project, notices, override):
    assert profile_for(load_job(project / "jobs/job.yaml", [override]), None).path == project / "jobs/profile.json"
    assert not notices.text


@pytest.mark.parametrize(
    ("override", "reason"),
    [("cluster.device=a100", "a100"), ("training.dtype=fp32", "fp32"), ("models.critic=qwen3-0.6b", "critic")],
)
def test_a_profile_that_does_not_match_is_reported_if_found_and_refused_if_named(project, notices, override, reason):
    job = load_job(project / "jobs/job.yaml", [override])
    assert profile_for(job, None) is None
    assert reason in notices.text.partition("profile.json is not used")[2]
    assert reason in refusal(profile_for, job, project / "jobs/profile.json")


def test_a_plan_says_when_its_profile_has_changed_or_gone(project, notices):
    saved, profile = project / "saved.yaml", project / "jobs/profile.json"
    load_plan(project / "plan.yaml").save(saved)
    assert load_plan(saved).profile
    assert not notices.text
    samples.profile_of(saved, hardware="another").save(profile)
    assert load_plan(saved).profile.hardware == "another"
    assert "has changed" in notices.text
    profile.unlink()
    assert load_plan(saved).predict().basis == "calibrated"
    assert "is missing" in notices.text


@pytest.mark.parametrize(("text", "expected"), [("{", "not valid JSON"), ('{"format": 99, "x": 1}', "newer realplan")])
def test_a_profile_that_cannot_be_read_is_refused_with_a_way_out(project, text, expected):
    write(project / "jobs/profile.json", text)
    message = refusal(load_plan, project / "plan.yaml")
    assert expected in message
    assert "realplan profile" in message


def test_overrides_that_cannot_change_a_plan_say_so(caplog):
    source = {"job": samples.job(), "calls": {"default": {"devices": "0-3"}}}
    with pytest.raises(InputError, match="with_call"):
        load_plan(source, ["calls.actor_train.tp=2"])
    plan = load_plan(source, ["pin.actor_train.tp=2"])
    assert "binds a new search" in caplog.text
    assert "No call uses 4 of the devices" in repr(plan)
