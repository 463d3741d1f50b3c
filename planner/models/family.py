"""States what sets one architecture apart from Llama. The files in `families/` have the values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from realplan.planner.models.layer_kinds import Norms


class ExpertLayers(NamedTuple):
    """Says how a family routes tokens to experts, and what its checkpoints call their tensors."""

    block: str = "mlp"
    # The gate, up and down projections.
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    has_router_bias: bool = False
    # Whether the weights of a token's experts sum to 1 even where the config does not set `norm_topk_prob`.
    always_normalises: bool = False


@dataclass(frozen=True)
class Family:
    """Holds everything about an architecture that its `config.json` leaves unsaid."""

    # The config's `model_type`.
    name: str
    # What its configs call the usual keys.
    synonyms: Mapping[str, str] = field(default_factory=dict)
    # What transformers assumes for a key that a config leaves out, where that is not what it assumes for Llama.
    defaults: Mapping[str, Any] = field(default_factory=dict)

    # The mixer.
    latent_attention: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    # Whether `sliding_window` applies. With "opt_in" it needs `use_sliding_window` too.
    window: Literal["never", "opt_in", "always"] = "never"
    # The last of every so many layers has no window.
    full_attention_every: int | None = None
    # Whether the config's `layer_types` says which layers have the window.
    reads_layer_types: bool = False

    # The rest of a layer, and the embedding.
    experts: ExpertLayers | None = None
    norms: Norms = "rms"
    # Every GEMM and every norm of a layer adds a bias.
    biased: bool = False
    learned_positions: bool = False
    # Its `max_position_embeddings` already counts the rope scaling.
    states_scaled_positions: bool = False

    @property
    def has_unrunnable_tensors(self) -> bool:
        """Say whether it has biases or position embeddings that the runtime's modules lack."""
        return self.biased or self.learned_positions or bool(self.experts and self.experts.has_router_bias)

    def full_attention_layers(self, layers: int) -> tuple[int, ...]:
        """Return the layers that have no window, where a config does not say."""
        every = self.full_attention_every
        return tuple(range(every - 1, layers, every)) if every else ()
