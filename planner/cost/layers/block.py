"""Counts one TP rank's share of a transformer block: its GEMMs, its memory traffic, and what backward keeps.

Counts are for one token. Where a model has both dense and expert layers, they are means over its layers.
"""

from dataclasses import dataclass

from realplan.planner.models.shape import Shape


@dataclass(frozen=True)
class BlockSizes:
    shape: Shape
    tp: int

    @property
    def heads(self) -> float:
        return self.shape.heads / self.tp

    @property
    def expert_layer_share(self) -> float:
        layers = self.shape.layers
        return 1 - (layers - self.shape.expert_layers(range(layers))) / layers

    @property
    def gemms(self) -> list[tuple[float, float, float]]:
        """Return (share of the layers, columns, depth) for each GEMM, but for the routed experts'."""
        shape, latent = self.shape, self.shape.latent
        projections = [(self.qkv_values, float(shape.hidden))]
        if latent:
            projections = [
                (latent.query_rank + latent.kv_rank + latent.rope_dim, shape.hidden),
                (self.heads * shape.head_dim, latent.query_rank),
                (self.heads * (shape.head_dim - latent.rope_dim + latent.value_dim), latent.kv_rank),
            ]
        gemms = [(1.0, *sizes) for sizes in (*projections, (shape.hidden, self.heads * shape.value_dim))]
        for share, width in self._mlps:
            gemms += [(share, (shape.mlp_matrices - 1) * width, shape.hidden), (share, shape.hidden, width)]
        if shape.experts:
            gemms.append((self.expert_layer_share, shape.experts.count, shape.hidden))
        return gemms

    @property
    def qkv_values(self) -> float:
        shape = self.shape
        if shape.latent:
            return self.heads * (2 * shape.head_dim + shape.value_dim)
        return (self.heads + 2 * shape.local_kv_heads(self.tp)) * shape.head_dim

    @property
    def attention_width(self) -> float:
        return self.heads * (self.shape.head_dim + self.shape.value_dim)

    @property
    def decoding_width(self) -> float:
        """Return the width of attention in decoding.

        Latent attention decodes in the compressed space, where every head reads the whole cached vector.
        """
        latent = self.shape.latent
        return self.heads * (2 * latent.kv_rank + latent.rope_dim) if latent else self.attention_width

    @property
    def visits(self) -> float:
        """Return how many routed experts a token visits."""
        return self.expert_layer_share * self.shape.experts.top_k if self.shape.experts else 0.0

    @property
    def unsharded_traffic(self) -> float:
        """Return the values that the norms and the two residual additions read and write."""
        return (2 * self.shape.norms_per_layer + 6) * self.shape.hidden

    @property
    def sharded_traffic(self) -> float:
        """Return the values moved in rotating q and k, in the MLP's activation, and in sorting for experts."""
        rotation = (4 if self.shape.qk_norm else 2) * self.qkv_values
        return rotation + self.shape.mlp_matrices * self._mlp_width + 4 * self.visits * self.shape.hidden

    @property
    def unsharded_kept(self) -> float:
        """Count each norm's input and output, which only sequence parallelism divides."""
        latent = self.shape.latent
        compressed = latent.query_rank + latent.kv_rank if latent else 0
        return 2 * (self.shape.norms_per_layer * self.shape.hidden + compressed)

    @property
    def sharded_kept(self) -> float:
        """Count what TP divides of the kept values: q, k and v, attention's output, and the MLPs' tensors."""
        shape = self.shape
        normed = (self.heads + shape.local_kv_heads(self.tp)) * shape.head_dim if shape.qk_norm else 0
        attention = self.qkv_values + normed + self.heads * shape.value_dim
        return attention + shape.mlp_matrices * sum(share * width for share, width in self._mlps) + self.routed_kept

    @property
    def routed_kept(self) -> float:
        """Count each visit's input to its expert, the expert's tensors, and its output."""
        shape = self.shape
        return (
            self.visits * (2 * shape.hidden + shape.mlp_matrices * shape.experts.ffn / self.tp) if shape.experts else 0
        )

    @property
    def _mlps(self) -> list[tuple[float, float]]:
        """Return (share of the layers, width on this rank) for the MLPs that every token passes."""
        shape, share = self.shape, self.expert_layer_share
        shared = shape.experts.ffn * shape.experts.shared if shape.experts else 0
        return [(part, width / self.tp) for part, width in ((1 - share, shape.ffn), (share, shared)) if part and width]

    @property
    def _mlp_width(self) -> float:
        routed = self.visits * self.shape.experts.ffn / self.tp if self.shape.experts else 0.0
        return routed + sum(share * width for share, width in self._mlps)
