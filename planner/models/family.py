"""States what sets one architecture apart from Llama. The files in `families/` have the values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from realplan.planner.models.layer_kinds import Mixer, Norms

Config = dict[str, Any]


class ExpertLayers(NamedTuple):
    """Says how a family routes tokens to experts, and what its checkpoints call their tensors."""

    block: str = "mlp"
    # The gate, up and down projections.
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared: str = "shared_experts"
    # Whether a sigmoid gate scales the shared experts' output.
    gates_shared: bool = False
    # A bias that balances the load, and that no gradient moves. It is no parameter, so the shard map leaves it out.
    # Such a router scores each expert with a sigmoid, and the others all with one softmax.
    has_router_bias: bool = False
    # Whether the router and each expert's GEMMs add a trained bias.
    biased: bool = False
    # Whether the router scales its input and output, and the routed and the shared experts have norms of their own.
    is_normed_apart: bool = False
    # Whether the weights of a token's experts sum to 1 even where the config does not set `norm_topk_prob`.
    always_normalises: bool = False


@dataclass(frozen=True)
class Family:
    """Holds everything about an architecture that its `config.json` leaves unsaid."""

    # The config's `model_type`.
    name: str
    # Other values of `model_type` whose language models are the same.
    aliases: tuple[str, ...] = ()
    # The `model_type`s of vision models that hold it, each with what it assumes for keys that `text_config` leaves out.
    wrappers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Rewrites what its configs say in a way of their own, and that no synonym can put in the usual keys.
    restate: Callable[[Config], Config] = dict
    # What its configs call the usual keys.
    synonyms: Mapping[str, str] = field(default_factory=dict)
    # What transformers assumes for a key that a config leaves out, where that is not what it assumes for Llama.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Keys that state what is true of the whole family, with the values that they may have.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Its further keys, beside those above. In another family's config they would mean another architecture.
    own_keys: tuple[str, ...] = ()

    # vLLM's name for its model, if the shard map describes that one's parameters.
    vllm_model: str | None = None

    # The mixer.
    recurrent_mixer: Mixer | None = None
    # Whether checkpoints hold its input projections as two tensors, each laid out key head by key head.
    interleaves_recurrent_inputs: bool = False
    gated_attention: bool = False
    sparse_attention: bool = False
    # A learned logit for each head, which takes its share of the softmax.
    attention_sinks: bool = False
    # A tanh bounds attention's scores and the head's logits.
    caps_logits: bool = False
    output_bias: bool = False
    latent_attention: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    # Whether that norm is one over all heads.
    qk_norm_spans_heads: bool = False
    # Whether `sliding_window` applies. With "opt_in" it needs `use_sliding_window` too.
    window: Literal["never", "opt_in", "always"] = "never"
    # The last of every so many layers has full attention, and neither a window nor a recurrent mixer.
    full_attention_every: int | None = None
    ends_in_full_attention: bool = False
    # Whether the config's `layer_types` says which layers have the window.
    reads_layer_types: bool = False

    # The rest of a layer, and the embedding.
    # Each layer is a mixer or an MLP, and not both.
    single_part_layers: bool = False
    experts: ExpertLayers | None = None
    norms: Norms = "rms"
    # Each norm's weight stands for 1 + itself.
    zero_centred_norms: bool = False
    # The config's key for the MLP's activation, and the value that the family runs with.
    activation: tuple[str, str] = ("hidden_act", "silu")
    # Embeddings are multiplied by the square root of their width.
    scales_embeddings: bool = False
    # Every GEMM and every norm of a layer adds a bias.
    biased: bool = False
    learned_positions: bool = False
    # Its `max_position_embeddings` already counts the rope scaling.
    states_scaled_positions: bool = False

    @property
    def has_unrunnable_tensors(self) -> bool:
        """Say whether it has tensors or caps that its kinds of layer do not show, and that the runtime lacks."""
        experts = self.experts or ExpertLayers()
        in_attention = self.attention_sinks or self.output_bias or self.qk_norm_spans_heads or self.caps_logits
        in_experts = experts.biased or experts.is_normed_apart
        return self.biased or self.learned_positions or in_attention or in_experts

    def has_key(self, key: str) -> bool:
        """Say whether a key is one that this family's description names."""
        return any(key in keys for keys in (self.synonyms, self.defaults, self.fixed, self.own_keys))

    def full_attention_layers(self, layers: int, every: int | None = None) -> tuple[int, ...]:
        """Return the layers that have no window, where a config does not list them."""
        every = every or self.full_attention_every
        return tuple(range(every - 1, layers, every)) if every else ()
