"""Describes Gemma 2 and 3, which norm each half of a layer twice, and give most layers a window."""

from realplan.planner.models.family import Family

_DEFAULTS = {"head_dim": 256, "tie_word_embeddings": True}

GEMMA2 = Family(
    "gemma2",
    defaults=_DEFAULTS,
    own_keys=("sliding_window_size",),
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
            "sliding_window": 4096,
            "max_position_embeddings": 131072,
        }
    },
    synonyms={"sliding_window_pattern": "full_attention_interval"},
    defaults=_DEFAULTS,
    qk_norm=True,
    window="always",
    full_attention_every=6,
    reads_layer_types=True,
    norms="rms_sandwich",
    states_scaled_positions=True,
)
