"""A config with layers that its `model_type` does not have is refused by the keys that give it away."""

import pytest

from realplan.planner.models.hf_config import shape_of_config
from tests.planner.spec.test_models import FAMILIES

DENSE = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96, "vocab_size": 99}
HYBRIDS = ["bamba", "falcon_h1", "gemma3n_text", "jamba", "lfm2", "llama4_text", "minimax", "qwen2_moe", "qwen3_next"]


@pytest.mark.parametrize(
    "keys",
    [
        {"hybrid_override_pattern": "M-M*"},
        {"full_attention_interval": 4},
        {"linear_num_value_heads": 32},
        {"ssm_state_size": 128},
        {"layer_types": ["linear_attention", "full_attention"] * 2},
        {"layer_types": ["sliding_attention", "full_attention"] * 2},
        {"mlp_layer_types": ["dense", "sparse"] * 2},
        {"shared_expert_intermediate_size": 512},
        {"attn_output_gate": True},
        {"index_topk": 2048},
    ],
    ids=str,
)
def test_one_key_is_enough_and_is_named(keys):
    with pytest.raises(ValueError, match=f"llama with {next(iter(keys))} is not a known architecture"):
        shape_of_config(DENSE | keys | {"model_type": "llama"})


def test_such_keys_change_nothing_where_they_are_off():
    off = {"attn_output_gate": False, "shared_expert_intermediate_size": 0, "layer_types": ["full_attention"] * 4}
    assert shape_of_config(DENSE | off) == shape_of_config(DENSE)


@pytest.mark.parametrize("name", HYBRIDS)
def test_transformers_own_hybrids_do_not_pass_as_qwen3(name):
    import transformers

    config = transformers.AutoConfig.for_model(name).to_dict()
    with pytest.raises(ValueError, match="which no qwen3 model has"):
        shape_of_config(config | {"model_type": "qwen3"})


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "nemotron_h", "gemma4_text", "gpt_oss"])
@pytest.mark.parametrize(
    "keys",
    [{"num_memory_slots": 16}, {"hc_count": 4}, {"ngram_table_size": 2**20}, {"use_head_wise_attn_gate": True}],
    ids=str,
)
def test_a_key_that_no_family_has_is_named_if_it_looks_architectural(family, keys):
    config = FAMILIES[family] | {"model_type": family}
    shape_of_config(config)
    with pytest.raises(ValueError, match=f"{family} with {next(iter(keys))} is not a known architecture"):
        shape_of_config(config | keys)


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("qwen3_5_text", {"ssm_state_size": 8}, "with ssm_state_size"),
        ("qwen3_5_text", {"attn_output_gate": False}, "with attn_output_gate False"),
        ("qwen3_5_text", {"layer_types": ["mlp"] * 6}, "layers of the kind 'mlp'"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 5}, "layer_types: lists 5 layers"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "4 recurrent key heads do not divide 6"),
        ("qwen3_moe", {"moe_latent_size": 8}, "with moe_latent_size"),
        ("llama", {"use_qk_norm": True}, "with use_qk_norm"),
        ("llama", {"kv_lora_rank": 8}, "with kv_lora_rank .* set model_type: deepseek"),
        ("llama", {"output_vocab_size": 8}, "with output_vocab_size"),
        ("qwen3_moe", {"router_hidden_size": 8}, "with router_hidden_size"),
        ("qwen3_moe", {"v_head_dim": 8}, "with v_head_dim"),
        ("deepseek_v3", {"index_topk": 8}, "with index_topk"),
        ("deepseek_v32", {"index_topk_freq": 4}, "with index_topk_freq"),
        ("deepseek_v32", {"mlp_layer_types": ["sparse", "dense"] * 3}, "dense layers among"),
        ("glm_moe_dsa", {"index_topk_pattern": "FSXFSS"}, "indexer_types.2"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "with use_bidirectional_attention"),
        ("gemma4_text", {"hidden_size_per_layer_input": 256}, "with hidden_size_per_layer_input 256"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "with num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config: only the heads"),
        ("gpt_oss", {"attention_bias": False}, "with attention_bias False"),
        ("minimax_m2", {"attn_type_list": [1, 0] * 3}, "with attn_type_list"),
        ("nemotron_h", {"hybrid_override_pattern": "MG*"}, "layers of the kind 'G'"),
        ("nemotron_h", {"hybrid_override_pattern": None}, "hybrid_override_pattern: is missing"),
        ("nemotron_h", {"mamba_num_heads": "many"}, "mamba_num_heads: expected a whole number"),
        ("nemotron_h", {"use_conv_bias": False}, "with use_conv_bias False"),
    ],
    ids=str,
)
def test_a_family_is_refused_what_only_others_have_and_what_contradicts_it(family, keys, expected):
    with pytest.raises(ValueError, match=expected):
        shape_of_config(FAMILIES[family] | keys | {"model_type": family})


# Published configs and fine-tuning tools have each of these.
LEFTOVERS = {
    "_attn_implementation_autoset": True,
    "attn_implementation": "sdpa",
    "use_flash_attention_2": True,
    "is_llama_config": True,
    "unsloth_fixed": True,
    "gradient_checkpointing": True,
    "rope_interleaved": True,
    "attention_probs_dropout_prob": 0.1,
    "max_sequence_length": 2048,
    "num_logits_to_keep": 1,
    "ep_size": 1,
    "num_beams": 4,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 3,
    "num_nextn_predict_layers": 1,
    "dual_chunk_attention_config": {"chunk_size": 8},
    "original_max_position_embeddings": 4096,
    "use_mrope": True,
    "mm_hidden_size": 1024,
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "use_qk_norm": True,
}


def test_keys_that_change_no_size_are_let_through():
    config = DENSE | {"model_type": "qwen3"}
    assert shape_of_config(config | LEFTOVERS) == shape_of_config(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_that_transformers_writes_for_a_family_is_understood(family):
    import transformers

    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    assert shape_of_config(config.to_dict()) == shape_of_config(config.to_diff_dict())
