"""Computes BLAKE2b on the device, as RFC 7693 defines it, so that a decoding step hashes nothing on the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from realplan.runtime.kernels.interface import NoisePrefixes

_SEQUENCES = 8

_IV = tl.constexpr((
    0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
    0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179,
))  # fmt: skip
# For each round, the order in which it takes the message's 16 words, as hexadecimal digits.
_SIGMA = tl.constexpr((
    0x0123456789ABCDEF, 0xEA489FD61C02B753, 0xB8C052FDAE367194, 0x7931DCBE265A40F8, 0x905724AFE1BC683D,
    0x2C6A0B834D75FE19, 0xC51FED4A0763928B, 0xDB7EC13950F4862A, 0x6FE9B308C2D714A5, 0xA2847615FB9E3CD0,
))  # fmt: skip
# No key, and a digest of 8 bytes.
_PARAMETERS = tl.constexpr(0x01010008)


def noise_keys(prefixes: NoisePrefixes, sequences: Tensor, positions: Tensor) -> Tensor:
    keys, words = positions.new_empty(len(positions), dtype=torch.long), prefixes.texts.view(torch.long)
    _hash_kernel[(triton.cdiv(len(keys), _SEQUENCES),)](
        words, prefixes.lengths, sequences, positions, keys, len(keys), words.shape[1] // 16, _SEQUENCES, num_warps=1
    )
    return keys


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["sequences", "positions"])
def _hash_kernel(words, lengths, sequences, positions, keys, count, BLOCKS: tl.constexpr, SEQUENCES: tl.constexpr):
    """Hash one message in each row.

    The RFC's 4 x 4 words of state are four tensors, whose columns are mixed at once.
    """
    rows, columns = tl.program_id(0) * SEQUENCES + tl.arange(0, SEQUENCES)[:, None], tl.arange(0, 4)[None, :]
    sequence, position = tl.load(sequences + rows, rows < count, 0), tl.load(positions + rows, rows < count, 0)
    prefix_bytes = tl.load(lengths + sequence)
    digits, digit_count = _decimal(position)
    all_bytes, zero = prefix_bytes + digit_count, tl.zeros([SEQUENCES, 4], tl.uint64)
    # The digits begin inside one word, and may reach into the next.
    word, shift = prefix_bytes // 8, (prefix_bytes % 8 * 8).to(tl.uint64)
    low, high = digits << shift, (digits >> 1) >> (63 - shift)

    first_iv, second_iv = zero + _look_up(_IV, 8, columns), zero + _look_up(_IV, 8, columns + 4)
    first, second = tl.where(columns == 0, first_iv ^ _PARAMETERS, first_iv), second_iv
    for block in tl.static_range(BLOCKS):
        is_last, counter = (all_bytes - 1) // 128 == block, tl.minimum(all_bytes, (block + 1) * 128).to(tl.uint64)
        a, b, c, d = first, second, first_iv, tl.where(columns == 0, second_iv ^ counter, second_iv)
        d = tl.where((columns == 2) & is_last, d ^ 0xFFFFFFFFFFFFFFFF, d)
        # Unrolled, the rounds take Triton most of a minute to compile.
        for turn in range(12):
            order = _look_up(_SIGMA, 10, turn % 10 + 0 * columns)
            for diagonal in tl.static_range(2):
                for half in tl.static_range(2):
                    digit = (8 * diagonal + 2 * columns + half).to(tl.uint64)
                    index = block * 16 + ((order >> (60 - 4 * digit)) & 15).to(tl.int32)
                    a += b + tl.load(words + sequence * BLOCKS * 16 + index).to(tl.uint64, bitcast=True)
                    a += tl.where(index == word, low, tl.where(index == word + 1, high, zero))
                    d = ((d ^ a) >> (32 - 16 * half)) | ((d ^ a) << (32 + 16 * half))
                    c += d
                    b = ((b ^ c) >> (24 + 39 * half)) | ((b ^ c) << (40 - 39 * half))
                # This turns the diagonals into columns, and then back.
                b = tl.gather(b, (columns + 1 + 2 * diagonal + 0 * rows) % 4, axis=1)
                c = tl.gather(c, (columns + 2 + 0 * rows) % 4, axis=1)
                d = tl.gather(d, (columns + 3 - 2 * diagonal + 0 * rows) % 4, axis=1)
        first, second = first ^ a ^ c, second ^ b ^ d
        tl.store(keys + rows + columns, first.to(tl.int64, bitcast=True), (rows < count) & is_last & (columns == 0))


@triton.jit
def _look_up(TABLE: tl.constexpr, SIZE: tl.constexpr, index):
    found = tl.zeros(index.shape, tl.uint64)
    for known in tl.static_range(SIZE):
        found = tl.where(index == known, tl.full(index.shape, TABLE[known], tl.uint64), found)
    return found


@triton.jit
def _decimal(number):
    """Return a number's ASCII digits, up to 8, as a little-endian word, and how many they are."""
    digits, count = (number % 10 + 48).to(tl.uint64), tl.full(number.shape, 1, tl.int32)
    for _ in tl.static_range(7):
        number //= 10
        digits = tl.where(number > 0, (digits << 8) | (number % 10 + 48).to(tl.uint64), digits)
        count += (number > 0).to(tl.int32)
    return digits, count
