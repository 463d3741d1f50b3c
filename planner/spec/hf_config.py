"""Reading a shape from a Hugging Face `config.json`: inline, on disk or on the hub."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from realplan.planner.spec.errors import InputError
from realplan.planner.spec.files import read_json_object
from realplan.planner.spec.sections import Count, Positive, describe_error
from realplan.planner.spec.shape import Experts, Family, LatentAttention, Shape, Size, SizeOrZero

MAX_CONFIG_MIB = 4

_PLAIN_MLP_FAMILIES = ("gpt2", "gpt_neox", "mpt")
_TIED_FAMILIES = ("gemma2", "gemma3_text", "gpt2", "mpt")
# What GPT-2's and MPT's configs call the usual keys.
_SYNONYMS = {
    "n_layer": "num_hidden_layers", "n_embd": "hidden_size", "n_head": "num_attention_heads",
    "n_layers": "num_hidden_layers", "d_model": "hidden_size", "n_heads": "num_attention_heads",
    "n_inner": "intermediate_size", "n_positions": "max_position_embeddings",
}


class _Config(BaseModel):
    """The keys that decide a shape. Those left out have the defaults of transformers."""

    model_type: Family = "llama"
    num_hidden_layers: Size
    hidden_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    intermediate_size: Size | None = None
    expansion_ratio: Positive = 4
    gated_mlp: bool | None = None
    max_position_embeddings: Count = 1024
    vocab_size: Size
    tie_word_embeddings: bool | None = None
    sliding_window: Size | None = None
    use_sliding_window: bool | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    num_experts: Size | None = None
    num_local_experts: Size | None = None
    n_routed_experts: Size | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    n_shared_experts: SizeOrZero | None = None
    first_k_dense_replace: SizeOrZero = 0
    q_lora_rank: Size = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128

    def shape(self) -> Shape:
        if self.mlp_bias or (self.attention_bias and self.model_type not in ("qwen2", "gpt_neox")):
            raise ValueError(f"{self.model_type} with attention_bias or mlp_bias is not a known architecture")
        experts, latent = self._experts(), self._latent()
        gemma = self.model_type.startswith("gemma")
        usual_head_dim = 256 if gemma else 128 if self.model_type == "qwen3" else None
        head_dim = self.head_dim or usual_head_dim or self.hidden_size // self.num_attention_heads
        ignores_window = self.model_type == "llama" and "model_type" in self.model_fields_set
        windowed = self.use_sliding_window if self.model_type.startswith("qwen") else not ignores_window
        gated = self.model_type not in _PLAIN_MLP_FAMILIES if self.gated_mlp is None else self.gated_mlp
        tied = self.model_type in _TIED_FAMILIES if self.tie_word_embeddings is None else self.tie_word_embeddings
        return Shape(
            family=self.model_type,
            layers=self.num_hidden_layers,
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.qk_nope_head_dim + self.qk_rope_head_dim if latent else head_dim,
            ffn=0 if experts and not experts.dense_layers else self._ffn(),
            vocab=self.vocab_size,
            tied_embeddings=tied,
            gated_mlp=gated,
            learned_positions=self.max_position_embeddings if self.model_type == "gpt2" else None,
            sliding_window=self.sliding_window if windowed else None,
            experts=experts,
            latent=latent,
        )

    def _ffn(self) -> int:
        if not self.intermediate_size and self.model_type not in _PLAIN_MLP_FAMILIES:
            raise ValueError("intermediate_size: is missing; add it")
        return self.intermediate_size or int(self.expansion_ratio * self.hidden_size)

    def _experts(self) -> Experts | None:
        count = self.num_experts or self.num_local_experts or self.n_routed_experts
        if not count and self.model_type not in ("mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3"):
            return None
        if not count or not self.num_experts_per_tok:
            raise ValueError("a mixture of experts needs both num_experts and num_experts_per_tok")
        return Experts(
            count=count,
            top_k=self.num_experts_per_tok,
            ffn=self.moe_intermediate_size or self._ffn(),
            shared=self.n_shared_experts or 0,
            dense_layers=self.first_k_dense_replace,
        )

    def _latent(self) -> LatentAttention | None:
        if not self.model_type.startswith("deepseek"):
            if "kv_lora_rank" in self.model_fields_set:
                raise ValueError("kv_lora_rank means latent attention; add model_type: deepseek_v2 or deepseek_v3")
            return None
        return LatentAttention(
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
        )


def shape_of_config(config: Mapping[str, Any]) -> Shape:
    """Raises ValueError, which the caller places in its own file and key."""
    family = config.get("model_type", "llama")
    if family not in get_args(Family):
        raise ValueError(f"the architecture '{family}' is not known; the known ones are {', '.join(get_args(Family))}")
    try:
        return _Config.model_validate({_SYNONYMS.get(key, key): value for key, value in config.items()}).shape()
    except ValidationError as error:
        raise ValueError(describe_error(error)) from None


def shape_of_inline_keys(keys: Mapping[str, Any]) -> Shape:
    """A config holds many keys that do not matter here, so only near misses of those that do are refused."""
    for key in keys:
        nearest = difflib.get_close_matches(str(key), list(_Config.model_fields), n=1, cutoff=0.85)
        if nearest and nearest[0] not in keys and key not in _SYNONYMS:
            raise ValueError(f"unknown key '{key}'; did you mean '{nearest[0]}'?")
    return shape_of_config(keys)


def read_config(path: Path) -> dict[str, Any]:
    """`path` is a config file, or the folder that holds one."""
    return read_json_object(path / "config.json" if path.is_dir() else path, MAX_CONFIG_MIB)


def shape_on_disk(path: Path) -> Shape:
    try:
        return shape_of_config(read_config(path))
    except InputError as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def shape_on_hub(repository: str) -> Shape:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(repository, "config.json")
    except Exception as error:  # The client raises its own errors, its transport's, and OSError.
        raise ValueError(
            f"'{repository}' is no folder and no built-in model, and the hub did not give its config.json "
            f"({type(error).__name__}); check the name, log in if the model is gated, or name a local folder"
        ) from None
    return shape_on_disk(Path(path))
