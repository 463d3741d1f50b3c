"""Builds one rank's part of a model: Megatron's GPTModel with packed attention, and a vocabulary or a scalar head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as functional
from megatron.core import tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from realplan.planner.models.shape import Shape
from realplan.planner.program.limits import recurrent_tile_tokens
from realplan.planner.program.sharding.shard_map import shard_map
from realplan.planner.spec.layout import Layout
from realplan.runtime.data.numerics import Numerics
from realplan.runtime.device.device import Device
from realplan.runtime.kernels.interface import Kernels, PagedBatch, Rotation
from realplan.runtime.model import megatron_compat
from realplan.runtime.model.adapters import add_adapters
from realplan.runtime.model.attention import Attention, CachedSequences, Packing, WholeSequences
from realplan.runtime.model.context_split import ContextSplit
from realplan.runtime.model.gated_delta import GatedDelta
from realplan.runtime.model.kv_cache import KvCache
from realplan.runtime.model.layer_specs import block_spec
from realplan.runtime.model.layers import LayerConfig
from realplan.runtime.model.recurrence import CachedRecurrence, SplitRecurrence, WholeRecurrence
from realplan.runtime.model.rope import RotaryEmbedding
from realplan.runtime.model.state_cache import StateCache
from realplan.runtime.model.vocabulary import VocabularyShard


class ModelShard(GPTModel):  # type: ignore[misc]
    def __init__(
        self,
        shape: Shape,
        numerics: Numerics,
        layout: Layout,
        groups: ProcessGroupCollection,
        device: Device,
        dtype: torch.dtype,
    ) -> None:
        position = layout.position(device.index)
        layers = layout.stage_layers[position.stage]
        with megatron_compat.as_global_groups(groups):
            super().__init__(
                _config(shape, numerics, layout, layers, dtype, device),
                block_spec(shape, numerics, groups, layout.layers(position.stage)),
                vocab_size=shape.local_vocab(layout.tp) * layout.tp,
                max_sequence_length=1,
                pre_process=position.stage == 0,
                post_process=position.stage == layout.pp - 1,
                share_embeddings_and_output_weights=shape.tied_embeddings,
                position_embedding_type="none",
                pg_collection=groups,
            )
        self.shape, self.numerics, self.layout, self.position, self.groups = shape, numerics, layout, position, groups
        self.device, self.place, self.dtype = device, device.place, dtype
        self.kernels: Kernels = self.config.kernels
        self.split = ContextSplit(groups.cp)
        ropes = list(dict.fromkeys([numerics.rope, numerics.windowed_rope]))
        self._ropes = [RotaryEmbedding(rope, shape.head_dim, self.place, numerics.score_scale) for rope in ropes]
        first = position.tp_rank * shape.local_vocab(layout.tp)
        self._tokens = range(first, min(first + shape.local_vocab(layout.tp), shape.vocab))
        padding = [token - first for token in numerics.padding_ids if token in self._tokens]
        self._padding = torch.tensor(padding, device=self.place) if padding else None
        if shape.scalar_head and self.post_process:
            del self.output_layer
            self.score = torch.nn.Linear(shape.hidden, 1, bias=False, device=self.place, dtype=dtype)
        mixers = [block.self_attention for block in self.decoder.layers]
        self._attending = [mixer for mixer in mixers if isinstance(mixer, Attention)]
        self._recurrent = [mixer for mixer in mixers if isinstance(mixer, GatedDelta)]
        for index, mixer in enumerate(self._recurrent):
            mixer.layer = index
        for index, attention in enumerate(self._attending):
            attention.layer = index
            attention.window = numerics.windows.get(layout.layers(position.stage)[mixers.index(attention)])
            attention.rope = ropes.index(numerics.windowed_rope if attention.window else numerics.rope)
        megatron_compat.mark_sharded_weights(self)
        if shape.lora:
            add_adapters(self, shard_map(shape, layout, device.index), shape.lora, groups.tp)

    def setup_embeddings_and_output_layer(self) -> None:
        if self.share_embeddings_and_output_weights and self.pre_process != self.post_process:
            megatron_compat.tie_across_stages(
                self.shared_embedding_or_output_weight(), self.post_process, self.embd_group
            )
        else:
            super().setup_embeddings_and_output_layer()

    def forward(self, tokens: Tensor, packing: Packing, received: Tensor | None) -> Tensor:
        """Run this stage's layers on token ids or on the previous stage's result, and return [tokens, 1, hidden]."""
        self.set_input_tensor(received)
        embedded = self.embed(self.split.own(tokens)) if self.pre_process else None
        hidden: Tensor = self.decoder(embedded, attention_mask=None, packed_seq_params=packing)
        self.set_input_tensor(None)
        return hidden

    def embed(self, tokens: Tensor) -> Tensor:
        partial_sum = self._shard_of(self.embedding.word_embeddings.weight).look_up(tokens)[:, None]
        if self.shape.architecture.scales_embeddings:
            # transformers rounds the factor to the model's precision, and the published models were trained so.
            partial_sum = partial_sum * torch.tensor(self.shape.hidden**0.5, dtype=self.dtype).item()
        if self.config.sequence_parallel:
            combine = tensor_parallel.reduce_scatter_to_sequence_parallel_region
        else:
            combine = tensor_parallel.reduce_from_tensor_model_parallel_region
        embedded: Tensor = combine(partial_sum, group=self.groups.tp)
        if self.shape.lora and torch.is_grad_enabled():
            # The table is frozen, and a recomputed block whose input needs no gradient would give its adapters none.
            embedded = embedded.detach().requires_grad_()
        return embedded

    def packing(self, lengths: Sequence[int]) -> Packing:
        positions = torch.cat([torch.arange(length) for length in lengths]).to(self.place)
        whole = WholeRecurrence(lengths, positions, self._tile_tokens) if self._recurrent else None
        recurrence = SplitRecurrence(whole, self.split) if whole and self.layout.cp > 1 else whole
        attention = self.kernels.sequence_attention(lengths, self.place)
        return WholeSequences(self._rotations(self.split.own(positions)), attention, recurrence, self.split)

    def cached_packing(
        self, cache: KvCache, batch: PagedBatch, copies: Tensor | None, states: StateCache | None = None
    ) -> Packing:
        recurrence = CachedRecurrence(states, states.batch, batch.positions, self._tile_tokens) if states else None
        rotations, attention = self._rotations(batch.positions), self.kernels.paged_attention(batch)
        return CachedSequences(rotations, attention, cache.store, batch.slots, copies, recurrence)

    @property
    def _tile_tokens(self) -> int:
        return recurrent_tile_tokens(self.device.is_cpu)

    def _rotations(self, positions: Tensor) -> list[Rotation]:
        return [rope.at(positions, self.dtype) for rope in self._ropes]

    @contextmanager
    def fixing_shapes(self) -> Iterator[None]:
        """Fix all shapes within the block, so that decoding can be recorded as a CUDA graph."""
        self.config.has_fixed_shapes = True
        try:
            yield
        finally:
            self.config.has_fixed_shapes = False

    def new_cache(self, pages: int, page_tokens: int) -> KvCache:
        layers, kv_heads = len(self._attending), self.shape.local_kv_heads(self.layout.tp)
        return KvCache(layers, pages, page_tokens, kv_heads, self.shape.head_dim, self.empty_hidden(0))

    def new_states(self, slots: int, draft_tokens: int) -> StateCache | None:
        """Return slots for the state of this stage's recurrent layers, if it has any."""
        layers = self._recurrent
        return StateCache(len(layers), slots, draft_tokens, layers[0].weights) if layers else None

    def empty_hidden(self, tokens: int) -> Tensor:
        """Return a buffer for what passes between two stages."""
        rows = tokens // self.layout.cp // (self.layout.tp if self.config.sequence_parallel else 1)
        return torch.empty(rows, 1, self.shape.hidden, device=self.place, dtype=self.dtype)

    def head_input(self, hidden: Tensor, indices: Tensor) -> Tensor:
        """Return some rows of the last stage's result.

        A vocabulary head's ranks each return part of the gradient, to be summed.
        """
        partial_gradients = not self.shape.scalar_head
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, partial_gradients, self.groups.tp)
        elif partial_gradients:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, self.groups.tp)
        return hidden[indices, 0]

    def scores(self, rows: Tensor) -> Tensor:
        return functional.linear(rows.float(), self.score.weight.float())[:, 0]

    def vocabulary(self) -> VocabularyShard:
        is_tied = self.shape.tied_embeddings
        return self._shard_of(self.shared_embedding_or_output_weight() if is_tied else self.output_layer.weight)

    def _shard_of(self, weight: Tensor) -> VocabularyShard:
        return VocabularyShard(weight, self._tokens, self.groups.tp, self.kernels, self._padding)


def _config(
    shape: Shape, numerics: Numerics, layout: Layout, layers: int, dtype: torch.dtype, device: Device
) -> LayerConfig:
    return LayerConfig(
        kernels=device.kernels(dtype),
        place=device.place,
        activation=shape.architecture.activation[1],
        # The block spec decides how many layers a stage has. This only has to pass Megatron's test for even stages.
        num_layers=layers * layout.pp,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.ffn,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=numerics.norm_epsilon,
        layernorm_zero_centered_gamma=shape.architecture.zero_centred_norms,
        qk_layernorm=shape.qk_norm,
        attention_output_gate=shape.architecture.gated_attention,
        gated_linear_unit=True,
        activation_func=functional.silu,
        add_bias_linear=False,
        add_qkv_bias=shape.qkv_bias,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        # DDP then sums gradients, and leaves dividing them to us.
        calculate_per_token_loss=True,
    )
