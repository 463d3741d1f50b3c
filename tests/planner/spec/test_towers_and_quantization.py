"""What a config says beyond its language model's shape: its towers, and how its weights are stored."""

import json
import logging

import pytest

import realplan
from realplan.planner.models.hf_config import shape_of_config
from realplan.planner.models.quantization import Quantization
from realplan.planner.search.search import warn_of_limits
from tests.planner.spec import samples
from tests.planner.spec.samples import CONFIG, refusal, write
from tests.planner.spec.test_models import FAMILIES, parameters

VISION_MODELS = {
    "qwen2_5_vl": CONFIG,
    "qwen3_vl": FAMILIES["qwen3"],
    "qwen3_vl_moe": FAMILIES["qwen3_moe"],
    "qwen3_5": FAMILIES["qwen3_5_text"],
    "qwen3_5_moe": FAMILIES["qwen3_5_moe_text"],
    "glm4v_moe": FAMILIES["glm4_moe"] | {"use_qk_norm": False},
    "gemma3": FAMILIES["gemma3_text"],
    "gemma4": FAMILIES["gemma4_text"],
    "kimi_k25": FAMILIES["deepseek_v3"] | {"model_type": "kimi_k2"},
    "mistral3": FAMILIES["mistral"] | {"model_type": "mistral"},
}
VISION = {
    "model_type": "qwen3_vl",
    "text_config": CONFIG | {"max_position_embeddings": 777},
    "vision_config": {"depth": 2},
}


def actor(source):
    return realplan.load_job(samples.job(models={"actor": source})).models.actor


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_vision_model_has_the_parameters_of_its_language_model(tmp_path, name, is_tied):
    import torch
    import transformers

    text = VISION_MODELS[name] | {"tie_word_embeddings": is_tied}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config={}, tie_word_embeddings=is_tied)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        tensors = transformers.AutoModelForImageTextToText.from_config(config).named_parameters()
    language = sum(tensor.numel() for key, tensor in tensors if "language_model" in key or "lm_head" in key)

    model = actor(str(tmp_path))
    assert (parameters(model.shape), model.towers) == (language, ("vision",))
    assert actor(json.loads((tmp_path / "config.json").read_text())).shape == model.shape


def test_gemma_3_takes_what_its_vision_config_leaves_out_from_transformers():
    import transformers

    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    spelled_out = transformers.AutoConfig.for_model("gemma3", text_config=dict(text)).to_dict()
    shape = shape_of_config({"model_type": "gemma3", "text_config": text})
    assert shape == shape_of_config(spelled_out) == actor("google/gemma-3-4b-it").shape


def test_an_older_vision_config_has_the_language_keys_beside_the_tower():
    model = actor(CONFIG | {"model_type": "qwen2_5_vl", "architectures": ["X"], "vision_config": {"depth": 2}})
    assert (model.shape, model.towers) == (shape_of_config(CONFIG | {"model_type": "qwen2"}), ("vision",))


def test_a_vision_model_has_the_positions_of_its_language_model(tmp_path):
    assert actor(str(write(tmp_path / "config.json", json.dumps(VISION)))).positions.configured == 777


def test_a_vision_model_with_an_unknown_language_model_is_refused():
    assert "'llama4_text' is not known" in refusal(actor, {"text_config": CONFIG | {"model_type": "llama4_text"}})


@pytest.mark.parametrize(
    ("source", "has_tower"), [(VISION, True), ("Qwen/Qwen3.5-0.8B", True), ("gemma-3-1b", False), (CONFIG, False)]
)
def test_a_tower_is_remarked_on_by_a_search_and_by_a_stored_plan(tmp_path, caplog, source, has_tower):
    realplan.load_plan(samples.plan(job=samples.job(models={"actor": source}))).save(tmp_path / "plan.yaml")
    plan = realplan.load_plan(tmp_path / "plan.yaml")
    with caplog.at_level(logging.WARNING):
        warn_of_limits(plan.job, None)
    assert ("vision tower" in caplog.text) == ("vision tower" in " ".join(str(plan).split())) == has_tower


def weights(kind, bits, **more):
    return {"weights": {"type": kind, "num_bits": bits, **more}}


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (None, None),
        ({"quant_method": "fp8", "modules_to_not_convert": ["lm_head", "layers.0.self_attn.q_norm"]}, ("fp8", False)),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, ("mxfp4", True)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["layers.3.self_attn*"]}, ("nvfp4", True)),
        ({"quant_method": "awq", "bits": 4}, ("int4", False)),
        ({"quant_method": "gptq", "bits": 3}, ("other", False)),
        ({"config_groups": {"a": weights("float", 8)}}, ("fp8", False)),
        ({"config_groups": {"a": weights("float", 4, group_size=16)}}, ("nvfp4", False)),
        ({"config_groups": {"a": weights("int", 4)}, "ignore": ["re:.*self_attn.*"]}, ("int4", True)),
        ({"config_groups": {"a": weights("float", 8), "b": weights("int", 4)}}, ("other", False)),
        ({"config_groups": [1], "ignore": 3}, ("other", False)),
        ("bitsandbytes", ("other", False)),
    ],
    ids=str,
)
def test_quantization_is_read_from_either_level_and_leaves_the_shape_alone(scheme, expected):
    keys = {"quantization_config": scheme}
    for config in (CONFIG | keys, VISION | keys, VISION | {"text_config": CONFIG | keys}):
        model = actor(config)
        assert model.quantization == (expected and Quantization(format=expected[0], experts_only=expected[1]))
        assert model.shape.model_copy(update={"family": "llama", "head_dim": 8}) == shape_of_config(CONFIG)


def test_a_job_may_state_the_quantization_of_a_named_model():
    assert actor({"name": "qwen3-8b", "quantization": "fp8"}).quantization == Quantization(format="fp8")
    assert actor("qwen3-8b").quantization is None


def test_an_override_reaches_into_a_quantization_that_is_given_as_its_format():
    job = samples.job(models={"actor": {"name": "qwen3-8b", "quantization": "fp8"}})
    model = realplan.load_job(job, ["models.actor.quantization.in_blocks=true"]).models.actor
    assert model.quantization == Quantization(format="fp8", in_blocks=True)
