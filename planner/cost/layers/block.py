"""Counts one TP rank's share of one kind of layer: its GEMMs, its memory traffic, and what backward keeps.

Counts are for one token.
"""

from dataclasses import dataclass
from functools import cached_property

from realplan.planner.cost.hardware import kernel_counts
from realplan.planner.cost.layers.mixers import Gemm, Mixer
from realplan.planner.models.adapters import expert_adapter_parameters
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.parts import Experts
from realplan.planner.models.shape import Shape


@dataclass(frozen=True)
class BlockSizes:
    shape: Shape
    kind: LayerKind
    tp: int
    mixer: Mixer

    @cached_property
    def parts(self) -> int:
        """Return how many of a mixer and an MLP it has. Each ends in a residual addition, and a sum over TP."""
        return (self.kind.mixer != "none") + (self.kind.mlp != "none")

    @cached_property
    def experts(self) -> Experts | None:
        return self.shape.experts if self.kind.has_experts else None

    @cached_property
    def gemms(self) -> list[Gemm]:
        """Return each GEMM, but for the routed experts'."""
        shape, width, gemms = self.shape, self._unrouted_width, self.mixer.gemms
        if width:
            gemms += [((shape.mlp_matrices - 1) * width, shape.hidden), (shape.hidden, width)]
        if self.experts:
            gemms.append(self.router)
        if self.experts and (latent := self.experts.latent):
            gemms += [(latent, shape.hidden), (shape.hidden, latent)]
        return gemms

    @cached_property
    def router(self) -> Gemm:
        return self.experts.count if self.experts else 0, self.shape.hidden

    @cached_property
    def decoding_kernels(self) -> int:
        """Return how many kernels it launches in a decoding step."""
        kind, norms = self.kind, self.shape.norms_in(self.kind)
        return kernel_counts.MIXER_KERNELS[kind.mixer] + kernel_counts.MLP_KERNELS[kind.mlp] + norms

    @cached_property
    def visits(self) -> int:
        """Return how many routed experts a token visits."""
        return self.experts.top_k if self.experts else 0

    @cached_property
    def routed_values(self) -> int:
        """Return the size of what a routed expert is sent, and of what it returns."""
        return routed_values(self.shape)

    @cached_property
    def active_width(self) -> float:
        """Return the width on this rank of all the MLPs that one token passes."""
        return self._unrouted_width + (self.visits * self.experts.ffn / self.tp if self.experts else 0.0)

    @cached_property
    def unsharded_traffic(self) -> float:
        """Return the values that the norms and the residual additions read and write."""
        return (2 * self.shape.norms_in(self.kind) + 3 * self.parts) * self.shape.hidden

    @property
    def sharded_traffic(self) -> float:
        """Return the values moved in the mixer's small kernels, in the MLP's activation, and in sorting for experts."""
        return self.mixer.traffic + self.shape.mlp_matrices * self.active_width + 4 * self.visits * self.routed_values

    @cached_property
    def unsharded_kept(self) -> float:
        """Count what only sequence parallelism divides: each norm's input, and the output of those before a GEMM."""
        return (self.shape.norms_in(self.kind) + self.parts) * self.shape.hidden + self.mixer.unsharded_kept

    @cached_property
    def sharded_kept(self) -> float:
        """Count what TP divides of the kept values: the mixer's tensors, and the MLPs'."""
        return self.mixer.sharded_kept + self.shape.mlp_matrices * self._unrouted_width + self.routed_kept

    @cached_property
    def routed_kept(self) -> float:
        """Count each visit's input to its expert, the expert's tensors, and its output."""
        if not self.experts:
            return 0.0
        return self.visits * (2 * self.routed_values + self.shape.mlp_matrices * self.experts.ffn / self.tp)

    @property
    def _unrouted_width(self) -> float:
        return self.shape.unrouted_ffn(self.kind) / self.tp


def routed_values(shape: Shape) -> int:
    return (shape.experts and shape.experts.latent) or shape.hidden


def expert_parameters(shape: Shape) -> int:
    """Return the parameters of one routed expert with any adapters, uncut."""
    base = shape.mlp_matrices * shape.experts.ffn * routed_values(shape) if shape.experts else 0
    return base + expert_adapter_parameters(shape)
