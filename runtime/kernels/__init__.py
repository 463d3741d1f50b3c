"""Holds the operations that have both a plain torch version and a fused one, and chooses between them."""

import os
from dataclasses import replace

import torch

from realplan.planner.errors import InputError
from realplan.runtime.kernels.interface import Kernels
from realplan.runtime.kernels.plain import PLAIN


def choose_kernels(is_cpu: bool, dtype: torch.dtype) -> Kernels:
    """Return the fused kernels for a GPU, and the plain ones for a CPU unless Triton's interpreter is on."""
    if is_cpu and os.environ.get("TRITON_INTERPRET") != "1":
        return PLAIN
    from realplan.runtime.kernels.fused import FUSED, linear_attention  # Triton exists only for Linux.

    if is_cpu:
        if dtype != torch.float32:
            raise InputError("TRITON_INTERPRET=1 multiplies bf16 wrongly; unset it, or set training.dtype to fp32")
        return replace(FUSED, rms_norm=PLAIN.rms_norm, sequence_attention=PLAIN.sequence_attention)
    if dtype == torch.float32:  # FlashAttention takes only 16-bit values.
        return replace(FUSED, sequence_attention=PLAIN.sequence_attention)
    return replace(FUSED, delta_rule=linear_attention.delta_rule) if linear_attention.is_usable() else FUSED
