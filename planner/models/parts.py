"""Holds the dimensions of a layer's parts: its attention, its recurrent mixer and its experts."""

from typing import Annotated, NamedTuple, Self

from pydantic import Field, model_validator

from realplan.planner.io.section import Integer, Section

MAX_LAYERS = 512

Layers = Annotated[Integer, Field(ge=1, le=MAX_LAYERS)]
Size = Annotated[Integer, Field(ge=1, le=2**22)]
SizeOrZero = Annotated[Integer, Field(ge=0, le=2**22)]

# A recurrent state sums over a whole sequence, so it is kept in fp32 whatever the weights' type.
STATE_VALUE_BYTES = 4


class LatentAttention(Section):
    """Describes DeepSeek's attention, which caches one compressed vector a token."""

    # It is 0 where the queries are not compressed.
    query_rank: SizeOrZero
    kv_rank: Size
    rope_dim: Size
    value_dim: Size


class Indexer(Section):
    """Describes the small attention that scores every earlier token, so that the real one reads only `top_k`."""

    heads: Size
    head_dim: Size
    top_k: Size


class FullHeads(Section):
    """Describes the heads of the layers that have no window, where they differ from the others'."""

    kv_heads: Size
    head_dim: Size
    # One projection makes both. They are normed and cached apart.
    keys_are_values: bool = False


class Attention(NamedTuple):
    """Gathers the sizes of one kind of layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None = None
    is_gated: bool = False
    keys_are_values: bool = False
    latent: LatentAttention | None = None
    # The most tokens that a query attends to, in sparse attention.
    top_k: int | None = None
    indexer: Indexer | None = None

    @property
    def qkv_width(self) -> int:
        """Return the outputs of the projection that makes q, k, v and the gate."""
        return (self.heads * (1 + self.is_gated) + self.kv_heads * (2 - self.keys_are_values)) * self.head_dim

    def local_kv_heads(self, tp: int) -> int:
        return max(1, self.kv_heads // tp)

    def repeated_kv_rows(self, tp: int) -> int:
        """Return how many more rows of k and v a rank has if it holds whole heads than if they are cut evenly."""
        rows = 0 if self.latent else self.head_dim * (2 - self.keys_are_values)
        return self.local_kv_heads(tp) * rows - self.kv_heads * rows // tp

    def cached_values(self, tp: int) -> int:
        """Return how many numbers one rank caches for one token."""
        if self.latent:
            return self.latent.kv_rank + self.latent.rope_dim + (self.indexer.head_dim if self.indexer else 0)
        return 2 * self.local_kv_heads(tp) * self.head_dim

    def tp_obstacle(self, tp: int) -> str | None:
        if self.heads % tp:
            return f"tp {tp} does not divide the {self.heads} attention heads"
        if self.kv_heads % tp and tp % self.kv_heads:
            return f"tp {tp} neither divides the {self.kv_heads} KV heads nor is a multiple of them"
        return f"tp {tp} does not divide a weight of width {self.qkv_width}" if self.qkv_width % tp else None


class Recurrence(Section):
    """Describes a mixer that keeps a matrix of `key_dim` by `value_dim` for each value head, and no cache.

    Mamba-2 calls the key heads groups, their size the state's, and the queries and keys C and B.
    """

    key_heads: Size
    value_heads: Size
    key_dim: Size
    value_dim: Size
    conv_kernel: Size

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} recurrent key heads do not divide {self.value_heads} value heads")
        return self

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """Return the channels of the short convolution, which q, k and v pass."""
        return 2 * self.key_width + self.value_width

    def state_bytes(self, tp: int, value_bytes: int) -> int:
        """Return what one rank keeps of one sequence in one layer: the matrices, and the convolution's last inputs."""
        matrices = self.value_width * self.key_dim * STATE_VALUE_BYTES
        return (matrices + self.conv_width * self.conv_kernel * value_bytes) // tp

    def tp_obstacle(self, tp: int) -> str | None:
        if self.key_heads % tp:
            return f"tp {tp} does not divide the {self.key_heads} key heads of the recurrent layers"
        return None


class Experts(Section):
    count: Size
    top_k: Size
    ffn: Size
    shared: SizeOrZero = 0
    dense_layers: SizeOrZero = 0
    # The width of a shared expert, where that is not `ffn`.
    shared_ffn: Size | None = None
    # The width to which tokens are projected for the routed experts, where they are.
    latent: Size | None = None

    @property
    def shared_width(self) -> int:
        """Return the width of the one MLP that the shared experts amount to."""
        return self.shared * (self.shared_ffn or self.ffn)
