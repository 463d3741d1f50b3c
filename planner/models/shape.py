"""Holds the dimensions of a transformer, which are all that the planner knows about a model."""

from functools import lru_cache
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from realplan.planner.io.section import Integer, Section
from realplan.planner.models.families import FAMILIES, family_named
from realplan.planner.models.family import Family
from realplan.planner.models.layer_kinds import LayerKind, Mixer, Mlp

MAX_LAYERS = 512
# Vocabularies are rounded up for fast GEMMs, by no more than this. Qwen2.5's sizes differ by 128 for one tokenizer.
USUAL_PADDING_ROWS = 1024
# Stored files may have other values for these than their model's config gives. A run takes the config's.
WINDOW_KEYS = ("sliding_window", "full_attention_layers")

Size = Annotated[Integer, Field(ge=1, le=2**22)]
SizeOrZero = Annotated[Integer, Field(ge=0, le=2**22)]


class LatentAttention(Section):
    """Describes DeepSeek's attention, which caches one compressed vector a token."""

    query_rank: Size
    kv_rank: Size
    rope_dim: Size
    value_dim: Size


class Experts(Section):
    count: Size
    top_k: Size
    ffn: Size
    shared: SizeOrZero = 0
    dense_layers: SizeOrZero = 0


class Shape(Section):
    family: Annotated[str, AfterValidator(lambda name: family_named(name).name)]
    layers: Annotated[Integer, Field(ge=1, le=MAX_LAYERS)]
    hidden: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    ffn: SizeOrZero
    vocab: Size
    tied_embeddings: bool = False
    gated_mlp: bool = True
    learned_positions: Size | None = None
    sliding_window: Size | None = None
    # The layers that have no window, where those are not the family's usual ones.
    full_attention_layers: tuple[SizeOrZero, ...] | None = None
    experts: Experts | None = None
    latent: LatentAttention | None = None
    # Follows from the model's role in the job, so it is not stored.
    scalar_head: bool = Field(default=False, exclude=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} attention heads")
        if self.experts and self.experts.top_k > self.experts.count:
            raise ValueError(f"a token cannot use {self.experts.top_k} of {self.experts.count} experts")
        return self

    @property
    def architecture(self) -> Family:
        """Return the record of the family that `family` names."""
        return FAMILIES[self.family]

    @property
    def layer_kinds(self) -> tuple[LayerKind, ...]:
        return _layer_kinds(self)

    @property
    def qkv_bias(self) -> bool:
        return self.architecture.qkv_bias

    @property
    def qk_norm(self) -> bool:
        return self.architecture.qk_norm

    @property
    def biased(self) -> bool:
        return self.architecture.biased

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def windowed_layers(self) -> int:
        """Return how many layers attend only within the sliding window."""
        return sum(kind.mixer == "windowed" for kind in self.layer_kinds)

    @property
    def windowed_share(self) -> float:
        return self.windowed_layers / self.layers

    @property
    def norms_per_layer(self) -> int:
        return 4 if self.architecture.norms == "rms_sandwich" else 2

    @property
    def runnable(self) -> bool:
        """Say whether the runtime has a module for each kind of layer, and knows its tensors' names."""
        has_experts = bool(self.architecture.experts)
        has_modules = all(kind.is_runnable and kind.has_experts == has_experts for kind in set(self.layer_kinds))
        return has_modules and not self.architecture.has_unrunnable_tensors

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def active_ffn(self) -> int:
        """Return the width of the MLP that one token passes through."""
        return self.experts.ffn * (self.experts.top_k + self.experts.shared) if self.experts else self.ffn

    @property
    def unrouted_parameters(self) -> int:
        """Return the parameters of the experts that one token does not pass through, over all layers."""
        if not self.experts:
            return 0
        unrouted = (self.experts.count - self.experts.top_k) * self.expert_layers(range(self.layers))
        return unrouted * self.mlp_matrices * self.hidden * self.experts.ffn

    def has_experts(self, layer: int) -> bool:
        return self.layer_kinds[layer].has_experts

    def expert_layers(self, layers: range) -> int:
        """Return how many of these layers have experts."""
        return sum(kind.has_experts for kind in self.layer_kinds[layers.start : layers.stop]) if self.experts else 0

    def with_scalar_head(self) -> "Shape":
        """Return the same body, ending in one number a token, as critics and reward models do."""
        return self.model_copy(update={"scalar_head": True, "tied_embeddings": False})

    def body(self) -> "Shape":
        """Return what models must have in common to share a profile's tables: all but their heads and windows."""
        return self.with_scalar_head().model_copy(update=dict.fromkeys(WINDOW_KEYS))

    def local_kv_heads(self, tp: int) -> int:
        return max(1, self.kv_heads // tp)

    def local_vocab(self, tp: int) -> int:
        """Return the rows of the embedding on each rank. The last rank's may end in padding."""
        return -(-self.vocab // tp)

    def kv_values_per_token(self, tp: int) -> int:
        """Return how many numbers one layer caches for one token on one rank."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rope_dim
        return 2 * self.local_kv_heads(tp) * self.head_dim

    def tp_degrees(self, devices_per_node: int) -> list[int]:
        """Return the ways to cut this model whose groups tile a node."""
        degrees = range(1, min(devices_per_node, self.heads) + 1)
        return [tp for tp in degrees if devices_per_node % tp == 0 and not self.tp_obstacle(tp)]

    def tp_obstacle(self, tp: int) -> str | None:
        """Say why this model cannot be cut `tp` ways, if it cannot."""
        if self.heads % tp:
            return f"tp {tp} does not divide the {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"tp {tp} neither divides the {self.kv_heads} KV heads nor is a multiple of them"
        for width in (self.qkv_width, self.ffn, self.experts.ffn if self.experts else 0):
            if width % tp:
                return f"tp {tp} does not divide a weight of width {width}"
        if self.local_vocab(tp) * (tp - 1) >= self.vocab:
            return f"tp {tp} leaves a rank none of the {self.vocab} tokens of the vocabulary"
        return None


@lru_cache(maxsize=256)
def _layer_kinds(shape: Shape) -> tuple[LayerKind, ...]:
    family, experts, full_layers = shape.architecture, shape.experts, shape.full_attention_layers
    if full_layers is None:
        full_layers = family.full_attention_layers(shape.layers)

    def mixer(layer: int) -> Mixer:
        if shape.latent:
            return "latent"
        return "windowed" if shape.sliding_window and layer not in full_layers else "full"

    def mlp(layer: int) -> Mlp:
        if not experts or layer < experts.dense_layers:
            return "gated" if shape.gated_mlp else "plain"
        if experts.shared:
            return "shared_experts"
        return "experts" if shape.gated_mlp else "plain_experts"

    return tuple(LayerKind(mixer(layer), mlp(layer), family.norms) for layer in range(shape.layers))


def runnable_families() -> list[str]:
    """Return the families whose usual models the runtime can execute."""

    def usual_layer(family: Family) -> LayerKind:
        dense: Mlp = "gated" if family.defaults.get("gated_mlp", True) else "plain"
        return LayerKind(
            "latent" if family.latent_attention else "full", "experts" if family.experts else dense, family.norms
        )

    return sorted(
        name
        for name, family in FAMILIES.items()
        if usual_layer(family).is_runnable and not family.has_unrunnable_tensors
    )
