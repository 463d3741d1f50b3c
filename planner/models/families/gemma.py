"""Describes Gemma 2 and 3, which norm each half of a layer twice, and give most layers a window."""

from realplan.planner.models.family import Family

_DEFAULTS = {"head_dim": 256, "tie_word_embeddings": True}
# The layers with a window have a RoPE of their own.
_GEMMA3_NUMERICS = {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "pad_token_id": 0}

GEMMA2 = Family(
    "gemma2",
    defaults=_DEFAULTS,
    own_keys=("sliding_window_size",),
    caps_logits=True,
    window="always",
    full_attention_every=2,
    reads_layer_types=True,
    norms="rms_sandwich",
)

GEMMA3 = Family(
    "gemma3_text",
    # The published vision configs state only what differs from these.
    wrappers={
        "gemma3": {
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "max_position_embeddings": 131072,
        }
    },
    synonyms={"sliding_window_pattern": "full_attention_interval"},
    defaults=_DEFAULTS | _GEMMA3_NUMERICS | {"sliding_window": 4096},
    vllm_model="Gemma3ForCausalLM",
    qk_norm=True,
    window="always",
    full_attention_every=6,
    reads_layer_types=True,
    norms="rms_sandwich",
    zero_centred_norms=True,
    activation=("hidden_activation", "gelu_pytorch_tanh"),
    scales_embeddings=True,
    states_scaled_positions=True,
)
