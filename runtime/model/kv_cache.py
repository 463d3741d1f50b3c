"""The KV cache: a slot for each running sequence, as long as the longest sequence can get."""

import torch
import torch.nn.functional as functional
from torch import Tensor


class KvCache:
    """Running sequences fill the first slots without gaps, so that attention reads the cache in place."""

    def __init__(self, layers: int, slots: int, kv_heads: int, longest: int, head_dim: int, like: Tensor) -> None:
        # Zeros, because masking does not neutralise a NaN in an unused position.
        self._store = like.new_zeros(layers, 2, slots, kv_heads, longest, head_dim)
        self.begin_decoding([])

    def begin_decoding(self, positions: list[int]) -> None:
        """Set where each running sequence's next token goes, for one pass through all the layers."""
        device = self._store.device
        self.decoding = len(positions)
        self._slots = torch.arange(len(positions), device=device)
        self._positions = torch.tensor(positions, dtype=torch.long, device=device)
        unseen = torch.arange(max(positions, default=0) + 1, device=device) > self._positions[:, None, None, None]
        self._mask = self._store.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)

    def decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Append one token to each running sequence, and attend. Tensors are [sequences, heads, head_dim]."""
        keys, values = self._store[layer, :, : self.decoding, :, : self._mask.shape[-1]]
        keys[self._slots, :, self._positions], values[self._slots, :, self._positions] = key, value
        # A group's query heads take the place of positions, so its keys are read once.
        grouped = query.unflatten(1, (key.shape[1], -1))
        return functional.scaled_dot_product_attention(grouped, keys, values, self._mask).flatten(1, 2)

    def fill(self, layer: int, slot: int, key: Tensor, value: Tensor) -> None:
        """Store a prompt. Tensors are [tokens, heads, head_dim]."""
        self._store[layer, 0, slot, :, : len(key)] = key.transpose(0, 1)
        self._store[layer, 1, slot, :, : len(key)] = value.transpose(0, 1)

    def move(self, source: int, target: int, tokens: int) -> None:
        for layer in self._store:
            layer[:, target, :, :tokens] = layer[:, source, :, :tokens]
