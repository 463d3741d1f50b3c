"""Says what our runtime's fused kernels launch and move on a GPU. `benchmarks/kernel_counts.py` counts them."""

from realplan.planner.models.layer_kinds import Mixer, Mlp

# In decoding, with the GEMMs and the residual addition. Each norm is one more. Kinds that the runtime lacks are
# estimates for the engines that have them.
MIXER_KERNELS: dict[Mixer, int] = {
    "full": 7,
    "gated_full": 9,
    "windowed": 7,
    "latent": 7,
    "sparse_latent": 9,
    "reused_sparse_latent": 7,
    "gated_delta": 10,
    "mamba2": 8,
    "none": 0,
}
MLP_KERNELS: dict[Mlp, int] = {
    "gated": 3,
    "plain": 3,
    "experts": 15,
    "plain_experts": 15,
    "shared_experts": 22,
    "gated_shared_experts": 23,
    "none": 0,
}

# How often each logit is read or written, apart from the GEMMs that make it and that take its gradient.
SAMPLING_PASSES = 1
LOGPROBS_FORWARD_PASSES = 1
LOGPROBS_BACKWARD_PASSES = 2
