"""Names the kinds of layer that models are made of, and says which of them the runtime has modules for."""

from typing import Literal, NamedTuple

# What mixes a sequence's tokens.
Mixer = Literal[
    "full",
    "gated_full",  # A sigmoid gate scales attention's output.
    "windowed",
    "latent",  # The cache is compressed.
    "sparse_latent",  # An indexer picks the tokens that each query attends to.
    "reused_sparse_latent",  # The picks are an earlier layer's.
    "gated_delta",  # Linear attention, which keeps a state of fixed size.
    "mamba2",  # A state-space layer, which does too.
    "none",
]
Mlp = Literal[
    "gated",
    "plain",
    "experts",
    "plain_experts",
    "shared_experts",  # Beside the routed experts is an MLP that every token passes.
    "gated_shared_experts",  # A sigmoid gate scales that MLP's output.
    "none",
]
Norms = Literal[
    "rms",  # One stands before the mixer, and one before the MLP.
    "rms_zero_centred",  # The same, scaling by one plus the weight.
    "rms_sandwich",  # One stands before and one after each.
    "layer",
]


class LayerKind(NamedTuple):
    mixer: Mixer
    mlp: Mlp
    norms: Norms

    @property
    def has_experts(self) -> bool:
        return self.mlp not in ("gated", "plain", "none")

    @property
    def is_recurrent(self) -> bool:
        return self.mixer in ("gated_delta", "mamba2")

    @property
    def has_attention(self) -> bool:
        """Say whether the layer caches keys and values."""
        return self.mixer != "none" and not self.is_recurrent

    @property
    def is_runnable(self) -> bool:
        return self.mixer in RUNNABLE_MIXERS and self.mlp in RUNNABLE_MLPS and self.norms in RUNNABLE_NORMS


# The planner cannot import the runtime, so a test holds these to the tables in `runtime/model/layer_specs.py`.
RUNNABLE_MIXERS: tuple[Mixer, ...] = ("full", "gated_full", "windowed", "gated_delta")
RUNNABLE_MLPS: tuple[Mlp, ...] = ("gated", "experts", "shared_experts", "gated_shared_experts")
RUNNABLE_NORMS: tuple[Norms, ...] = ("rms", "rms_zero_centred", "rms_sandwich")
