"""Names the kinds of layer that models are made of, and says which of them the runtime has modules for."""

from typing import Literal, NamedTuple

# What mixes a sequence's tokens: attention over all of them, over a sliding window, or over a compressed cache.
Mixer = Literal["full", "windowed", "latent"]
# "shared_experts" has, beside the routed ones, experts that every token passes.
Mlp = Literal["gated", "plain", "experts", "plain_experts", "shared_experts"]
# An RMS norm before the mixer and the MLP, one before and after each, or a layer norm before each.
Norms = Literal["rms", "rms_sandwich", "layer"]


class LayerKind(NamedTuple):
    mixer: Mixer
    mlp: Mlp
    norms: Norms

    @property
    def has_experts(self) -> bool:
        return self.mlp not in ("gated", "plain")

    @property
    def is_runnable(self) -> bool:
        return self.mixer in RUNNABLE_MIXERS and self.mlp in RUNNABLE_MLPS and self.norms in RUNNABLE_NORMS


# The planner cannot import the runtime, so a test holds these to the tables in `runtime/model/layer_specs.py`.
RUNNABLE_MIXERS: tuple[Mixer, ...] = ("full", "windowed")
RUNNABLE_MLPS: tuple[Mlp, ...] = ("gated", "experts")
RUNNABLE_NORMS: tuple[Norms, ...] = ("rms",)
