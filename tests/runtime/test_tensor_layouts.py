"""Tensors are read from wherever a model's files have them, and saved there again with all that is not trained."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import realplan
from realplan.planner.models.families import FAMILIES
from realplan.planner.models.shape import runnable_families
from realplan.planner.spec.layout import Layout
from realplan.runtime.data.stops import stop_tokens
from realplan.runtime.data.tokenizer import load_tokenizer
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_families import LAYOUTS, MODELS, SEQUENCES, WITH_EP, expected_logits, logits
from tests.runtime.test_invariance import ONE_DEVICE
from tests.runtime.test_weight_files import configure, store, stored

TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
SIGLIP = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def in_sections(*sections, **rope):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **rope}}


# The keys of each one's tower, and those of its language model.
VISION_MODELS = {
    "gemma3": (SIGLIP | {"image_size": 28, "patch_size": 14}, MODELS["gemma3_text"]),
    "qwen2_vl": ({"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}, in_sections(2, 1, 1)),
    "qwen2_5_vl": (TOWER, in_sections(2, 1, 1)),
    "qwen3_vl": (TOWER, in_sections(2, 1, 1)),
    "qwen3_vl_moe": (
        TOWER,
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24} | in_sections(2, 1, 1),
    ),
    "glm4v_moe": (TOWER, MODELS["glm4_moe"] | {"use_qk_norm": False} | in_sections(2, 1, 1, partial_rotary_factor=0.5)),
    "qwen3_5": (TOWER, MODELS["qwen3_5_text"] | in_sections(1, 1, 0, partial_rotary_factor=0.25)),
    "qwen3_5_moe": (TOWER, MODELS["qwen3_5_moe_text"] | in_sections(1, 1, 0, partial_rotary_factor=0.25)),
}


def save_vision_model(folder, name, **options):
    tower, text = VISION_MODELS[name]
    return tiny.save_model(folder, name, outer={"vision_config": tower}, **text | options)


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def fuse_experts(folder, transposed=False):
    """Store the tensors as transformers holds them."""
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    tensors = {name: (t.mT if transposed and t.dim() == 3 else t).contiguous().clone() for name, t in tensors.items()}
    store(folder, dict.fromkeys(stored(folder)) | tensors)


def test_every_vision_model_that_runs_is_tested():
    assert set(VISION_MODELS) == {name for family in runnable_families() for name in FAMILIES[family].wrappers}


@pytest.mark.parametrize("name", VISION_MODELS)
@torch.no_grad()
def test_the_language_model_in_a_vision_model_matches(pool, tmp_path, caplog, name):
    folder = save_vision_model(tmp_path, name)
    theirs = AutoModelForImageTextToText.from_pretrained(folder)
    expected = torch.cat([theirs(torch.tensor([sequence])).logits[0] for sequence in SEQUENCES])
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(folder), LAYOUTS[1]), expected, atol=1e-4)
    assert "not loaded" not in caplog.text


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_each_published_prefix_is_read(pool, inputs, tmp_path, prefix):
    folder = shutil.copytree(inputs / "reference", tmp_path / "model")
    head = "language_model.lm_head" if prefix.startswith("language") else "lm_head"
    renamed = {name.replace("model.", prefix).replace("lm_head", head): t for name, t in stored(folder).items()}
    store(folder, dict.fromkeys(stored(folder)) | renamed)
    own = logits(pool, probes.Checkpoint.of(folder), LAYOUTS[1])
    np.testing.assert_allclose(own, expected_logits(inputs / "reference"), atol=1e-4)


def test_the_language_models_end_token_stops_a_response(tmp_path):
    folder = save_vision_model(tmp_path, "qwen3_vl", eos_token_id=9)
    (folder / "generation_config.json").unlink()
    assert stop_tokens(probes.job_of(folder), folder, load_tokenizer(folder)) == {0, 9}


def save_in_small_files(process, *arguments):
    with mock.patch("realplan.runtime.data.tensor_layout.FILE_BYTES", 40_000):
        return probes.save(process, *arguments)


@pytest.mark.parametrize(
    ("family", "transposed", "layout"),
    [
        ("qwen3_moe", False, WITH_EP[0]),
        ("qwen3_moe", True, WITH_EP[1]),
        ("mixtral", False, WITH_EP[2]),
        ("qwen3_moe", False, Layout(range(4), 2, (4,))),
    ],
    ids=str,
)
def test_fused_experts_are_read_and_saved_fused(pool, tmp_path, family, transposed, layout):
    folder = tiny.save_model(tmp_path / "model", family, **MODELS[family])
    expected = expected_logits(folder)
    fuse_experts(folder, transposed)
    assert "model.layers.0.mlp.experts.gate_up_proj" in stored(folder)
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(folder), layout), expected, atol=1e-4)
    parts = probes.ask(pool, save_in_small_files, probes.Checkpoint.of(folder), layout, tmp_path)
    torch.testing.assert_close(tensors_in(tmp_path), stored(folder), rtol=0, atol=0)
    assert sorted(name for part in parts for name in part) == sorted(stored(folder))
    assert len(list(tmp_path.glob("*.safetensors"))) > 4


def test_a_missing_correction_bias_is_refused(tmp_path):
    bias = "model.layers.2.mlp.gate.e_score_correction_bias"
    store(tiny.save_model(tmp_path, "glm4_moe", **MODELS["glm4_moe"]), {bias: None})
    with pytest.raises(realplan.InputError, match=f"needs {bias}"):
        probes.Checkpoint.of(tmp_path)


def with_drafts(folder):
    """GLM-4.5 with fused experts, and a draft layer after the others."""
    fuse_experts(tiny.save_model(folder, "glm4_moe", **MODELS["glm4_moe"]))
    store(folder, {"model.layers.4.eh_proj.weight": torch.randn(32, 64)})
    configure(folder, num_nextn_predict_layers=1)
    return ("model.layers.4.", "e_score_correction_bias")


def with_a_tower(folder):
    store(save_vision_model(folder, "gemma3"), {"mtp.fc.weight": torch.randn(32, 64).half()})
    (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    return ("vision_tower", "multi_modal_projector", "mtp.")


@pytest.mark.parametrize("make", [with_drafts, with_a_tower])
@pytest.mark.slow_except("with_a_tower")
def test_a_trained_model_is_saved_as_the_original_was(inputs, train, tmp_path, caplog, make):
    """In bf16, to which nothing that is not trained may be rounded."""
    untrained, original = make(tmp_path / "model"), tmp_path / "model"
    models = {"actor": str(original), "reward": f"{inputs}/rewards.py:even_share"}
    job = tiny.job(inputs, algorithm="grpo", models=models, batch={"prompts": 2, "samples_per_prompt": 4})
    job["training"] |= {"dtype": "bf16", "learning_rate": 0.05, "checkpoint_every": 1}
    calls = {"default": {"devices": "0-3", "tp": 2, "ep": 2 if make is with_drafts else 1}}
    run, before = train(job, ONE_DEVICE, steps=1), stored(original)
    train(job, calls, steps=2, resume=run)
    assert "not loaded" not in caplog.text
    original.rename(tmp_path / "moved")
    realplan.save_actor(run, out=tmp_path / "out")

    saved = tensors_in(run / "actor")
    torch.testing.assert_close(tensors_in(tmp_path / "out"), saved, rtol=0, atol=0)
    assert {name: tensor.shape for name, tensor in saved.items()} == {name: t.shape for name, t in before.items()}
    for name, tensor in saved.items():
        if any(part in name for part in untrained):
            torch.testing.assert_close(tensor, before[name], rtol=0, atol=0)
        else:
            assert 0 < (tensor - before[name].bfloat16()).abs().max() < 0.2, name
    for folder in (run / "actor", tmp_path / "out"):
        assert {path.name for path in (tmp_path / "moved").glob("*.json")} <= {path.name for path in folder.iterdir()}
        kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
        model, report = kind.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        assert model.get_input_embeddings().weight.dtype == torch.bfloat16
