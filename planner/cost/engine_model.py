"""States what the formulas know about the software that runs a call. `engine_table.py` has the values.

The record has no name, so a formula cannot ask which engine it is pricing. It asks what the engine does.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from realplan.planner.cost.hardware.constants import Driver, Overheads
from realplan.planner.cost.values import Values
from realplan.planner.spec.call_entry import Part

# How many TP ranks cut each expert:
#   spare_ranks  those that `ep` leaves over, which is all of them where `ep` divides the replicas
#   tp_or_ep     all of them, or none as soon as `ep` is above 1
#   stated       `EngineModel.expert_tp`, or else all of them
ExpertCut = Literal["spare_ranks", "tp_or_ep", "stated"]
# What is started in place of the groups that a filter drops:
#   each   one for each, at once
#   twice  two for each, while less than a batch is in flight and less than a batch is kept
#   batch  as many as were started first, once those in flight could no longer fill the batch
#   round  as many as were started first, once all have finished
Refill = Literal["each", "twice", "batch", "round"]


class PartMemory(NamedTuple):
    """Holds the device memory that weights, gradients or optimizer state take. A sharded part is cut over replicas."""

    parameter_bytes: int
    sharded: bool = False


class LogitMemory(NamedTuple):
    """Holds the bytes that each logit takes, with all its copies, and the most tokens that have logits at one time."""

    infer_bytes: int
    train_bytes: int
    chunk_tokens: float = math.inf
    # The part of `infer_bytes` that goes to the entropy, which only a trained model's pass computes.
    entropy_bytes: int = 0


class Flow(NamedTuple):
    """Says how a rollout fills a batch by the clock, where it does more than decode one batch to its end."""

    # What becomes of the responses that are still running when a step has its batch.
    unfinished: Literal["awaited", "dropped", "resumed"] = "awaited"
    refill: Refill = "each"
    started_batches: float = 1.0
    # The batches that may be started and not yet trained on when the weights change.
    spare_batches: float = 0.0
    # The parts in which a trainer takes the batch, while the rollout runs on. With 0 the rollout stops at a batch.
    streamed_parts: int = 0
    # The most groups in flight, in all and on one replica.
    most_groups: float = math.inf
    most_replica_groups: float = math.inf
    # Which of its steady states is priced. The first has the shortest step, as beside a trainer that takes no time.
    period: int = 0


@dataclass(frozen=True, kw_only=True)
class EngineModel:
    """Says how one engine, as one framework drives it, spends time and memory."""

    # A trained model's state. A model that nothing trains has weights in the job's dtype.
    weights: PartMemory
    gradients: PartMemory
    optimizer: PartMemory
    # The most replicas that one copy of the sharded parts is cut over.
    shard_devices: int | None = None
    # The host memory of each parameter where the optimizer steps on the CPU, and otherwise 0.
    host_optimizer_bytes: int = 0
    # Micro-batches add to one whole fp32 gradient, which is reduced once. ZeRO reduces each into a shard.
    accumulates_gradients: bool = True
    # Every gathered weight has a gradient while the logits exist, and not only the head.
    has_gradients_beside_logits: bool = False
    # A micro-batch has room for all its sequences to reach the cap, and not only for an unlucky draw.
    sizes_for_cap: bool = False
    # Each sequence of a micro-batch is padded to the longest.
    pads_micro_batches: bool = False
    # A frozen model stays on the host, and each pass copies a layer's shard in with this many bytes a parameter.
    streamed_bytes: int = 0

    # Logits.
    logits: LogitMemory
    # The backward pass computes the logits again, because the forward pass kept none.
    recomputes_logits: bool = False
    skips_prompt_logits: bool = False

    # Kernels, and the host's time around them.
    overheads: Overheads
    driver: Driver = Driver()  # noqa: RUF009 (it is frozen)
    # These are the native runtime's GPU kernels and CUDA graphs, which are priced by their counts.
    fused_kernels: bool = False
    # Python issues each operation of a pass, which sets a floor under its time.
    has_launch_floor: bool = True
    # Attention reaches a trainer's share of the rate that serving engines reach.
    has_training_attention: bool = True
    # A profile times the native runtime's layers, which say little about a serving engine's.
    follows_profile: bool = True

    # It is a serving engine inside the native runtime's workers. Profiles and runs time it apart from the native one.
    is_hosted: bool = False

    # It holds and multiplies weights in FP8, where the job has such. Any other engine widens them as it loads.
    has_fp8: bool = False

    # One pair of GEMMs serves all the LoRA adapters beside one GEMM, and adds to its output in place.
    fuses_adapters: bool = False
    # A rank's routed experts share their adapters, which then cost next to nothing.
    shares_expert_adapters: bool = False
    # It is sent whole weights with the adapters added in, and so computes none of them.
    merges_adapters: bool = False
    # A rollout engine that is sent only adapters keeps its frozen base, and has it here while it sleeps.
    keeps_base_on: Literal["host", "device"] | None = None
    # To send its adapters, a trainer gathers all of its sharded weights at once.
    summons_whole_model: bool = False
    # What a parameter of a model with adapters takes, where that is not as in `weights`.
    base_bytes: int | None = None
    # The adapters' optimizer state is cut over the replicas, if any other's is.
    shards_adapter_state: bool = True

    # What lies between a recurrent layer's projections takes this many tokens at a time, and is repeated in the
    # backward pass. With 0 it takes them all, and keeps its tensors.
    recurrent_tile_tokens: int = 0

    # Experts.
    expert_cut: ExpertCut = "spare_ranks"
    expert_tp: int | None = None
    # All of a rank's experts run in one kernel, and not in two GEMMs each.
    fuses_experts: bool = False
    # Experts run as the model's own code has them, which can be much slower than is priced.
    runs_models_own_experts: bool = False
    # All of a rank's experts are one weight, and so have one gradient.
    stacks_experts: bool = False
    # Sequence parallelism does not divide the input that a layer of experts keeps.
    experts_keep_whole_input: bool = False
    # A layer of experts keeps its routing for the backward pass, in place of each expert's output.
    experts_keep_routing: bool = False

    # Communication.
    one_shot_all_reduce: bool = False
    # With more TP ranks than KV heads, q, k and v are cut through their heads and then gathered.
    gathers_qkv: bool = False
    # Under `cp`, q, k and v are each copied and sent on their own, and KV heads are repeated until `cp` divides them.
    trades_heads: bool = False
    # Inference too keeps a communicator over its replicas.
    always_has_replica_group: bool = False
    # NCCL's buffers for direct sends are priced: between stages, between holders of experts, and for transfers.
    has_peer_buffers: bool = False
    # All models live in one process on each device, which has one group for each set of ranks.
    shares_communicators: bool = False

    # With more TP ranks than KV heads, each rank holds the weights of a whole one.
    repeats_kv_heads: bool = False
    # The vocabulary is padded to a multiple of this before it is cut.
    vocab_multiple: int = 1

    # Generation.
    page_tokens: int
    most_running_sequences: int
    # The largest batch that a CUDA graph decodes. Python issues each operation of a larger one.
    most_graphed_sequences: float = math.inf
    # A sequence is admitted only if the KV cache has room for it to grow.
    reserves_growth: bool = False
    # Recurrent states have a part of the cache to themselves, which is set before generation starts.
    splits_cache: bool = False
    # A prompt's samples start from one recurrent state. Otherwise each prefills the prompt, and has its own pages.
    shares_recurrent_prompts: bool = True
    # Each drafted token has a recurrent state of its own, to go back to.
    has_state_per_draft: bool = False
    # Beside layers that see everything, those with a window give up the pages that lie behind it.
    frees_windows: bool = False
    # Every pipeline stage takes its turn in an engine step, even with nothing to decode.
    lock_step_pipeline: bool = False
    # Holders of experts agree on the size of each engine step.
    agrees_on_step_size: bool = False
    # What an unfused sampler reads and writes for each logit's noise.
    noise_traffic_bytes: int = 0
    # What each rank holds for each logit of the whole vocabulary, for all the sequences of an engine step.
    gathered_logit_bytes: int = 0
    # What its CUDA graphs keep, where they are not priced by their tensors.
    graphs_bytes: float = 0.0
    # It gives up its weights and its KV cache while other calls run.
    sleeps: bool = True
    # It has the framework's rollout pool, and not its model's.
    in_rollout_pool: bool = False
    # The fraction of a device that a config gives it covers activations, beside weights and the KV cache.
    fraction_covers_activations: bool = False
    # It does not start unless its KV cache holds one sequence of its own context length.
    needs_cache_for_context: bool = False
    # realplan's controller fills the batches and its workers draft, both in host memory.
    has_native_rollouts: bool = False
    flow: Flow | None = None
    # The layers of a trained drafter, which run with the head once for each drafted token. With 0 the host drafts.
    drafter_layers: int = 0
    # It drafts for every batch of up to this many sequences, whether or not that pays. None is the native rule.
    most_drafting_sequences: float | None = None

    def memory_of(self, part: Part) -> PartMemory:
        return {"weights": self.weights, "gradients": self.gradients, "optimizer": self.optimizer}[part]

    @property
    def gathers_weights(self) -> bool:
        """Say whether each pass must first gather a layer's weights from their shards."""
        return self.weights.sharded

    def in_pages(self, tokens: Values) -> Values:
        """Return the tokens of KV cache that this many tokens of one sequence take up."""
        return np.ceil(tokens / self.page_tokens) * self.page_tokens
