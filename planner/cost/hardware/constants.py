"""Says what each fitted constant means.

The `fitted` modules hold their values. A share is a share of the datasheet's figure.
"""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Preset:
    """Says how near one kind of device comes to its datasheet."""

    # A GEMM: its least time, its rates, the outputs that a last, part-filled wave of tiles wastes, and
    # writing an output, counted as this much more depth.
    kernel_s: float
    matmul_share: float
    memory_share: float
    wave_outputs: float
    epilogue_depth: float
    # Fused attention over whole sequences. It reaches half its rate at a length of `attention_ramp_tokens`.
    attention_kernel_s: float
    attention_share: float
    attention_ramp_tokens: float
    # Attention of one new token over the KV cache.
    decode_kernel_s: float
    decode_memory_share: float
    decode_matmul_share: float
    # A serving engine's fused kernel for a rank's experts. Each expert in use pads its tokens to a tile.
    experts_kernel_s: float
    experts_share: float
    expert_padding_tokens: float
    # Collectives inside a node. A switch can sum on the way, so an all-reduce has its own rate. Serving engines
    # bring an all-reduce with less latency.
    link_latency_s: float
    link_hop_s: float
    link_share: float
    all_reduce_share: float
    one_shot_latency_s: float
    # What is left of a microbenchmark's rate in a model that holds the device at its power limit.
    sustained_share: float
    # Trainers' attention kernels against those of serving engines.
    training_attention_share: float

    def with_links_of(self, other: "Preset") -> "Preset":
        names = ("link_latency_s", "link_hop_s", "link_share", "all_reduce_share", "one_shot_latency_s")
        return replace(self, **{name: getattr(other, name) for name in names})


@dataclass(frozen=True)
class Fp8Kernels:
    """Says how a serving engine's kernels differ where the weights are FP8."""

    # Quantizing a GEMM's input takes a kernel of its own.
    quantize_s: float
    # The rates of arithmetic over those in 16 bits.
    matmul_speedup: float
    experts_speedup: float


@dataclass(frozen=True)
class Common:
    """Holds the constants that do not depend on the device."""

    # Links between nodes. A ring collective pays a hop for each member.
    inter_node_latency_s: float
    inter_node_share: float
    inter_node_hop_s: float
    # The standard deviation of an expert's load, over the mean.
    routing_skew: float
    # Python's time to issue one operation of a block.
    launch_s: float
    # A gradient reduction over n nodes takes n to this power as long as its links alone would need.
    congestion_exponent: float


@dataclass(frozen=True)
class Overheads:
    """Holds what an engine adds to the kernels."""

    # The time of norms, activations and additions, over that of reading and writing each tensor once.
    unfused_traffic: float
    # Bytes read and written for each logit, on the way to its softmax.
    logit_traffic_bytes: float
    # The share of communication beside computation that delays it all the same.
    exposed_share: float = 1.0
    # Scheduling and sampling on the host: each decoding step, each sequence in it, and each layer under TP.
    step_s: float = 0.0
    sequence_s: float = 0.0
    tp_layer_s: float = 0.0
    # Without a CUDA graph, Python's time to issue one operation of a decoding block.
    eager_operation_s: float = 0.0
    # The device's wait in each pass through a block whose Python reads a tensor's value, as transformers' does.
    block_wait_s: float = 0.0
    # Unpacking a micro-batch, its loss and its metrics, for which the device waits.
    micro_batch_s: float = 0.0
    # The share of a pinned copy's rate that offloading reaches, which allocates and pins its buffers each time.
    host_copy_share: float = 1.0


@dataclass(frozen=True)
class Driver:
    """Holds what a framework's controller and workers spend around the calls. The defaults add nothing."""

    # Dispatching a call and collecting its result, and each token of the batch where that travels padded to the caps.
    call_s: float = 0.0
    padded_token_s: float = 0.0
    # The share of a pinned copy's rate that weights reach which are streamed in each pass.
    stream_share: float = 1.0
    # The rate at which a rollout engine gives up its weights and KV cache to sleep, and maps them again to wake.
    wake_byte_s: float = math.inf
    # A weight sync, in which every tensor is gathered whole, converted, and handed to each engine.
    sync_s: float = 0.0
    sync_byte_s: float = math.inf
