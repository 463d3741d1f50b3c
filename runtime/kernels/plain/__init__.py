"""Holds the kernels in plain torch, which a CPU runs and which the fused ones are tested against."""

from realplan.runtime.kernels.interface import Kernels
from realplan.runtime.kernels.plain import attention, gated_delta, layers, logits, paged_attention, sampling

PLAIN = Kernels(
    can_record=False,
    linear=layers.linear,
    rms_norm=layers.rms_norm,
    zero_centred_rms_norm=layers.zero_centred_rms_norm,
    swiglu=layers.swiglu,
    geglu=layers.geglu,
    rotate=layers.rotate,
    rotate_into_cache=layers.rotate_into_cache,
    sequence_attention=attention.TiledAttention,
    paged_attention=paged_attention.GatheringAttention,
    causal_conv=gated_delta.causal_conv,
    delta_rule=gated_delta.delta_rule,
    delta_step=gated_delta.delta_step,
    store_recent=gated_delta.store_recent,
    grouped_linear=layers.grouped_linear,
    routed_linear=layers.routed_linear,
    noise_keys=sampling.noise_keys,
    sampling_candidates=sampling.sampling_candidates,
    softmax_statistics=logits.softmax_statistics,
    logit_gradients=logits.logit_gradients,
    add_product=logits.add_product,
)
