"""Turns the keys of a language model's config into a shape."""

from typing import Any, Literal

from pydantic import BaseModel

from realplan.planner.io.section import Count, Positive
from realplan.planner.models.families import family_named
from realplan.planner.models.family import Family
from realplan.planner.models.parts import (
    Experts,
    FullHeads,
    Indexer,
    LatentAttention,
    Layers,
    Recurrence,
    Size,
    SizeOrZero,
)
from realplan.planner.models.shape import Shape

# The letters of a shape's `layer_pattern`, by what configs call each kind of layer.
_LETTERS = {"full_attention": "A", "linear_attention": "R", "mlp": "D", "moe": "E", "full": "A", "shared": "S"}
_LATENT_KEYS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


class UsualKeys(BaseModel):
    """Holds the keys that decide a shape in any family. transformers writes out all that a model uses."""

    model_type: str = "llama"
    num_hidden_layers: Layers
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


class ConfigKeys(UsualKeys):
    """Adds the keys that only some families have. In any other's config they were refused, unless they are off."""

    mlp_layer_types: list[str] | None = None
    full_attention_interval: SizeOrZero | None = None
    use_qk_norm: bool | None = None
    global_head_dim: SizeOrZero | None = None
    num_global_key_value_heads: SizeOrZero | None = None
    attention_k_eq_v: bool | None = None
    shared_expert_intermediate_size: SizeOrZero | None = None
    moe_latent_size: SizeOrZero | None = None
    enable_moe_block: bool | None = None
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_n_heads: SizeOrZero | None = None
    index_head_dim: SizeOrZero | None = None
    index_topk: SizeOrZero | None = None
    linear_num_key_heads: SizeOrZero | None = None
    linear_num_value_heads: SizeOrZero | None = None
    linear_key_head_dim: SizeOrZero | None = None
    linear_value_head_dim: SizeOrZero | None = None
    linear_conv_kernel_dim: SizeOrZero | None = None

    def shape(self) -> Shape:
        family = self._family
        if self.attention_bias and not (family.qkv_bias or family.has_key("attention_bias")):
            raise ValueError(f"{self.model_type} with attention_bias is not a known architecture")
        pattern = self._layer_pattern()
        experts, latent = self._experts(pattern), self._latent()
        has_dense_layers = "D" in pattern if family.single_part_layers else not experts or experts.dense_layers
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
            ffn=self._ffn() if has_dense_layers else 0,
            vocab=self.vocab_size,
            tied_embeddings=self._or_default("tie_word_embeddings", False),
            gated_mlp=self._or_default("gated_mlp", True),
            learned_positions=self.max_position_embeddings if family.learned_positions else None,
            sliding_window=window,
            full_attention_layers=full_layers if window and full_layers != usual_full_layers else None,
            experts=experts,
            latent=latent,
            indexer=self._indexer(),
            full_heads=self._full_heads(),
            recurrence=self._recurrence() if "R" in pattern else None,
            layer_pattern=None if pattern == "A" else pattern,
            has_qkv_bias=self._if_unusual("attention_bias", family.qkv_bias),
            has_qk_norm=self._if_unusual("use_qk_norm", family.qk_norm),
        )

    @property
    def _family(self) -> Family:
        return family_named(self.model_type)

    def _or_default(self, key: str, llamas: Any) -> Any:
        """Return the value of a key in which null means the same as leaving it out."""
        return self._family.defaults.get(key, llamas) if getattr(self, key) is None else getattr(self, key)

    def _if_unusual(self, key: str, usual: bool) -> bool | None:
        """Return a switch that the family's models may set either way, if this one's is not the usual."""
        return not usual if key in self._family.defaults and bool(getattr(self, key)) != usual else None

    def _layer_pattern(self) -> str:
        """Return a letter for each layer or, if they repeat, for each of the first period."""
        family, layers = self._family, self.num_hidden_layers
        if not (family.recurrent_mixer or self.indexer_types):
            return "A"
        key, names = ("indexer_types", self.indexer_types) if self.indexer_types else ("layer_types", self.layer_types)
        if names and len(names) < layers:
            raise ValueError(f"{key}: lists {len(names)} layers, but num_hidden_layers is {layers}")
        if names:
            letters = "".join(_LETTERS[name] for name in names[:layers])
        else:
            full_layers = family.full_attention_layers(layers, self.full_attention_interval)
            letters = "".join("A" if layer in full_layers else "R" for layer in range(layers))
        return next((letters[:end] for end in range(1, layers // 2 + 1) if letters[end:] == letters[:-end]), letters)

    def _window(self) -> int | None:
        # Whoever types a window and no `model_type` means it.
        policy = self._family.window if "model_type" in self.model_fields_set else "always"
        return self.sliding_window if policy == "always" or (policy == "opt_in" and self.use_sliding_window) else None

    def _full_attention_layers(self) -> tuple[int, ...]:
        family, layers = self._family, self.num_hidden_layers
        if family.reads_layer_types and self.layer_types:
            full = tuple(layer for layer, kind in enumerate(self.layer_types[:layers]) if kind == "full_attention")
        elif "max_window_layers" in family.defaults:
            full = tuple(range(min(self.max_window_layers or 0, layers)))
        else:
            full = family.full_attention_layers(layers, self.full_attention_interval)
        return (*full, layers - 1) if family.ends_in_full_attention and layers - 1 not in full else full

    def _ffn(self) -> int:
        if not self.intermediate_size and self._family.defaults.get("gated_mlp", True):
            raise ValueError("intermediate_size: is missing; add it")
        return self.intermediate_size or int(self.expansion_ratio * self.hidden_size)

    def _experts(self, pattern: str) -> Experts | None:
        family, count = self._family, self.num_experts or self.num_local_experts or self.n_routed_experts
        is_switched_off = family.has_key("enable_moe_block") and not self.enable_moe_block
        if is_switched_off or (family.single_part_layers and "E" not in pattern) or not (count or family.experts):
            return None
        if not count or not self.num_experts_per_tok:
            raise ValueError("a mixture of experts needs both num_experts and num_experts_per_tok")
        ffn = self.moe_intermediate_size or self._ffn()
        shared_ffn = self.shared_expert_intermediate_size
        return Experts(
            count=count,
            top_k=self.num_experts_per_tok,
            ffn=ffn,
            shared=1 if shared_ffn else self.n_shared_experts or 0,
            dense_layers=self._dense_layers(),
            shared_ffn=shared_ffn if shared_ffn and shared_ffn != ffn else None,
            latent=self.moe_latent_size or None,
        )

    def _dense_layers(self) -> int:
        kinds = self.mlp_layer_types or []
        return kinds.count("dense") if kinds and self._family.has_key("mlp_layer_types") else self.first_k_dense_replace

    def _recurrence(self) -> Recurrence:
        return Recurrence(
            key_heads=self._or_default("linear_num_key_heads", None),
            value_heads=self._or_default("linear_num_value_heads", None),
            key_dim=self._or_default("linear_key_head_dim", None),
            value_dim=self._or_default("linear_value_head_dim", None),
            conv_kernel=self._or_default("linear_conv_kernel_dim", None),
        )

    def _indexer(self) -> Indexer | None:
        if not self._family.sparse_attention:
            return None
        heads, head_dim, top_k = (self._or_default(f"index_{key}", None) for key in ("n_heads", "head_dim", "topk"))
        return Indexer(heads=heads, head_dim=head_dim, top_k=top_k)

    def _full_heads(self) -> FullHeads | None:
        if not self.global_head_dim:
            return None
        own_kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return FullHeads(
            kv_heads=own_kv_heads or self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.global_head_dim,
            keys_are_values=bool(self.attention_k_eq_v),
        )

    def _latent(self) -> LatentAttention | None:
        if not self._family.latent_attention:
            if keys := [key for key in _LATENT_KEYS if key in self.model_fields_set and getattr(self, key)]:
                raise ValueError(
                    f"{self.model_type} with {keys[0]} is not a known architecture; "
                    "for latent attention, set model_type: deepseek_v2 or deepseek_v3"
                )
            return None
        if self.q_lora_rank is None and self._family.sparse_attention:
            raise ValueError(f"{self.model_type} without q_lora_rank is not a known architecture")
        return LatentAttention(
            query_rank=self.q_lora_rank or 0,
            kv_rank=self.kv_lora_rank,
            rope_dim=self.qk_rope_head_dim,
            value_dim=self.v_head_dim,
        )
