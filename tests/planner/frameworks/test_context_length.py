"""A model's positions, and the context length that a rollout engine takes from them."""

import json

import pytest

from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects.rollout import Context, rollout_entry
from realplan.planner.models.catalog import SHAPES
from realplan.planner.models.positions import Positions, positions_by_name, positions_of_config
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.models import Model
from tests.planner.frameworks.configs import A

FRACTION, LENGTH = f"{A}.rollout.gpu_memory_utilization", f"{A}.rollout.max_model_len"
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 128, "vocab_size": 99}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def checked(model, *more, response=1024):
    words = f"""python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {A}.rollout.name=vllm {A}.rollout.n=4
        {A}.model.path={model} {A}.actor.use_dynamic_bsz=True data.max_prompt_length=1024 trainer.nnodes=4
        data.max_response_length={response} {A}.actor.ppo_max_token_len_per_gpu={response + 1024}
        {A}.rollout.tensor_model_parallel_size=1 {A}.actor.fsdp_config.param_offload=True"""
    return check(None, [*words.split(), *more], device="h100", advise=False)


def notes_of(context, model, *more, **lengths):
    verdict, notes = checked(model, *more, **lengths), Notes()
    layout = CallEntry(devices=range(8), tp=1, engine="vllm")
    rollout_entry(verdict.config, verdict.reading.job, notes, FRACTION, layout, context=context)
    return notes


@pytest.mark.parametrize("name", SHAPES)
def test_every_built_in_model_has_positions(name):
    positions = Model.parse(name, "the job").positions
    assert positions.configured >= 4096
    assert not positions.is_guess


@pytest.mark.parametrize(
    ("name", "count", "is_guess"),
    [
        ("Qwen/Qwen2.5-7B", 131072, False),
        ("Qwen/Qwen2.5-7B-Instruct", 32768, False),
        ("Qwen/Qwen2.5-Math-7B-Instruct", 4096, False),
        ("Qwen/Qwen3-4B-Instruct-2507", 262144, False),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", 131072, False),
        ("meta-llama/Meta-Llama-3-8B", 8192, False),
        ("/ckpt/qwen3_8b_base/step_100", 32768, True),
        ("$HOME/Qwen2.5-Math-7B", 4096, True),
        ("someone/Llama-3.1-8B-SFT", 131072, True),
    ],
)
def test_variants_of_one_shape_have_their_own_positions(name, count, is_guess):
    assert positions_by_name(name) == Positions(count, count, is_guess)


@pytest.mark.parametrize(
    ("keys", "scaled"),
    [
        ({"rope_scaling": None}, 40960),
        ({"rope_scaling": YARN}, 131072),
        ({"rope_parameters": YARN}, 131072),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 81920),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, 40960),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 40960),
        ({"rope_scaling": {"factor": "much"}}, 40960),
    ],
)
def test_rope_scaling_extends_the_positions(keys, scaled):
    assert positions_of_config({"max_position_embeddings": 40960} | keys) == Positions(40960, scaled)


def test_a_folders_config_outranks_its_name_and_is_not_stored(tmp_path):
    folder = tmp_path / "Qwen2.5-Math-7B"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(TINY | {"max_position_embeddings": 32768}))
    model = Model.parse(str(folder), "the job")
    assert model.positions == Positions(32768, 32768)
    assert "32768" not in json.dumps(model.to_document(tmp_path))
    (folder / "config.json").unlink()
    assert model.positions == Positions(4096, 4096, is_guess=True)


def test_a_hub_models_positions_come_from_the_downloaded_config(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"max_position_embeddings": 777}))
    for function in ("hf_hub_download", "try_to_load_from_cache"):
        monkeypatch.setattr(f"huggingface_hub.{function}", lambda *_: str(tmp_path / "config.json"))
    assert Model.parse("someone/Qwen3-8B-SFT", "the job").positions == Positions(777, 777)


def test_the_cache_must_hold_the_positions_only_where_they_are_the_default():
    # 15 GiB of weights and, at 128 KiB a token, 16 GiB of cache, in 28 GiB.
    tight = ("meta-llama/Llama-3.1-8B", f"{FRACTION}=0.35")
    assert "131,072 tokens (the model's positions" in notes_of(Context(LENGTH, "positions"), *tight).starved
    assert not notes_of(Context(LENGTH, "positions"), *tight, f"{LENGTH}=2048").starved
    assert not notes_of(Context(LENGTH, "sequence"), *tight).starved
    assert not notes_of(Context(LENGTH, 32768), *tight).starved
    assert not notes_of(Context(LENGTH, "positions", positions=8192), *tight).starved


def test_a_context_beyond_the_positions_is_a_violation_or_for_a_copy_a_remark():
    context, long = Context(LENGTH, "positions", refuses="context"), f"{LENGTH}=10240"
    assert notes_of(context, "Qwen/Qwen2.5-Math-7B", long).violations == [
        f"10,240 tokens ({LENGTH}) exceed the 4,096 positions of Qwen/Qwen2.5-Math-7B"
    ]
    assert not notes_of(context, "Qwen/Qwen2.5-7B", long).violations
    assert not notes_of(context, "Qwen/Qwen2.5-Math-7B", response=8192).violations
    assert notes_of(Context(refuses="sequence"), "Qwen/Qwen2.5-Math-7B", response=8192).violations
    copy = notes_of(context, "/models/Qwen2.5-Math-7B", long)
    assert not copy.violations
    assert "exceed the 4,096 positions" in copy.assumptions[0]


def test_sequences_beyond_the_positions_get_a_remark_unless_rope_is_scaled():
    assert "40,960 positions" in notes_of(Context(), "Qwen/Qwen3-8B", response=65536).assumptions[0]
    scaling = f"+{A}.model.override_config.rope_scaling.factor=4"
    assert not notes_of(Context(), "Qwen/Qwen3-8B", scaling, response=65536).assumptions


def test_a_shortfall_within_the_allocators_allowance_is_undecided():
    verdicts = [checked("qwen3-8b", f"{LENGTH}=2048", f"{FRACTION}={percent / 100}") for percent in range(18, 28)]
    answers = [verdict.fits for verdict in verdicts]
    assert list(dict.fromkeys(answers)) == [False, None, True]
    close = verdicts[answers.index(None)]
    assert close.exit_status == 0
    assert "a close call" in close.limits[0]
    assert "not modelled" not in " ".join(repr(close).split())
