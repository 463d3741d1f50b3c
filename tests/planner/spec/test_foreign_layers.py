"""A config whose `model_type` was edited to a known one is refused by the keys that give it away."""

import pytest

from realplan.planner.models.hf_config import shape_of_config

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
