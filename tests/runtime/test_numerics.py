"""A config's arithmetic is read as transformers reads it, or refused by name."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import realplan
from realplan.runtime.model.rope import RotaryEmbedding
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_families import MODELS
from tests.runtime.test_weight_files import configure

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
ROPE_KEYS = ("rope_parameters", "partial_rotary_factor")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(family):
        folder = tmp_path_factory.getbasetemp() / f"numerics-{family}"
        return folder if folder.exists() else tiny.save_model(folder, family, **MODELS[family] | {"head_dim": 32})

    return save


def edited(folder, target, without=(), **changes):
    config = json.loads((shutil.copytree(folder, target / "model") / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (target / "model/config.json").write_text(json.dumps(kept | changes))
    return target / "model"


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
        ("mixtral", {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 1.0}}),
        ("mistral", {"rope_scaling": YARN | {"original_max_position_embeddings": 4}}),
        ("glm4_moe", {"rope_scaling": YARN}),
        ("glm4_moe", {"rope_scaling": None, "partial_rotary_factor": 0.25}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gemma3_text", {"rope_theta": 500.0, "rope_local_base_freq": 50.0}),
    ],
)
def test_rotations_are_those_of_transformers(saved, tmp_path, family, keys):
    folder, positions = edited(saved(family), tmp_path, ROPE_KEYS, **keys), torch.arange(0, 300, 7)
    numerics, theirs = probes.Checkpoint.of(folder).source.numerics, AutoModelForCausalLM.from_pretrained(folder)
    for kind, rope in (("full_attention", numerics.rope), ("sliding_attention", numerics.windowed_rope)):
        cos, sin = theirs.model.rotary_emb(torch.zeros(1), positions[None], *[kind] * (family == "gemma3_text"))
        own, half = RotaryEmbedding(rope, 32, "cpu").at(positions, torch.float32), cos.shape[-1] // 2
        torch.testing.assert_close(own.cos[:, 0], cos[0], atol=1e-4, rtol=0)
        torch.testing.assert_close(own.signed_sin[:, 0, half:], sin[0, :, half:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", MODELS)
def test_a_key_that_is_left_out_means_what_transformers_writes_for_it(saved, tmp_path, family):
    keys = (*ROPE_KEYS, "rms_norm_eps", "norm_topk_prob", "pad_token_id", "query_pre_attn_scalar", "sliding_window")
    folder = edited(saved(family), tmp_path, (*keys, "n_group", "topk_group", "routed_scaling_factor"))
    assumed = probes.Checkpoint.of(folder).source.numerics
    AutoModelForCausalLM.from_pretrained(folder).config.save_pretrained(folder)
    assert "rms_norm_eps" in (folder / "config.json").read_text()
    assert probes.Checkpoint.of(folder).source.numerics == assumed


@pytest.mark.parametrize(
    ("family", "keys", "named"),
    [
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config: fp8"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic.*the types are"),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn"}}, "yarn needs factor"),
        ("qwen3", {"rope_scaling": YARN | {"factor": -1}}, "RoPE settings .* factor"),
        ("qwen3", {"rope_scaling": "yarn"}, "RoPE settings"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ("qwen3", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("gemma3_text", {"hidden_activation": "silu"}, "hidden_activation 'silu'"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("glm4_moe", {"n_group": 5}, "n_group 5"),
        ("glm4_moe", {"n_group": 6, "topk_group": 1}, "no token can choose 3 of 12"),
        ("glm4_moe", {"routed_scaling_factor": "high"}, "routed_scaling_factor"),
    ],
)
def test_other_arithmetic_is_refused_by_name(saved, tmp_path, family, keys, named):
    folder = shutil.copytree(saved(family), tmp_path / "model")
    configure(folder, **keys)
    with pytest.raises(realplan.InputError, match=named):
        probes.Checkpoint.of(folder)
