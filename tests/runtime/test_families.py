"""Every family that runs matches transformers."""

import json
import random
import tempfile

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from realplan.planner.models.layer_kinds import RUNNABLE_MIXERS, RUNNABLE_MLPS, RUNNABLE_NORMS
from realplan.planner.models.shape import runnable_families
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.data.tokenizer import load_tokenizer
from realplan.runtime.output.saved_model import complete_model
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
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 256}
HYBRID = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    # A head's output can be nearly zero, and with the usual epsilon its norm then magnifies rounding.
    "rms_norm_eps": 1e-2,
    "head_dim": 16,
}
HYBRID_MOE = HYBRID | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 20,
}
MODELS = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "rms_norm_eps": 1e-2},
    "mistral": {"sliding_window": 7},
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 3},
    "qwen3": {"head_dim": 16, "rope_parameters": YARN},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "norm_topk_prob": False},
    "glm4_moe": {
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 16,
        "n_shared_experts": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
        "head_dim": 16,
    },
    "gemma3_text": {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "pad_token_id": None,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 30.0}},
        "query_pre_attn_scalar": 13,
    },
    "qwen3_5_text": HYBRID | {"tie_word_embeddings": True, "linear_conv_kernel_dim": 3},
    "qwen3_5_moe_text": HYBRID_MOE,
    "qwen3_next": HYBRID_MOE | {"norm_topk_prob": False, "rope_parameters": YARN | {"partial_rotary_factor": 0.25}},
}
LAYOUTS = [Layout(range(1), 1, (4,)), Layout(range(4), 2, (3, 1)), Layout(range(4), 4, (4,))]
WITH_EP = [Layout(range(4), 1, (4,), ep=4), Layout(range(4), 2, (4,), ep=2), Layout(range(4), 1, (1, 3), ep=2)]
REVERSED_WITH_EP = Layout(range(4), 1, (3, 1), ep=2, reversed=True)
TRAINERS = [
    (Layout(range(4), 2, (4,)), Options()),
    (Layout(range(4), 2, (1, 3)), Options(sequence_parallel=True, recompute="full")),
    (Layout(range(4), 1, (1, 3), reversed=True), Options()),
    (Layout(range(4), 2, (4,), cp=2), Options(sequence_parallel=True)),
]
EP_TRAINERS = [
    (Layout(range(4), 1, (4,), ep=2), Options()),
    (WITH_EP[1], Options(sequence_parallel=True)),
    (WITH_EP[2], Options(recompute="full")),
    (REVERSED_WITH_EP, Options()),
    (Layout(range(4), 1, (4,), ep=2, cp=4), Options()),
]
SEQUENCES = [random.Random(length).choices(range(len(tiny.WORDS)), k=length) for length in (40, 1, 7, 7, 19)]


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp(request.param), request.param, **MODELS[request.param])


@pytest.fixture(scope="module", params=["mixtral", "qwen3_moe", "glm4_moe", "qwen3_next"])
def experts(request, tmp_path_factory):
    settings = MODELS[request.param] | {"norm_topk_prob": True}
    return tiny.save_model(tmp_path_factory.mktemp(request.param), request.param, **settings)


@torch.no_grad()
def expected_logits(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return torch.cat([model(torch.tensor([sequence])).logits[0] for sequence in SEQUENCES]).float().numpy()


def as_saved(model, replacement):
    """A tensor for each parameter, named and cut as transformers writes weights to files."""
    for parameter in model.parameters():
        parameter.data = replacement(parameter)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return load_file(f"{folder}/model.safetensors")


def logits(pool, checkpoint, layout):
    return np.concatenate(probes.ask(pool, probes.logits, checkpoint, layout, SEQUENCES), axis=1)


def test_mistral_windows_only_the_layers_that_its_config_names(pool, tmp_path):
    folder = tiny.save_model(tmp_path, "mistral", sliding_window=7)
    everywhere, config = expected_logits(folder), json.loads((folder / "config.json").read_text())
    config["layer_types"] = ["full_attention", "sliding_attention"] * 2
    (folder / "config.json").write_text(json.dumps(config))
    own = logits(pool, probes.Checkpoint.of(folder), LAYOUTS[1])
    np.testing.assert_allclose(own, expected_logits(folder), atol=1e-4)
    assert np.abs(own - everywhere).max() > 0.1


def kinds_with_modules(process):
    from realplan.runtime.model.layer_specs import MIXERS, MLPS, NORMS

    return tuple(MIXERS), tuple(MLPS), tuple(NORMS)


def test_the_planner_calls_runnable_the_kinds_that_have_modules(pool):
    assert probes.ask(pool, kinds_with_modules)[0] == (RUNNABLE_MIXERS, RUNNABLE_MLPS, RUNNABLE_NORMS)


def test_every_runnable_family_is_tested():
    assert set(MODELS) == set(runnable_families())


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_logits_match(pool, folder, layout):
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(folder), layout), expected_logits(folder), atol=1e-4)


@pytest.mark.parametrize(("layout", "options"), TRAINERS, ids=[str(layout) for layout, _ in TRAINERS])
@pytest.mark.slow_except(".*tp2 pp2")
def test_gradients_match(pool, folder, layout, options):
    model, sequences = AutoModelForCausalLM.from_pretrained(folder), [s for s in SEQUENCES if len(s) > 1]
    for tokens in map(torch.tensor, sequences):
        model(tokens[None]).logits[0, :-1].log_softmax(dim=1).gather(1, tokens[1:, None]).sum().backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm().item()
    expected = as_saved(model, lambda parameter: parameter.grad)
    expected |= {name: values[:, 0] for name, values in expected.items() if name.endswith("conv1d.weight")}
    for own_norm, pieces in probes.ask(
        pool, probes.gradients, probes.Checkpoint.of(folder), layout, options, sequences
    ):
        assert own_norm == pytest.approx(norm, rel=1e-4)
        for weight, box, values in pieces:
            np.testing.assert_allclose(values, expected[weight][box], atol=1e-4 * np.abs(expected[weight]).max() + 1e-7)


def test_bf16_is_as_close_to_fp32_as_that_of_transformers(pool, folder):
    exact = expected_logits(folder)
    error = np.abs(logits(pool, probes.Checkpoint.of(folder).in_bf16(), LAYOUTS[1]) - exact).mean()
    assert 0 < error < 1.5 * np.abs(expected_logits(folder, torch.bfloat16) - exact).mean()


@pytest.mark.parametrize("layout", LAYOUTS[1:], ids=str)
def test_saved_weights_load_unchanged(pool, folder, layout, tmp_path):
    parts = probes.ask(pool, probes.save, probes.Checkpoint.of(folder), layout, tmp_path)
    files = {weight: file for part in parts for weight, file in part.items()}
    complete_model(tmp_path, files, probes.Checkpoint.of(folder).source, load_tokenizer(folder), "fp32", step=1)
    saved, original = (AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (tmp_path, folder))
    torch.testing.assert_close(saved, original, rtol=0, atol=0)
    np.testing.assert_allclose(logits(pool, probes.Checkpoint.of(tmp_path), layout), expected_logits(folder), atol=1e-4)


@pytest.mark.parametrize("layout", [*WITH_EP, REVERSED_WITH_EP], ids=str)
def test_spread_experts_match_and_are_saved(pool, experts, layout, tmp_path):
    test_saved_weights_load_unchanged(pool, experts, layout, tmp_path)


@pytest.mark.parametrize(("layout", "options"), EP_TRAINERS, ids=[str(layout) for layout, _ in EP_TRAINERS])
@pytest.mark.slow_except("mixtral-.*tp2.*", "qwen3_next-.*cp4")
def test_gradients_of_spread_experts_match(pool, experts, layout, options):
    test_gradients_match(pool, experts, layout, options)
