"""Describes Gemma 2 and 3, which norm each half of a layer twice, and give most layers a window."""

from realplan.planner.models.family import Family

_DEFAULTS = {"head_dim": 256, "tie_word_embeddings": True}

GEMMA2 = Family(
    "gemma2", defaults=_DEFAULTS, window="always", full_attention_every=2, reads_layer_types=True, norms="rms_sandwich"
)

GEMMA3 = Family(
    "gemma3_text",
    defaults=_DEFAULTS,
    qk_norm=True,
    window="always",
    full_attention_every=6,
    reads_layer_types=True,
    norms="rms_sandwich",
    states_scaled_positions=True,
)
