"""Reads a shape from a Hugging Face `config.json`: inline, on disk or on the hub."""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, ValidationError

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.files import read_json_object
from realplan.planner.io.section import Count, Positive, describe_error
from realplan.planner.models.families import FAMILIES, family_named
from realplan.planner.models.family import Family
from realplan.planner.models.foreign_keys import refuse_foreign_layers
from realplan.planner.models.shape import Experts, LatentAttention, Shape, Size, SizeOrZero

MAX_CONFIG_MIB = 4

# Keys that a person types need not come with a `model_type`, so every family's names are understood.
_SYNONYMS = {synonym: key for family in FAMILIES.values() for synonym, key in family.synonyms.items()}
# Keys that change a model in ways that a shape cannot hold, each with the value that changes nothing.
_UNMODELLED = {
    "mlp_bias": False,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
    "moe_layer_freq": 1,
    "no_bias": True,
    "add_cross_attention": False,
}
# The usual keys of a config that leave its shape alone.
_HARMLESS = re.compile(
    r".*(_token_id|_eps|_epsilon|dropout|_pdrop|dtype)|(rope|rotary|router|output)_.*|"
    r"hidden_act.*|initializer_range|use_cache|pretraining_tp|norm_topk_prob|num_labels"
)


class _Config(BaseModel):
    """Holds the keys that decide a shape. transformers writes out all that a model uses."""

    model_type: str = "llama"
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
    max_window_layers: SizeOrZero | None = None
    layer_types: list[str] | None = None
    attention_bias: bool = False
    num_experts: Size | None = None
    num_local_experts: Size | None = None
    n_routed_experts: Size | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    n_shared_experts: SizeOrZero | None = None
    first_k_dense_replace: SizeOrZero = 0
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128

    def shape(self) -> Shape:
        family = self._family
        if self.attention_bias and not family.qkv_bias:
            raise ValueError(f"{self.model_type} with attention_bias is not a known architecture")
        experts, latent = self._experts(), self._latent()
        head_dim = self._or_default("head_dim", self.hidden_size // self.num_attention_heads)
        full_layers, usual_full_layers = (
            self._full_attention_layers(),
            family.full_attention_layers(self.num_hidden_layers),
        )
        window = self._window() if len(full_layers) < self.num_hidden_layers else None
        return Shape(
            family=self.model_type,
            layers=self.num_hidden_layers,
            hidden=self.hidden_size,
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.qk_nope_head_dim + self.qk_rope_head_dim if latent else head_dim,
            ffn=0 if experts and not experts.dense_layers else self._ffn(),
            vocab=self.vocab_size,
            tied_embeddings=self._or_default("tie_word_embeddings", False),
            gated_mlp=self._or_default("gated_mlp", True),
            learned_positions=self.max_position_embeddings if family.learned_positions else None,
            sliding_window=window,
            full_attention_layers=full_layers if window and full_layers != usual_full_layers else None,
            experts=experts,
            latent=latent,
        )

    @property
    def _family(self) -> Family:
        return FAMILIES[self.model_type]

    def _or_default(self, key: str, llamas: Any) -> Any:
        """Return the value of a key in which null means the same as leaving it out."""
        return self._family.defaults.get(key, llamas) if getattr(self, key) is None else getattr(self, key)

    def _window(self) -> int | None:
        # Whoever types a window and no `model_type` means it.
        policy = self._family.window if "model_type" in self.model_fields_set else "always"
        return self.sliding_window if policy == "always" or (policy == "opt_in" and self.use_sliding_window) else None

    def _full_attention_layers(self) -> tuple[int, ...]:
        family, layers = self._family, self.num_hidden_layers
        if family.reads_layer_types and self.layer_types:
            return tuple(layer for layer, kind in enumerate(self.layer_types[:layers]) if kind == "full_attention")
        if "max_window_layers" in family.defaults:
            return tuple(range(min(self.max_window_layers or 0, layers)))
        return family.full_attention_layers(layers)

    def _ffn(self) -> int:
        if not self.intermediate_size and self._family.defaults.get("gated_mlp", True):
            raise ValueError("intermediate_size: is missing; add it")
        return self.intermediate_size or int(self.expansion_ratio * self.hidden_size)

    def _experts(self) -> Experts | None:
        count = self.num_experts or self.num_local_experts or self.n_routed_experts
        if not count and not self._family.experts:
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
        if not self._family.latent_attention:
            if "kv_lora_rank" in self.model_fields_set:
                raise ValueError("kv_lora_rank means latent attention; add model_type: deepseek_v2 or deepseek_v3")
            return None
        if self.q_lora_rank is None:
            raise ValueError(f"{self.model_type} without q_lora_rank is not a known architecture")
        return LatentAttention(
            query_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
        )


def shape_of_config(config: Mapping[str, Any]) -> Shape:
    """Return a config's shape, or raise a ValueError that the caller places in its own file and key."""
    family = family_named(config.get("model_type", "llama"))
    refuse_foreign_layers(config, family)
    for key, neutral in _UNMODELLED.items():
        if config.get(key) not in (None, neutral):
            raise ValueError(f"{family.name} with {key} {config[key]!r:.40} is not a known architecture")
    try:
        keys = {_SYNONYMS.get(key, key): value for key, value in config.items()}
        return _Config.model_validate({**family.defaults, **keys}).shape()
    except ValidationError as error:
        raise ValueError(describe_error(error)) from None


def shape_of_inline_keys(keys: Mapping[str, Any]) -> Shape:
    """Return the shape that a job gives inline.

    A whole config, pasted, may hold any key. Among keys that a person typed, an unknown one is a mistake.
    """
    is_pasted = "transformers_version" in keys or "architectures" in keys
    for key in () if is_pasted else keys:
        if key not in (*_Config.model_fields, *_SYNONYMS, *_UNMODELLED) and not _HARMLESS.fullmatch(str(key)):
            raise ValueError(f"unknown key '{key}'; {suggest(str(key), _Config.model_fields)}")
    return shape_of_config(keys)


def read_config(path: Path) -> dict[str, Any]:
    """Read a config file, or the one in a folder."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises on a long name)
    return read_json_object(path / "config.json" if is_folder else path, MAX_CONFIG_MIB)


def shape_on_disk(path: Path) -> Shape:
    try:
        return shape_of_config(read_config(path))
    except InputError as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def downloaded_config(repository: str) -> Path | None:
    """Return the config that `shape_on_hub` left in the hub's cache. This never asks the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, "config.json")
    except ValueError:  # It is no hub id.
        return None
    return Path(path) if isinstance(path, str) else None


def shape_on_hub(repository: str) -> Shape:
    with ExitStack() as cleanup:
        try:
            path = _download_config(repository, cleanup)
        except Exception as error:  # The client raises its own errors, its transport's, and OSError.
            raise ValueError(
                f"'{repository}' is no folder and no built-in model, and the hub did not give its config.json "
                f"({type(error).__name__}); check the name, log in if the model is gated, or name a local folder"
            ) from None
        return shape_on_disk(Path(path))


def _download_config(repository: str, cleanup: ExitStack) -> str:
    """Download into the hub's cache or, if that cannot be written, into a temporary folder."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "config.json")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
    return hf_hub_download(repository, "config.json", cache_dir=cleanup.enter_context(TemporaryDirectory()))
