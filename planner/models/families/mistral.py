"""Describes Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from realplan.planner.models.family import ExpertLayers, Family

MISTRAL = Family(
    "mistral",
    defaults={"sliding_window": 4096},
    window="always",
    reads_layer_types=True,
    vllm_model="MistralForCausalLM",
)

MIXTRAL = Family(
    "mixtral",
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    window="always",
    experts=ExpertLayers("block_sparse_moe", ("w1", "w3", "w2"), always_normalises=True),
    vllm_model="MixtralForCausalLM",
)
