"""Adapters come from peft's folders and go back into them, and never meet another base in silence."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

import realplan
from realplan.cli import app
from realplan.planner.models.lora import Lora
from realplan.runtime.data.model_source import find_source
from tests import tiny
from tests.runtime import probes
from tests.runtime.peft_models import adapters_in, adapters_of, load_peft, save_peft, with_adapters
from tests.runtime.plain_ppo import PlainActor, PlainPpo
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import with_training
from tests.runtime.test_invariance import ONE_DEVICE, PLANS, assert_close, responses, weights
from tests.runtime.test_lora import assert_same_adapters, with_lora
from tests.runtime.test_weight_files import store, stored


@pytest.fixture(scope="module")
def start(inputs, tmp_path_factory):
    return save_peft(inputs / "actor", tmp_path_factory.mktemp("peft"), target_modules=["q_proj", "v_proj", "up_proj"])


@pytest.fixture
def edited(start, tmp_path):
    def edit(**keys):
        path = shutil.copytree(start, tmp_path / "peft", dirs_exist_ok=True) / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))
        return path.parent

    return edit


def starting_from(job, start):
    return job | {"models": {"actor": str(start), "reward": job["models"]["reward"]}}


@pytest.mark.slow
def test_ppo_goes_on_from_a_peft_folder_with_the_base_as_critic_and_reference(inputs, train, start):
    job = with_training(tiny.job(inputs), steps=2)
    run = train(starting_from(job, start), PLANS["tp"], steps=1)
    stored_job = realplan.load_job(run / "plan.yaml")
    train(stored_job, PLANS["pp"], resume=run)
    plain = with_adapters(PlainPpo(job | {"models": job["models"] | {"reference": job["models"]["actor"]}}), start)
    lines = tiny.read_lines(run / "rollouts.jsonl")
    steps = [plain.step(step, [line["prompt"] for line in lines if line["step"] == step]) for step in (1, 2)]
    assert responses(run) == [response for texts, _ in steps for response in texts]
    assert_close(tiny.read_lines(run / "metrics.jsonl"), [metrics for _, metrics in steps])
    assert_same_adapters(run, adapters_of(plain.actor))


def test_generation_alone_draws_with_a_folders_adapters(inputs, train, start):
    job = tiny.job(inputs, algorithm="generate", batch={"prompts": 3})
    run, plain = train(starting_from(job, start), PLANS["tp"], steps=1), with_adapters(PlainActor(job), start)
    drawn = [plain.draw(1, line["sample"], line["prompt"]) for line in tiny.read_lines(run / "rollouts.jsonl")]
    assert responses(run) == plain.texts([{"tokens": tokens, "start": first} for tokens, first in drawn])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, Lora(rank=3, alpha=5, targets=("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj"))),
        ({"target_modules": "all-linear", "r": 4, "use_rslora": True}, Lora(rank=4, alpha=10)),
        (
            {"target_modules": r".*\.mlp\..*", "exclude_modules": ["up_proj", "down_proj"], "lora_dropout": 0.1},
            Lora(rank=3, alpha=5, targets=("mlp.gate_proj",)),
        ),
    ],
)
def test_a_job_takes_its_lora_from_the_folder(edited, keys, expected, caplog):
    assert probes.job_of(edited(**keys)).training.lora == expected
    assert ("lora_dropout is 0.1" in caplog.text) == ("lora_dropout" in keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_dora": True}, "use_dora: True is not supported; merge"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 8}}, "rank_pattern"),
        ({"layers_to_transform": 0}, "layers_to_transform"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"bias": "all"}, "bias"),
        ({"r": "many"}, "r: expected a whole number"),
        ({"target_modules": ["layers.1.mlp.up_proj"]}, "mlp.up_proj in some layers, but not in layer 0"),
        ({"target_modules": ["c_attn"]}, "names no linear layer"),
        ({"target_modules": "(q_proj"}, "no regular expression"),
        ({"base_model_name_or_path": None}, "names no base model; give both"),
        ({"base_model_name_or_path": "/gone/base"}, "the base of .* is not found"),
        # The config is in order, and the tensors are not its own.
        ({"r": 4}, r"needs .*lora_A.weight of size \(4, 32\), and .* holds \(3, 32\)"),
        ({"target_modules": ["q_proj", "v_proj"]}, "has no place for .*up_proj.lora_A"),
        ({"target_modules": "all-linear"}, "needs .*k_proj.* holds no such tensor"),
    ],
)
def test_what_cannot_be_continued_is_refused_by_name(edited, keys, message):
    with pytest.raises(realplan.InputError, match=message):
        find_source(probes.job_of(edited(**keys)), "actor")


def test_a_job_may_name_the_base_and_repeat_the_settings_but_not_change_them(inputs, edited):
    folder = edited(base_model_name_or_path="/gone/base")
    job = tiny.job(inputs, models={"actor": {"path": str(inputs / "actor"), "adapter": str(folder)}})
    lora = {"rank": 3, "alpha": 5, "targets": ["up_proj", "q_proj", "v_proj"]}
    assert find_source(realplan.load_job(with_training(job, lora=lora)), "actor").adapters.path.parent == folder
    with pytest.raises(realplan.InputError, match=r"has rank 3, alpha 5 .* remove training\.lora"):
        realplan.load_job(with_training(job, lora=lora | {"alpha": 6}))
    job["models"]["actor"]["adapter"] += "-typo"
    with pytest.raises(realplan.InputError, match=r"typo/adapter_config\.json: no such file"):
        realplan.load_job(with_training(job, lora=lora))


def test_only_the_actor_can_have_adapters(inputs, start):
    with pytest.raises(realplan.InputError, match="reference has adapters, which only the actor can; merge"):
        realplan.load_job(tiny.job(inputs, models={"actor": str(start), "reference": str(start)}))


def test_a_tokenizer_beside_the_adapters_is_the_one_that_is_used(inputs, train, edited):
    folder, tokenizer = edited(), AutoTokenizer.from_pretrained(inputs / "actor")
    tokenizer.chat_template = "w7 {{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    data = tiny.write_lines(folder / "chat.jsonl", [{"prompt": [{"role": "user", "content": "w1"}]}])
    job = tiny.job(inputs, algorithm="generate", batch={"prompts": 1}, data=str(data))
    (line,) = tiny.read_lines(train(starting_from(job, folder), ONE_DEVICE, steps=1) / "rollouts.jsonl")
    assert line["prompt"] == "w7 w1"


@pytest.fixture
def base(inputs, tmp_path):
    return shutil.copytree(inputs / "actor", tmp_path / "base")


def test_save_actor_gives_what_the_run_saved_or_merges_as_peft_does(inputs, train, base, tmp_path):
    job = with_training(
        with_lora(job_of(inputs, "sft"), actor=base), dtype="bf16", checkpoint_every=1, save_actor_every=1
    )
    run = train(job, {"default": {"devices": "0-3", "tp": 2}}, steps=2)
    kept, out = run / "actors/step-000001", tmp_path / "first"
    assert realplan.save_actor(run, out=out, step=1) == 1
    torch.testing.assert_close(adapters_in(out), adapters_in(kept), rtol=0, atol=0)
    assert {it.name for it in out.iterdir()} == {it.name for it in kept.iterdir()}
    assert (out / "adapter_config.json").read_text() == (kept / "adapter_config.json").read_text()
    assert len({path.stat().st_mode for path in kept.iterdir()}) == 1
    assert CliRunner().invoke(app, ["save-actor", str(run), "--merge", "--out", str(tmp_path / "whole")]).exit_code == 0
    expected = load_peft(base, run / "actor").merge_and_unload().bfloat16().state_dict()
    torch.testing.assert_close(weights(tmp_path / "whole"), expected, rtol=0, atol=0)


def test_another_base_or_other_settings_stop_a_resume_and_a_merge(inputs, train, base, tmp_path):
    job = with_lora(job_of(inputs, "sft"), actor=base)
    run = train(job, ONE_DEVICE, steps=1)
    for lora in ({"rank": 4, "alpha": 6}, {"rank": 4, "alpha": 12, "targets": ["q_proj"]}, None):
        with pytest.raises(realplan.InputError, match=r"cannot resume [^;]* training\.lora\.\w+ was [^;]*$"):
            train(with_training(job, lora=lora), ONE_DEVICE, resume=run)
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    train(with_training(job, lora={"rank": 4, "alpha": 12, "targets": targets}), ONE_DEVICE, steps=2, resume=run)
    # A whole model's fingerprint passes over this tensor.
    name = "model.layers.0.input_layernorm.weight"
    store(base, {name: stored(base)[name] * 1.01})
    with pytest.raises(realplan.InputError, match=r"cannot resume .* models\.actor\.weights was"):
        train(job, ONE_DEVICE, resume=run)
    with pytest.raises(realplan.InputError, match="has other weights than the base"):
        realplan.save_actor(run, out=tmp_path / "whole", merge=True)


def test_a_run_without_adapters_has_nothing_to_merge(inputs, train, tmp_path):
    with pytest.raises(realplan.InputError, match=r"trains no adapters.* remove --merge"):
        realplan.save_actor(train(job_of(inputs, "sft"), ONE_DEVICE, steps=1), out=tmp_path / "whole", merge=True)
