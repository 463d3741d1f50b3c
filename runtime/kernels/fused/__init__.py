"""Holds the kernels for GPUs: torch's and Liger's where one serves, and our own in Triton otherwise."""

import torch.nn.functional as functional

from realplan.runtime.kernels.fused import (
    convolution,
    delta_step,
    experts,
    geglu,
    interpreter,
    libraries,
    logits,
    noise_keys,
    paged_attention,
    rotary,
    sampling,
)
from realplan.runtime.kernels.interface import Kernels
from realplan.runtime.kernels.plain import PLAIN

interpreter.allow_loops_over_tensors()
interpreter.allow_ligers_norm()

FUSED = Kernels(
    can_record=True,
    linear=functional.linear,
    rms_norm=libraries.rms_norm,
    zero_centred_rms_norm=libraries.zero_centred_rms_norm,
    swiglu=libraries.swiglu,
    geglu=geglu.geglu,
    rotate=rotary.rotate,
    rotate_into_cache=rotary.rotate_into_cache,
    sequence_attention=libraries.FlashAttention,
    paged_attention=paged_attention.PagedAttention,
    causal_conv=convolution.causal_conv,
    # `choose_kernels` puts flash-linear-attention's in its place where that can be used.
    delta_rule=PLAIN.delta_rule,
    delta_step=delta_step.delta_step,
    store_recent=delta_step.store_recent,
    grouped_linear=libraries.grouped_linear,
    routed_linear=experts.routed_linear,
    noise_keys=noise_keys.noise_keys,
    sampling_candidates=sampling.sampling_candidates,
    softmax_statistics=logits.softmax_statistics,
    logit_gradients=logits.logit_gradients,
    add_product=libraries.add_product,
)
