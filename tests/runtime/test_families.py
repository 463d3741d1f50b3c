"""Every family that runs matches transformers."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from realplan.planner.spec.layout import Layout
from realplan.planner.spec.shape import RUNNABLE_FAMILIES
from realplan.runtime.model.source import INDEX_NAME
from tests import tiny
from tests.runtime import probes

LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "rms_norm_eps": 1e-2},
    "mistral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
}
LAYOUTS = [Layout(range(1), 1, (4,)), Layout(range(4), 2, (3, 1)), Layout(range(4), 4, (4,))]
SEQUENCES = [random.Random(length).choices(range(len(tiny.WORDS)), k=length) for length in (40, 1, 7, 7, 19)]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param])


@torch.no_grad()
def expected_logits(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return torch.cat([model(torch.tensor([sequence])).logits[0] for sequence in SEQUENCES]).float().numpy()


def logits(pool, checkpoint, layout):
    return np.concatenate(probes.ask(pool, probes.logits, checkpoint, layout, SEQUENCES), axis=1)


def test_every_runnable_family_is_tested():
    assert set(MODELS) == set(RUNNABLE_FAMILIES)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_logits_match(pool, folder, layout):
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(folder), layout), expected_logits(folder), atol=1e-4)


def test_bf16_is_as_close_to_fp32_as_that_of_transformers(pool, folder):
    exact = expected_logits(folder)
    error = np.abs(logits(pool, probes.Checkpoint.of(folder).in_bf16(), LAYOUTS[1]) - exact).mean()
    assert 0 < error < 1.5 * np.abs(expected_logits(folder, torch.bfloat16) - exact).mean()


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)
def test_saved_weights_load_unchanged(pool, folder, layout, tmp_path):
    parts = probes.ask(pool, probes.save, probes.Checkpoint.of(folder), layout, tmp_path)
    files = {weight: file for part in parts for weight, file in part.items()}
    (tmp_path / INDEX_NAME).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    shutil.copy(folder / "config.json", tmp_path)
    saved, original = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (tmp_path, folder))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(tmp_path), layout), expected_logits(folder), atol=1e-4)
