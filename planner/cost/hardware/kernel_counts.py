"""Says what our runtime's fused kernels launch and move on a GPU. `benchmarks/kernel_counts.py` counts them."""

# In decoding, GEMMs and attention included.
DENSE_LAYER_KERNELS = 12
EXPERT_LAYER_KERNELS = 24

# How often each logit is read or written, apart from the GEMMs that make it and that take its gradient.
SAMPLING_PASSES = 1
LOGPROBS_FORWARD_PASSES = 1
LOGPROBS_BACKWARD_PASSES = 2
