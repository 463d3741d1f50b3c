import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

import realplan
from realplan import load_job
from realplan.planner.models import families
from realplan.planner.models.catalog import SHAPES, built_in_shape
from realplan.planner.models.family import Family
from realplan.planner.models.hf_config import shape_of_config
from realplan.planner.models.shape import runnable_families
from realplan.planner.program.sharding.shard_map import stage_parameters
from tests.planner.spec import samples
from tests.planner.spec.samples import CONFIG, refusal, write

LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 4, "v_head_dim": 10}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
ALTERNATING = ["full_attention", "sliding_attention"] * 3
DEEPSEEK = {**CONFIG, **LATENT, **EXPERTS, "num_key_value_heads": 8, "n_routed_experts": 8, "n_shared_experts": 2}
DEEPSEEK |= {"n_group": 1, "topk_group": 1}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
QWEN_HYBRID_MOE = {**CONFIG, **LINEAR, **EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 24}
INDEXER = {"index_n_heads": 3, "index_head_dim": 14, "index_topk": 5}
MAMBA = {"mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 4}
NEMOTRON = {
    **CONFIG,
    **MAMBA,
    **EXPERTS,
    "hybrid_override_pattern": "ME*-ME",
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 24,
}
GEMMA4 = {
    **CONFIG,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
}
FAMILIES = {
    "qwen3_5_text": {**CONFIG, **LINEAR, "head_dim": 16},
    "qwen3_5_moe_text": {**QWEN_HYBRID_MOE, "head_dim": 16},
    "qwen3_next": {**QWEN_HYBRID_MOE, "head_dim": 16, "full_attention_interval": 3},
    "glm4_moe": {**CONFIG, **EXPERTS, "n_routed_experts": 8, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v32": {**DEEPSEEK, **INDEXER},
    "llama": {**CONFIG, "tie_word_embeddings": True},
    "mistral": {**CONFIG, "head_dim": 12},
    "mixtral": {**CONFIG, "num_local_experts": 4},
    "qwen2": CONFIG,
    "qwen3": {**CONFIG, "head_dim": 16},
    "qwen3_moe": {**CONFIG, **EXPERTS, "num_experts": 8},
    "gemma2": {**CONFIG, "head_dim": 16},
    "gemma3_text": {**CONFIG, "head_dim": 16},
    "deepseek_v2": {**DEEPSEEK, "first_k_dense_replace": 1},
    "deepseek_v3": {**DEEPSEEK, "first_k_dense_replace": 2},
    "glm4_moe_lite": DEEPSEEK,
    "glm_moe_dsa": {**DEEPSEEK, **INDEXER, "index_topk_freq": 2},
    "gpt_oss": {**CONFIG, "num_local_experts": 8},
    "minimax_m2": {**CONFIG, "num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    "nemotron_h": NEMOTRON,
    "gemma4_text": {
        **GEMMA4,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 40,
    },
    "gpt2": {"n_layer": 3, "n_embd": 48, "n_head": 4, "n_positions": 77},
    "gpt_neox": {key: value for key, value in CONFIG.items() if key != "num_key_value_heads"},
    "mpt": {"n_layers": 3, "d_model": 48, "n_heads": 4},
}


def parameters(shape):
    return stage_parameters(shape, range(shape.layers), 1)


def actor(source):
    return load_job(samples.job(models={"actor": source})).shapes["actor"]


def parameters_in_transformers(config, kind):
    import torch

    with torch.device("meta"):
        model = kind.from_config(config)
    return sum(tensor.numel() for tensor in model.parameters())


def parameters_with_a_score(config):
    import transformers

    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return parameters_in_transformers(config, transformers.AutoModelForSequenceClassification)
    return parameters_in_transformers(config, transformers.AutoModel) + config.hidden_size


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_has_as_many_parameters_as_in_transformers(tmp_path, family):
    import transformers

    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], num_labels=1)
    config.save_pretrained(tmp_path)
    shape = actor(str(tmp_path))
    assert parameters(shape) == parameters_in_transformers(config, transformers.AutoModelForCausalLM)
    assert parameters(shape.with_scalar_head()) == parameters_with_a_score(config)
    assert actor(json.loads((tmp_path / "config.json").read_text())) == shape


VARIANTS = [
    ("deepseek_v3", {"q_lora_rank": None}),
    ("nemotron_h", {"hybrid_override_pattern": "M-M*-"}),
    ("nemotron_h", {"moe_latent_size": 16}),
    ("gemma4_text", {"enable_moe_block": False, "num_hidden_layers": 8}),
    ("gemma4_text", {"attention_k_eq_v": False}),
    ("gemma4_text", {"attention_k_eq_v": False, "global_head_dim": 16}),
    ("gemma3_text", {"sliding_window": 4, "sliding_window_pattern": 2}),
    ("glm4_moe", {"attention_bias": False, "use_qk_norm": False, "n_shared_experts": 2}),
    ("glm4_moe_lite", {"mlp_layer_types": ["dense"] * 2 + ["sparse"] * 4}),
    ("glm_moe_dsa", {"index_topk_pattern": "FSSFFS"}),
    ("qwen3_5_text", {"layer_types": ["full_attention"] + ["linear_attention"] * 5}),
]


@pytest.mark.parametrize(("family", "keys"), VARIANTS, ids=str)
def test_a_variant_is_the_same_as_given_and_as_transformers_writes_it(tmp_path, family, keys):
    import transformers

    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | keys)
    config.save_pretrained(tmp_path)
    assert parameters(actor(str(tmp_path))) == parameters_in_transformers(config, transformers.AutoModelForCausalLM)
    given, written = shape_of_config(FAMILIES[family] | keys | {"model_type": family}), actor(str(tmp_path))
    assert (given.layer_kinds, parameters(given)) == (written.layer_kinds, parameters(written))


# Jobs already give these families as typed keys, in which a size that is left out follows from the others.
DERIVED_SIZES = ("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma2", "gemma3_text")
DERIVED_SIZES += ("deepseek_v2", "deepseek_v3", "gpt_neox", "mpt")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in DERIVED_SIZES])
def test_a_key_that_is_left_out_is_asked_for_or_means_what_it_does_in_transformers(family):
    import transformers

    compared = 0
    for left_out in FAMILIES[family]:
        keys = {"vocab_size": 99} | {key: value for key, value in FAMILIES[family].items() if key != left_out}
        try:
            shape = shape_of_config(keys | {"model_type": family})
            spelled_out = shape_of_config(transformers.AutoConfig.for_model(family, **keys).to_dict())
        except ValueError:
            continue
        assert (shape.layer_kinds, parameters(shape)) == (spelled_out.layer_kinds, parameters(spelled_out)), left_out
        compared += 1
    assert compared


def sizes(source, **changes):
    job = samples.job(models={"actor": source}, cluster={"device": "h100", "devices_per_node": 1}, **changes)
    return realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}}).predict().to_dict()["models"]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_prediction_counts_the_parameters_that_transformers_has_and_routes_to(tmp_path, family):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], num_labels=1)
    config.save_pretrained(tmp_path)
    whole = parameters_in_transformers(config, transformers.AutoModelForCausalLM)
    scoring = parameters_with_a_score(config)
    with torch.device("meta"):
        tensors = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    routed = sum(tensor.numel() for name, tensor in tensors if ".experts." in name)
    experts = 4 if family == "mixtral" else 8
    top_k = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", 0)
    unused = routed * (experts - top_k) // experts

    counts = {
        role: (size["parameters"], size["active_parameters"], size["trained_parameters"])
        for role, size in sizes(str(tmp_path)).items()
    }
    assert counts == {
        "actor": (whole, whole - unused, whole),
        "reference": (whole, whole - unused, 0),
        "critic": (scoring, scoring - unused, scoring),
        "reward": (scoring, scoring - unused, 0),
    }


def tensors_in(value):
    import torch

    if isinstance(value, dict):
        return [tensor for part in value.values() for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) and value.is_floating_point() else []


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_prediction_counts_the_cache_and_state_that_transformers_fills(tmp_path, family):
    import torch
    import transformers

    window = 4
    keys = {"sliding_window": window} if family.startswith(("mistral", "gemma", "gpt_oss")) else {}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family], **keys)
    config.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def held_bytes(tokens):
        layers = model(torch.ones(1, tokens, dtype=torch.long), use_cache=True).past_key_values.layers
        # Between steps transformers keeps one token less than the window, and in a step the whole of it.
        newest = [layer.keys[:, :, -1:] for layer in layers if getattr(layer, "is_sliding", False)] * 2
        return sum(tensor.nbytes for layer in layers for tensor in tensors_in(vars(layer))) + sum(
            t.nbytes for t in newest
        )

    short, long = held_bytes(9), held_bytes(10)
    size = sizes(str(tmp_path))["actor"]
    assert size["kv_bytes_per_token"] == long - short
    assert size["state_bytes_per_sequence"] == short - 9 * (long - short)


def test_deepseek_v3_has_its_published_active_parameters_and_latent_cache():
    size = sizes("deepseek_v3")["actor"]
    assert size["active_parameters"] == pytest.approx(37e9, rel=0.02)
    assert size["kv_bytes_per_token"] == 61 * (512 + 64) * 2


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("meta-llama/Llama-2-7b-chat-hf", 6_738_415_616),
        ("meta-llama/Meta-Llama-3-70B-Instruct", 70_553_706_496),
        ("LLAMA-3.1-405B", 405_853_388_800),
        ("Qwen/Qwen2.5-0.5B-Instruct", 494_032_768),
        ("Qwen3-30B-A3B-Base", 30_532_122_624),
        ("mistralai/Mixtral-8x7B-Instruct-v0.1", 46_702_792_704),
        ("google/gemma-2-9b-it", 9_241_705_984),
        ("Qwen/Qwen3.5-35B-A3B", 34_660_610_688),
        ("deepseek_v3", 671_026_419_200 - 58 * 256),  # Less the routers' biases, which are no parameters.
    ],
)
def test_a_built_in_name_has_the_published_count(name, published):
    assert parameters(actor(name)) == published


def test_every_built_in_name_finds_itself_and_a_different_model_finds_nothing():
    assert all(built_in_shape(name) is shape for name, shape in SHAPES.items())
    assert not any(map(built_in_shape, ["Qwen/Qwen2.5-Math-7B", "Mistral-7B-v0.3", "Qwen3-8B-FP8"]))


def test_a_folder_a_config_file_and_a_hub_id_give_one_shape(tmp_path, monkeypatch):
    path = write(tmp_path / "model/config.json", json.dumps(CONFIG))
    hub = {("someone/model", "config.json"): str(path)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *key: hub[key])
    assert actor(str(path)) == actor(str(path.parent)) == actor("someone/model") == actor(CONFIG)
    assert "the hub did not give its config.json" in refusal(actor, "someone/else")


def test_a_folder_wins_over_a_built_in_name(tmp_path):
    write(tmp_path / "qwen3-0.6b/config.json", json.dumps(CONFIG))
    assert load_job(write(tmp_path / "job.yaml", samples.job())).shapes["actor"].layers == 6


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "mistral"}, [4096] * 6),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 6),
        ({"model_type": "llama", "sliding_window": 64}, [None] * 6),
        ({"model_type": "qwen2", "sliding_window": 64, "max_window_layers": 0}, [None] * 6),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 4}, [None] * 4 + [4096] * 2),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 6}, [None] * 6),
        ({"model_type": "qwen3", "use_sliding_window": True, "layer_types": ALTERNATING}, [None, 4096] * 3),
        ({"model_type": "gemma3_text", "sliding_window": 64}, [64] * 5 + [None]),
        ({"model_type": "gemma2", "sliding_window": 64, "layer_types": ALTERNATING}, [None, 64] * 3),
    ],
)
def test_a_layer_has_a_window_only_where_transformers_gives_it_one(keys, windows):
    import transformers

    shape = shape_of_config(CONFIG | keys)
    assert [shape.sliding_window if kind.mixer == "windowed" else None for kind in shape.layer_kinds] == windows
    if kinds := getattr(transformers.AutoConfig.for_model(**CONFIG | keys), "layer_types", None):
        assert [kind == "sliding_attention" for kind in kinds] == list(map(bool, windows))


def test_typed_keys_may_include_those_that_leave_the_shape_alone():
    assert actor({**CONFIG, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "eos_token_id": 2}) == actor(CONFIG)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("llama3-8b", "did you mean 'llama-3-8b'?"),
        ("./absent", "absent: no such file"),
        ({**CONFIG, "num_kv_heads": 4}, "unknown key 'num_kv_heads'; did you mean 'num_key_value_heads'?"),
        ({**CONFIG, "tied_embeddings": True}, "did you mean 'tie_word_embeddings'?"),
        ({**CONFIG, "vocab_size": None}, "vocab_size: expected a whole number"),
        ({**CONFIG, "intermediate_size": None}, "intermediate_size: is missing"),
        ({**CONFIG, "num_key_value_heads": 3}, "3 KV heads do not divide 8 attention heads"),
        ({**CONFIG, "num_hidden_layers": 10**6}, "512"),
        ({**CONFIG, "model_type": "mamba"}, "'mamba' is not known"),
        ({**CONFIG, "attention_bias": True}, "attention_bias is not a known architecture"),
        ({**CONFIG, "mlp_bias": True}, "mlp_bias"),
        ({**CONFIG, "model_type": "mixtral"}, "needs both num_experts and num_experts_per_tok"),
        ({**FAMILIES["qwen3_moe"], "model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({**DEEPSEEK, "model_type": "deepseek_v32", "q_lora_rank": None}, "without q_lora_rank"),
    ],
)
def test_a_model_that_cannot_be_planned_is_refused(source, expected):
    message = refusal(actor, source)
    assert message.startswith("job: models.actor: ")
    assert expected in message


NEW_FAMILY = """
from realplan.planner.models import families
from realplan.planner.models.family import Family

NEW = Family("new", synonyms={"depth": "num_hidden_layers"}, qk_norm=True, qkv_bias=True)
"""
USE_OF_IT = """
import json, sys, realplan
from realplan.planner.models.shape import runnable_families

plan = realplan.load_plan(json.loads(sys.argv[1]))
print(plan.job.shapes["actor"].layers, plan.predict().fits, "new" in runnable_families())
"""


def test_a_new_family_of_known_layer_kinds_is_one_file(tmp_path):
    shutil.copytree(Path(realplan.__file__).parent, tmp_path / "realplan", ignore=shutil.ignore_patterns("__pycache__"))
    write(tmp_path / "realplan/planner/models/families/new.py", NEW_FAMILY)
    config = {key: value for key, value in CONFIG.items() if key != "num_hidden_layers"}
    job = samples.job(models={"actor": config | {"model_type": "new", "depth": 5}})
    command = [sys.executable, "-c", USE_OF_IT, json.dumps({"job": job, "calls": {"default": {"devices": 0}}})]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).split() == ["5", "True", "True"]


@pytest.mark.parametrize("trait", [{"biased": True}, {"learned_positions": True}])
def test_a_family_with_tensors_that_the_runtime_lacks_does_not_run(monkeypatch, trait):
    monkeypatch.setitem(families.FAMILIES, "new", Family("new", **trait))
    assert not SHAPES["llama-3-8b"].model_copy(update={"family": "new"}).runnable
    assert "new" not in runnable_families()
