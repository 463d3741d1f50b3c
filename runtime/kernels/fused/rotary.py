"""Takes q, k and v out of their projection, rotates q and k, and can cache k and v, all in one kernel.

Liger's RoPE would need a copy before it, since Megatron interleaves the heads, and another to reach the cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from realplan.runtime.kernels.interface import HeadNorms, Heads, Rotation


def rotate(heads: Heads, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    result: tuple[Tensor, Tensor, Tensor] = _Rotate.apply(*heads, rotation)  # type: ignore[no-untyped-call]
    return result


def rotate_into_cache(
    heads: Heads, rotation: Rotation, norms: HeadNorms | None, cache: Tensor, slots: Tensor
) -> Tensor:
    return _launch(heads, rotation, cache[0], cache[1], norms, slots)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation) -> tuple[Tensor, ...]:
        context.rotation = rotation
        keys, values = key.new_empty(key.shape), value.new_empty(value.shape)
        return _launch(Heads(query, key, value), rotation, keys, values), keys, values

    @staticmethod
    def backward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor | None, ...]:
        """Rotate the gradients back."""
        heads = Heads(query.contiguous().unflatten(1, (key.shape[1], -1)), key.contiguous(), value)
        keys = key.new_empty(key.shape)
        return _launch(heads, context.rotation, keys, None, backwards=True).view_as(heads.query), keys, value, None


def _launch(
    heads: Heads,
    rotation: Rotation,
    keys: Tensor,
    values: Tensor | None,
    norms: HeadNorms | None = None,
    slots: Tensor | None = None,
    backwards: bool = False,
) -> Tensor:
    """Fill `keys` and `values`, at each token's slot or else in order, and return the queries."""
    tokens, kv_heads, group, head_dim = heads.query.shape
    queries = heads.query.new_empty(tokens, kv_heads * group, head_dim)
    strided = (item for tensor in heads for item in (tensor, tensor.stride(0), tensor.stride(1)))
    _rotary_kernel[tokens, kv_heads](
        heads.query.stride(2),
        *strided,
        queries,
        keys,
        values,
        slots,
        *rotation,
        *(norms[:3] if norms else (None, None, 0.0)),
        WEIGHT_OFFSET=int(bool(norms and norms.is_zero_centred)),
        SIGN=-1 if backwards else 1,
        GROUP=group,
        HEAD_DIM=head_dim,
        TURNING=rotation.cos.shape[-1],
        ROWS=triton.next_power_of_2(group),
        COLUMNS=triton.next_power_of_2(head_dim),
        num_warps=2,
    )
    return queries


@triton.jit
def _rotary_kernel(
    query_row_stride, query, query_token_stride, query_head_stride,
    key, key_token_stride, key_head_stride,
    value, value_token_stride, value_head_stride,
    queries, keys, values, slots,
    cosines, signed_sines, query_weight, key_weight, epsilon,
    WEIGHT_OFFSET: tl.constexpr, SIGN: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    TURNING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Rotate one token's key and group of queries, and copy its value."""
    token, head, kv_heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    in_head = columns < HEAD_DIM
    # The channels beyond `TURNING` turn by an angle of 0.
    cos = tl.load(cosines + token * TURNING + columns, columns < TURNING, 1).to(tl.float32)
    sin = tl.load(signed_sines + token * TURNING + columns, columns < TURNING, 0).to(tl.float32) * SIGN

    in_group = in_head & (rows < GROUP)
    source = query + token * query_token_stride + head * query_head_stride + rows * query_row_stride
    rotated = _rotated(source, columns, in_group, cos, sin, query_weight, epsilon, WEIGHT_OFFSET, HEAD_DIM, TURNING)
    tl.store(queries + ((token * kv_heads + head) * GROUP + rows) * HEAD_DIM + columns, rotated, in_group)

    slot = token
    if slots is not None:
        slot = tl.load(slots + token).to(tl.int64)
    target, is_stored = (slot * kv_heads + head) * HEAD_DIM + columns, in_head & (slot >= 0)
    source = key + token * key_token_stride + head * key_head_stride
    rotated_key = _rotated(source, columns, in_head, cos, sin, key_weight, epsilon, WEIGHT_OFFSET, HEAD_DIM, TURNING)
    tl.store(keys + target, rotated_key, is_stored)
    if values is not None:
        copied = tl.load(value + token * value_token_stride + head * value_head_stride + columns, in_head)
        tl.store(values + target, copied, is_stored)


@triton.jit
def _rotated(
    source, columns, mask, cos, sin, weight, epsilon,
    WEIGHT_OFFSET: tl.constexpr, HEAD_DIM: tl.constexpr, TURNING: tl.constexpr,
):  # fmt: skip
    partners = (columns + TURNING // 2) % TURNING
    vector = tl.load(source + columns, mask, 0).to(tl.float32)
    rolled = tl.load(source + partners, mask, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(vector * vector, axis=1, keep_dims=True) / HEAD_DIM + epsilon)
        vector *= scale * (tl.load(weight + columns, columns < HEAD_DIM, 0).to(tl.float32) + WEIGHT_OFFSET)
        rolled *= scale * (tl.load(weight + partners).to(tl.float32) + WEIGHT_OFFSET)
    return vector * cos + rolled * sin
