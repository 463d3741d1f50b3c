"""Describes the older architectures of public benchmarks, which have layer norms and no gate in the MLP."""

from realplan.planner.models.family import Family

GPT2 = Family(
    "gpt2",
    synonyms={
        "n_layer": "num_hidden_layers",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_positions": "max_position_embeddings",
    },
    defaults={"gated_mlp": False, "tie_word_embeddings": True},
    own_keys=("n_ctx", "n_special", "reorder_and_upcast_attn"),
    qkv_bias=True,
    norms="layer",
    biased=True,
    learned_positions=True,
)

GPT_NEOX = Family(
    "gpt_neox",
    own_keys=("use_parallel_residual",),
    defaults={"gated_mlp": False},
    qkv_bias=True,
    norms="layer",
    biased=True,
)

MPT = Family(
    "mpt",
    synonyms={"n_layers": "num_hidden_layers", "d_model": "hidden_size", "n_heads": "num_attention_heads"},
    defaults={"gated_mlp": False, "tie_word_embeddings": True},
    own_keys=("attn_config", "ffn_config", "embedding_fraction", "norm_type"),
    norms="layer",
)
