"""Holds the dimensions of a transformer, which are all that the planner knows about a model."""

from collections import Counter
from functools import lru_cache
from itertools import cycle
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from realplan.planner.io.section import Section
from realplan.planner.models.families import FAMILIES, family_named
from realplan.planner.models.family import Family
from realplan.planner.models.layer_kinds import LayerKind, Mixer, Mlp
from realplan.planner.models.lora import Lora
from realplan.planner.models.parts import (
    MAX_LAYERS,
    Attention,
    Experts,
    FullHeads,
    Indexer,
    LatentAttention,
    Layers,
    Recurrence,
    Size,
    SizeOrZero,
)

# Vocabularies are rounded up for fast GEMMs, by no more than this. Qwen2.5's sizes differ by 128 for one tokenizer.
USUAL_PADDING_ROWS = 1024
# Stored files may have other values for these than their model's config gives. A run takes the config's.
WINDOW_KEYS = ("sliding_window", "full_attention_layers")

# A letter for each layer: Recurrent, Attention, or attention that Shares the picks of an earlier layer's indexer. Where
# a layer is only a mixer or only an MLP, also Dense and Experts.
LayerPattern = Annotated[str, Field(pattern="^[RASDE]+$", max_length=MAX_LAYERS)]


class Shape(Section):
    family: Annotated[str, AfterValidator(lambda name: family_named(name).name)]
    layers: Layers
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
    indexer: Indexer | None = None
    full_heads: FullHeads | None = None
    recurrence: Recurrence | None = None
    # It repeats until it has covered the layers.
    layer_pattern: LayerPattern | None = None
    # These are set only where a model differs from its family.
    has_qkv_bias: bool | None = None
    has_qk_norm: bool | None = None
    # These follow from the model's role in the job, so they are not stored.
    scalar_head: bool = Field(default=False, exclude=True)
    lora: SkipJsonSchema[Lora | None] = Field(default=None, exclude=True)
    # The routed experts' projections that have adapters too, which only other frameworks train.
    expert_targets: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} attention heads")
        if self.experts and self.experts.top_k > self.experts.count:
            raise ValueError(f"a token cannot use {self.experts.top_k} of {self.experts.count} experts")
        if self.full_heads and self.heads % self.full_heads.kv_heads:
            raise ValueError(f"{self.full_heads.kv_heads} KV heads do not divide {self.heads} attention heads")
        if self.indexer and not self.latent:
            raise ValueError("an indexer needs latent attention")
        family = self.architecture
        has_part = {
            "A": True,
            "R": family.recurrent_mixer and self.recurrence,
            "S": self.indexer,
            "D": family.single_part_layers,
            "E": family.single_part_layers and self.experts,
        }
        if letter := next((letter for letter in self.layer_pattern or "" if not has_part[letter]), None):
            raise ValueError(f"layer_pattern has {letter}, but this {self.family} shape has no sizes for such a layer")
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
        return self.architecture.qkv_bias if self.has_qkv_bias is None else self.has_qkv_bias

    @property
    def qk_norm(self) -> bool:
        return self.architecture.qk_norm if self.has_qk_norm is None else self.has_qk_norm

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def runnable(self) -> bool:
        """Say whether the runtime has a module for each kind of layer, and knows its tensors' names."""
        family = self.architecture
        has_modules = all(kind.is_runnable for kind in set(self.layer_kinds))
        return has_modules and bool(self.experts) == bool(family.experts) and not family.has_unrunnable_tensors

    @property
    def qkv_width(self) -> int:
        return (self.heads * (1 + self.architecture.gated_attention) + 2 * self.kv_heads) * self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def active_ffn(self) -> int:
        """Return the width of the MLP that one token passes through."""
        return self.experts.ffn * self.experts.top_k + self.experts.shared_width if self.experts else self.ffn

    @property
    def unrouted_parameters(self) -> int:
        """Return the parameters of the experts that one token does not pass through, over all layers."""
        if not self.experts:
            return 0
        experts, names = self.experts, self.architecture.experts
        width = experts.latent or self.hidden
        biases = (self.mlp_matrices - 1) * experts.ffn + width if names and names.biased else 0
        unrouted = (experts.count - experts.top_k) * self.expert_layers(range(self.layers))
        return unrouted * (self.mlp_matrices * width * experts.ffn + biases)

    def kinds_in(self, layers: range) -> Counter[LayerKind]:
        """Return how many of these layers are of each kind."""
        return Counter(self.layer_kinds[layers.start : layers.stop])

    def attention(self, kind: LayerKind) -> Attention | None:
        """Return the sizes of attention in a kind of layer, if it has any."""
        if not kind.has_attention:
            return None
        if self.full_heads and kind.mixer == "full":
            kv_heads, head_dim = self.full_heads.kv_heads, self.full_heads.head_dim
            return Attention(self.heads, kv_heads, head_dim, head_dim, keys_are_values=self.full_heads.keys_are_values)
        return Attention(
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.value_dim,
            window=self.sliding_window if kind.mixer == "windowed" else None,
            is_gated=kind.mixer == "gated_full",
            latent=self.latent,
            top_k=self.indexer.top_k if self.indexer else None,
            indexer=self.indexer if kind.mixer == "sparse_latent" else None,
        )

    def unrouted_ffn(self, kind: LayerKind) -> int:
        """Return the width of the MLP that every token passes in a kind of layer: a dense one, or shared experts."""
        if self.experts and kind.has_experts:
            return self.experts.shared_width
        return 0 if kind.mlp == "none" else self.ffn

    def norms_in(self, kind: LayerKind) -> int:
        """Return how many norms of the hidden size a kind of layer has."""
        parts = (kind.mixer != "none") + (kind.mlp != "none")
        experts = self.architecture.experts
        has_two_branches = kind.has_experts and experts and experts.is_normed_apart
        return parts * (2 if kind.norms == "rms_sandwich" else 1) + (3 if has_two_branches else 0)

    def cached_values(self, kind: LayerKind, tp: int) -> int:
        """Return how many numbers a layer of this kind caches for one token on one rank."""
        attention = self.attention(kind)
        return attention.cached_values(tp) if attention else 0

    def state_bytes_in(self, layers: range, tp: int, value_bytes: int) -> int:
        """Return the recurrent state that these layers keep for one sequence on one rank."""
        recurrent = sum(count for kind, count in self.kinds_in(layers).items() if kind.is_recurrent)
        return recurrent * self.recurrence.state_bytes(tp, value_bytes) if self.recurrence else 0

    def has_experts(self, layer: int) -> bool:
        return self.layer_kinds[layer].has_experts

    def expert_layers(self, layers: range) -> int:
        """Return how many of these layers have experts."""
        return sum(kind.has_experts for kind in self.layer_kinds[layers.start : layers.stop]) if self.experts else 0

    def with_scalar_head(self) -> "Shape":
        """Return the same body, ending in one number a token, as critics and reward models do."""
        return self.model_copy(update={"scalar_head": True, "tied_embeddings": False})

    def with_lora(self, lora: Lora | None, expert_targets: tuple[str, ...] = ()) -> "Shape":
        """Return the same model with these adapters, or with none."""
        return self.model_copy(update={"lora": lora, "expert_targets": expert_targets if lora else ()})

    def body(self) -> "Shape":
        """Return what models must have in common to share a profile's tables: all but heads, adapters and windows."""
        return self.with_scalar_head().with_lora(None).model_copy(update=dict.fromkeys(WINDOW_KEYS))

    def local_kv_heads(self, tp: int) -> int:
        return max(1, self.kv_heads // tp)

    def local_vocab(self, tp: int) -> int:
        """Return the rows of the embedding on each rank. The last rank's may end in padding."""
        return -(-self.vocab // tp)

    def tp_degrees(self, devices_per_node: int) -> list[int]:
        """Return the ways to cut this model whose groups tile a node."""
        degrees = range(1, min(devices_per_node, self.heads) + 1)
        return [tp for tp in degrees if devices_per_node % tp == 0 and not self.tp_obstacle(tp)]

    def tp_obstacle(self, tp: int) -> str | None:
        """Say why this model cannot be cut `tp` ways, if it cannot."""
        mixers = (*map(self.attention, dict.fromkeys(self.layer_kinds)), self.recurrence)
        for mixer in filter(None, mixers):
            if obstacle := mixer.tp_obstacle(tp):
                return obstacle
        for width in (self.ffn, *((self.experts.ffn, self.experts.shared_width) if self.experts else ())):
            if width % tp:
                return f"tp {tp} does not divide a weight of width {width}"
        if self.local_vocab(tp) * (tp - 1) >= self.vocab:
            return f"tp {tp} leaves a rank none of the {self.vocab} tokens of the vocabulary"
        return None

    def cp_obstacle(self, tp: int, cp: int) -> str | None:
        """Say why the runtime cannot divide each TP rank's heads among `cp` ranks, if it cannot."""
        kinds = set(self.layer_kinds)
        heads = {
            "attention heads": any(kind.has_attention for kind in kinds) and self.heads,
            "key heads of the recurrent layers": self.recurrence and self.recurrence.key_heads,
        }
        for name, count in heads.items():
            if cp > 1 and count and count % (tp * cp):
                return f"to run, tp {tp} x cp {cp} must divide the {count} {name}"
        return None


@lru_cache(maxsize=256)
def _layer_kinds(shape: Shape) -> tuple[LayerKind, ...]:
    family, experts, full_layers = shape.architecture, shape.experts, shape.full_attention_layers
    if full_layers is None:
        full_layers = family.full_attention_layers(shape.layers)

    def attention(layer: int, letter: str) -> Mixer:
        if shape.indexer:
            return "reused_sparse_latent" if letter == "S" else "sparse_latent"
        if shape.latent:
            return "latent"
        if shape.sliding_window and layer not in full_layers:
            return "windowed"
        return "gated_full" if family.gated_attention else "full"

    def kind(layer: int, letter: str) -> LayerKind:
        if letter in "DE":
            return LayerKind("none", _mlp(family, shape.gated_mlp, experts if letter == "E" else None), family.norms)
        mixer = family.recurrent_mixer if letter == "R" and family.recurrent_mixer else attention(layer, letter)
        mlp = _mlp(family, shape.gated_mlp, experts if experts and layer >= experts.dense_layers else None)
        return LayerKind(mixer, "none" if family.single_part_layers else mlp, family.norms)

    return tuple(map(kind, range(shape.layers), cycle(shape.layer_pattern or "A")))


def _mlp(family: Family, is_gated: bool, experts: Experts | None) -> Mlp:
    if not experts:
        return "gated" if is_gated else "plain"
    if not is_gated:
        return "plain_experts"
    if not experts.shared:
        return "experts"
    return "gated_shared_experts" if family.experts and family.experts.gates_shared else "shared_experts"


def runnable_families() -> list[str]:
    """Return the families whose usual models the runtime can execute."""

    def is_runnable(family: Family) -> bool:
        attention: Mixer = "latent" if family.latent_attention else "gated_full" if family.gated_attention else "full"
        experts = Experts(count=1, top_k=1, ffn=1, shared=family.defaults.get("n_shared_experts", 0))
        mlp = _mlp(family, family.defaults.get("gated_mlp", True), experts if family.experts else None)
        kinds = [LayerKind(mixer, mlp, family.norms) for mixer in (attention, family.recurrent_mixer) if mixer]
        return all(kind.is_runnable for kind in kinds) and not family.has_unrunnable_tensors

    return sorted(name for name, family in FAMILIES.items() if is_runnable(family))
