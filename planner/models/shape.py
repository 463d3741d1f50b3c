"""The dimensions of a transformer: all that the planner knows about a model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from realplan.planner.io.section import Integer, Section

Family = Literal[
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "gemma2",
    "gemma3_text",
    "deepseek_v2",
    "deepseek_v3",
    "gpt2",
    "gpt_neox",
    "mpt",
]
RUNNABLE_FAMILIES: tuple[Family, ...] = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
MAX_LAYERS = 512

Size = Annotated[Integer, Field(ge=1, le=2**22)]
SizeOrZero = Annotated[Integer, Field(ge=0, le=2**22)]


class LatentAttention(Section):
    """DeepSeek's attention, which caches one compressed vector a token."""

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
    family: Family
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
    def qkv_bias(self) -> bool:
        return self.family == "qwen2" or self.biased

    @property
    def biased(self) -> bool:
        """Whether every product and every norm of a block adds a bias."""
        return self.family in ("gpt2", "gpt_neox")

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated_mlp else 2

    @property
    def windowed_share(self) -> float:
        """The share of layers whose attention sees only the sliding window."""
        return {"gemma2": 1 / 2, "gemma3_text": 5 / 6}.get(self.family, 1.0) if self.sliding_window else 0.0

    @property
    def qk_norm(self) -> bool:
        return self.family in ("qwen3", "qwen3_moe", "gemma3_text")

    @property
    def norms_per_layer(self) -> int:
        return 4 if self.family.startswith("gemma") else 2

    @property
    def runnable(self) -> bool:
        if self.family in ("mixtral", "qwen3_moe"):
            has_usual_mlp = self.experts is not None and not self.experts.shared and not self.experts.dense_layers
        else:
            has_usual_mlp = self.experts is None
        return self.family in RUNNABLE_FAMILIES and has_usual_mlp and self.gated_mlp and not self.latent

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim

    @property
    def active_ffn(self) -> int:
        """The width of the MLP that one token passes through."""
        return self.experts.ffn * (self.experts.top_k + self.experts.shared) if self.experts else self.ffn

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer >= self.experts.dense_layers

    def with_scalar_head(self) -> "Shape":
        """The same body, ending in one number a token, as critics and reward models do."""
        return self.model_copy(update={"scalar_head": True, "tied_embeddings": False})

    def local_kv_heads(self, tp: int) -> int:
        return max(1, self.kv_heads // tp)

    def local_vocab(self, tp: int) -> int:
        """Rows of the embedding on each rank. The last rank's may end in padding."""
        return -(-self.vocab // tp)

    def kv_values_per_token(self, tp: int) -> int:
        """Numbers that one layer caches for one token on one rank."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rope_dim
        return 2 * self.local_kv_heads(tp) * self.head_dim

    def tp_degrees(self, devices_per_node: int) -> list[int]:
        """The ways to cut this model whose groups tile a node."""
        degrees = range(1, min(devices_per_node, self.heads) + 1)
        return [tp for tp in degrees if devices_per_node % tp == 0 and not self.tp_obstacle(tp)]

    def tp_obstacle(self, tp: int) -> str | None:
        """Why this model cannot be cut `tp` ways, if it cannot."""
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
