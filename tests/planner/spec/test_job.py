import contextlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import realplan
from realplan import load_job
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal, write


def test_what_is_left_out_has_the_documented_default():
    job = load_job(samples.job())
    assert (job.cluster.nodes, job.batch.samples_per_prompt, job.batch.minibatches) == (1, 1, 1)
    assert (job.sampling.temperature, job.sampling.top_p, job.sampling.top_k) == (1.0, 1.0, None)
    assert (job.training.learning_rate, job.training.seed, job.dtype) == (1e-6, 0, "bf16")
    assert load_job(samples.job(), ["cluster.device=CPU"]).dtype == "fp32"


def test_models_left_out_follow_the_actor_and_the_reward_follows_the_critic():
    shapes = load_job(samples.job(models={"actor": "llama-3-70b", "critic": "llama-3-8b"})).shapes
    assert {role: (shape.layers, shape.scalar_head) for role, shape in shapes.items()} == {
        "actor": (80, False),
        "reference": (80, False),
        "critic": (32, True),
        "reward": (32, True),
    }


def test_calls_that_the_job_does_not_need_are_absent():
    job = load_job(samples.job(), ["algorithm.kl_coef=0", "models.reward=absent.py:score"])
    assert set(job.dataflow.names) == {"actor_generate", "critic_infer", "actor_train", "critic_train"}


def test_a_changed_copy_works_out_its_calls_and_shapes_anew():
    job, other = load_job(samples.job()), load_job(samples.job(batch={"prompts": 512}, models={"actor": "llama-3-8b"}))
    assert job.shapes["actor"].layers == 28
    changed = job.model_copy(update={"batch": other.batch, "models": other.models})
    assert ({call.sequences for call in changed.dataflow.calls}, changed.shapes["actor"].layers) == ({512}, 32)
    assert {call.sequences for call in job.dataflow.calls} == {64}


def test_a_changed_copy_of_a_length_has_its_new_mean():
    length = load_job(samples.job(), ["lengths.response={mean: 50, max: 4096}"]).lengths.response
    assert length.moment(1) == pytest.approx(50)
    assert length.model_copy(update={"mean": 200}).moment(1) == pytest.approx(200)


def test_a_device_can_be_given_by_its_datasheet():
    job = load_job(samples.job(), ["cluster.device={name: mine, tflops: 100, memory_gib: 24, memory_gbyte_s: 900}"])
    assert (job.cluster.device_name, job.cluster.datasheet.memory_gib) == ("mine", 24)


def test_a_section_that_is_all_commented_out_is_left_out():
    assert load_job(samples.job(training=None, pin=None)) == load_job(samples.job())


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("bach.prompts=1", "unknown key 'bach'; did you mean 'batch'?"),
        ("cluster.gpus_per_node=8", "cluster: unknown key 'gpus_per_node'; did you mean 'devices_per_node'?"),
        ("batch=null", "batch: is missing"),
        ("batch=8", "batch: expected keys and values, not 8"),
        ("batch.prompts=4k", "batch.prompts: expected a whole number, not '4k'"),
        ("batch.prompts=1.5", "batch.prompts: expected a whole number"),
        ("batch.prompts=", "batch.prompts: expected a whole number, not nothing"),
        ("batch.prompts=true", "batch.prompts: expected a number, not true"),
        ("batch.prompts=0", "batch.prompts: must be greater than or equal to 1"),
        ("batch.prompts=4194305", "limit of 4,194,304"),
        ("batch.minibatches=65", "64 samples cannot fill 65 minibatches"),
        ("cluster.nodes=1e9", "limit of 65,536 devices"),
        ("cluster.nodes=8193", "limit of 65,536 devices"),
        ("cluster.device=A100x", "did you mean 'a100'?"),
        ("staleness=1", "did you mean 'training.staleness'?"),
        ("cluster.device=h1000", "did you mean 'h100'?"),
        ("cluster.device={name: mine}", "cluster.device.tflops: is missing"),
        ("lengths.prompt=4194305", "lengths.prompt.max: must be less than or equal to 4194304"),
        ("training.learning_rate=1e999", "training.learning_rate: must be a finite number"),
        ("training={steps: 1, epochs: 1}", "not both"),
        ("models.reward=rewards.py", "FILE.py:NAME"),
        ("pin.actor_trian.tp=2", "did you mean 'actor_train'?"),
        ("pin.actor_train.tp=3", "pin.actor_train: tp 3 does not divide the 16 attention heads"),
        ("pin.actor_train.devices=4-8", "beyond the cluster"),
        ("format=2", "newer realplan"),
        pytest.param(f"data={'x' * 300}", "too long", id="a long path"),
        pytest.param(f"models.actor=./{'x' * 300}", "too long", id="a long model"),
    ],
)
def test_a_bad_value_is_refused_with_its_file_and_key(tmp_path, override, expected):
    path = write(tmp_path / "job.yaml", samples.job())
    message = refusal(load_job, path, [override])
    assert message.startswith(f"{path}: ")
    assert expected in message


def test_the_limits_themselves_are_accepted():
    job = load_job(samples.job(), ["cluster.nodes=8192", "batch.prompts=4194304", "lengths.response=4194304"])
    assert (job.cluster.devices, job.batch.samples, job.lengths.response.max) == (2**16, 2**22, 2**22)


def test_a_newer_format_is_named_before_its_new_keys():
    assert "newer realplan" in refusal(load_job, samples.job(format=2, novelty=1))
    assert "unknown key 'novelty'" in refusal(load_job, samples.job(format=1, novelty=1))


@pytest.mark.parametrize(
    ("role", "before"), [("reward", "qwen3-8b"), ("reward", "rewards.py:score"), ("actor", "qwen3-8b")]
)
def test_an_override_can_name_a_model_that_was_given_as_a_single_value(role, before):
    job = load_job(samples.job(models={"actor": "qwen3-0.6b", role: before}), [f"models.{role}.name=llama-3-70b"])
    assert job.shapes[role].layers == 80


def test_an_override_takes_a_reward_for_a_function_only_if_it_is_one():
    function, model = (samples.job(models={"actor": "qwen3-0.6b", "reward": name}) for name in ("r.py:f", "qwen3-8b"))
    reward = load_job(function, ["models.reward.timeout_s=5"]).reward_function
    assert (reward.name, reward.timeout_s) == ("f", 5)
    assert load_job(model, ["models.reward.function=r.py:g"]).reward_function.name == "g"
    assert "set it as a whole" in refusal(load_job, model, ["models.reward.shape.layers=2"])


def test_paths_are_relative_to_the_file_that_names_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "jobs/job.yaml", samples.job(data="../prompts.jsonl"))
    job = load_job("jobs/job.yaml", ["models.reward=rewards.py:score"])
    assert (job.data.path, job.reward_function.file) == (tmp_path / "prompts.jsonl", tmp_path / "jobs/rewards.py")


def _keys(document, prefix=""):
    for key, value in document.items():
        yield prefix + key
        yield from _keys(value, f"{prefix}{key}.") if isinstance(value, dict) else ()


FULL = load_job(samples.job(data="a.jsonl", pin={"actor_train": {"tp": 2, "offload": True}})).to_document(Path())
ODD_VALUES = ["", "0", "-1", "0.5", "1e30", "true", "x", "''", "[]", "[[1]]", "{}", "{1: 2}", "{name: [x]}", "{max: x}"]


@settings(max_examples=400)
@given(st.sampled_from(list(_keys(FULL))), st.sampled_from(ODD_VALUES))
def test_any_value_under_any_key_is_accepted_or_refused_cleanly(key, value):
    with contextlib.suppress(realplan.InputError):
        assert load_job(FULL, [f"{key}={value}"]).dataflow.calls


def test_a_no_break_space_that_turns_a_section_into_text_is_named():
    assert "no-break spaces" in refusal(load_job, samples.job() | {"models": "actor:\xa0qwen3-0.6b"})
