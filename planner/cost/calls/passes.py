"""Prices inference and training, which send packed micro-batches through a pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from realplan.planner.cost.calls.communication import (
    backward_difference_s,
    block_collectives,
    blocks_communication_s,
    combine_s,
    fsdp_gather_s,
    reduction_s,
    streaming_s,
    zero_reduction_s,
)
from realplan.planner.cost.calls.context_split import longer_scan_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.workload import dispatch_s, padded_length, replica_sequences, replica_tokens
from realplan.planner.cost.layers.calibrated import LayerCosts
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.cost.values import Values
from realplan.planner.spec.call_entry import Recompute
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.stages import Stages, summed

# Issuing a collective takes Python as long as this many other operations.
COLLECTIVE_OPERATIONS = 2
# An optimizer on the host reads four fp32 values a parameter and writes three. The whole node's rate is an assumption.
HOST_STEP_TRAFFIC_BYTES = 28
HOST_MEMORY_BYTE_S = 100e9


@dataclass(frozen=True)
class StageTimes:
    """Holds one micro-batch's time in each kind of layer, and in passing from one stage to the next."""

    stages: Stages
    embedding_s: Values
    blocks_s: Sequence[Values]
    head_s: Values
    send_s: Values

    @cached_property
    def latency_s(self) -> Values:
        """Return one micro-batch's time through all the stages."""
        sends_s = (len(self.stages.counts) - 1) * self.send_s
        return self.embedding_s + summed(self.stages.total, self.blocks_s) + self.head_s + sends_s

    @cached_property
    def slowest_s(self) -> Values:
        counts = self.stages.counts
        if len(counts) == 1:
            return self.latency_s
        first_s = summed(counts[0], self.blocks_s) + self.embedding_s
        last_s = summed(counts[-1], self.blocks_s) + self.head_s
        fullest_s = (summed(each, self.blocks_s) for each in self.stages.fullest)
        return reduce(np.maximum, fullest_s, np.maximum(first_s, last_s)) + self.send_s

    def stages_s(self) -> list[Values]:
        times = [summed(counts, self.blocks_s) + self.send_s for counts in self.stages.counts]
        times[0] = times[0] + self.embedding_s
        times[-1] = times[-1] + self.head_s
        return times

    def pipeline_s(self, micro_batches: Values) -> Values:
        """Return the time in which one micro-batch passes every stage, and the rest follow at the slowest's pace."""
        return self.latency_s + (micro_batches - 1) * self.slowest_s


@dataclass(frozen=True)
class TrainingTimes:
    """Holds the times of a train call.

    `both` is a micro-batch's forward and backward pass. The figures in seconds are of a whole step, and `optimizer_s`
    has all that lies outside the passes.
    """

    updates: int
    micro_batches: Values
    forward: StageTimes
    both: StageTimes
    optimizer_s: Values

    @property
    def passes_s(self) -> Values:
        return self.updates * self.both.pipeline_s(self.micro_batches)

    @property
    def busy_s(self) -> Values:
        """Return the part of the passes in which a stage works, in the mean over the stages."""
        all_stages_s = self.both.latency_s + self.both.send_s
        return self.updates * self.micro_batches * all_stages_s / len(self.both.stages.counts)


def inference_time_s(layouts: LayoutBatch, call: Call, micro_batches: Values, sequence_parallel: bool) -> Values:
    batch = _MicroBatch.of(layouts, call, micro_batches, sequence_parallel)
    return dispatch_s(layouts, call) + batch.forward().pipeline_s(micro_batches)


def training_times(
    layouts: LayoutBatch, call: Call, micro_batches: Values, recomputes: list[Recompute], sequence_parallel: bool
) -> list[TrainingTimes]:
    """Return the times of a train call with each kind of recomputation."""
    job, batch = layouts.costs.job, _MicroBatch.of(layouts, call, micro_batches, sequence_parallel)
    updates = job.batch.minibatches * job.algorithm.update_epochs
    forward, boths = batch.forward_and_backward(recomputes)
    optimizer_s = updates * _update_s(layouts) + dispatch_s(layouts, call)
    return [TrainingTimes(updates, micro_batches, forward, both, optimizer_s) for both in boths]


@dataclass(frozen=True)
class _MicroBatch:
    layouts: LayoutBatch
    tokens: Values
    context: Values
    sequence_parallel: bool

    @classmethod
    def of(cls, layouts: LayoutBatch, call: Call, micro_batches: Values, sequence_parallel: bool) -> "_MicroBatch":
        all_tokens, context = replica_tokens(layouts, call)
        if layouts.engine.pads_micro_batches:
            sequences = replica_sequences(layouts, call)
            padded = padded_length(layouts.costs.job.lengths, sequences / micro_batches)
            all_tokens, context = np.maximum(all_tokens, sequences * padded), np.maximum(context, padded)
        return cls(layouts, all_tokens / micro_batches / layouts.cp, context, sequence_parallel)

    def forward(self) -> StageTimes:
        return self._forward(self._blocks_s("block_forward_s"))

    def forward_and_backward(self, recomputes: list[Recompute]) -> tuple[StageTimes, list[StageTimes]]:
        """Return the times of the forward pass alone, and of both passes with each kind of recomputation."""
        layouts, layers = self.layouts, self.layouts.layers
        forward_s = self._blocks_s("block_forward_s")
        backward_s = self._blocks_s("block_backward_s", backward_difference_s(*self._communicating))
        forward = self._forward(forward_s)
        embedding_s = forward.embedding_s + layers("embedding_backward_s", self.tokens)
        head_s = forward.head_s + self._head_s("head_backward_s") + combine_s(*self._communicating)
        trained_share = sum(layouts.fullest_trained_stage) / sum(layouts.fullest_stage)

        def with_recomputed(recompute: Recompute) -> StageTimes:
            # Fused attention keeps no scores and computes them again anyway, which is all that `selective` asks.
            later_s = list(map(np.add, backward_s, forward_s)) if recompute == "full" else backward_s
            # FSDP gathers the weights again, and scatters the trained ones' gradients in fp32.
            later_s = self._beside_gathers(later_s, gathers=1 + trained_share * 4 / layouts.costs.job.value_bytes)
            blocks_s = list(map(np.add, forward.blocks_s, later_s))
            first_s = embedding_s + 2 * trained_share * self._ends_gather_s()
            return StageTimes(layouts.stages, first_s, blocks_s, head_s, 2 * forward.send_s)

        return forward, [with_recomputed(recompute) for recompute in recomputes]

    @property
    def _communicating(self) -> tuple[LayoutBatch, Values, bool]:
        return self.layouts, self.tokens, self.sequence_parallel

    @cached_property
    def _communication_s(self) -> list[Values]:
        return blocks_communication_s(*self._communicating)

    def _forward(self, blocks_s: list[Values]) -> StageTimes:
        layouts, tokens = self.layouts, self.tokens
        embedding_s = layouts.layers("embedding_forward_s", tokens) + combine_s(*self._communicating)
        return StageTimes(
            layouts.stages,
            embedding_s=embedding_s + self._ends_gather_s() + layouts.engine.overheads.micro_batch_s,
            blocks_s=self._beside_gathers(blocks_s, gathers=1),
            head_s=self._head_s("head_forward_s"),
            send_s=layouts.stage_send_s(layouts.hidden_bytes(tokens) / (layouts.tp if self.sequence_parallel else 1)),
        )

    def _blocks_s(self, quantity: LayerQuantity, more_s: Values = 0.0) -> list[Values]:
        """Return each kind of block's time, in which a mixer or an MLP communicates `more_s` longer than forward."""
        return [
            self._block_s(layer, quantity, communication_s + layer.roofline.block.parts * more_s)
            for layer, communication_s in zip(self.layouts.blocks, self._communication_s, strict=True)
        ]

    def _block_s(self, layer: LayerCosts, quantity: LayerQuantity, communication_s: Values) -> Values:
        """Return a block's time on the device, or Python's to issue it if that is longer.

        A profile includes the latter.
        """
        layouts, roofline = self.layouts, layer.roofline
        passes = 2 if quantity == "block_backward_s" else 1
        time_s = roofline.value(quantity, self.tokens, self.context)
        if self.sequence_parallel:
            time_s = np.maximum(time_s - passes * (1 - 1 / layouts.tp) * roofline.unsharded_s(self.tokens), time_s / 2)
        time_s = time_s * layer.correction(quantity, self.tokens, self.context) + communication_s
        if layouts.cp > 1:
            time_s = time_s + longer_scan_s(layouts, roofline.block, self.tokens, self.context, is_backward=passes > 1)
        if layer.measured:
            return time_s
        collectives = block_collectives(layouts, roofline.block, self.sequence_parallel)
        operations = roofline.operations + COLLECTIVE_OPERATIONS * collectives
        return np.maximum(time_s, roofline.launch_s(passes * operations)) + layouts.engine.overheads.block_wait_s

    def _head_s(self, quantity: LayerQuantity) -> Values:
        """Return the head's time. A scalar head costs as little as an embedding lookup."""
        layouts, lengths = self.layouts, self.layouts.costs.job.lengths
        if layouts.shape.scalar_head:
            return layouts.layers("embedding_forward_s", self.tokens)
        share = lengths.response.moment(1) / lengths.mean if layouts.engine.skips_prompt_logits else 1.0
        rows = self.tokens * share
        if layouts.cp > 1:
            # Ranks take runs of the tokens, so with few sequences one of them has nothing but a response.
            rows = np.clip(share * lengths.mean, rows, self.tokens)
        return layouts.layers(quantity, rows)

    def _beside_gathers(self, blocks_s: list[Values], gathers: float) -> list[Values]:
        """Return each kind of block's time with its gathers.

        FSDP moves one block's weights while it computes another's, and the two slow each other. A copy from the host
        slows nothing, but the block waits for it.
        """
        layouts, times_s = self.layouts, []
        if not layouts.engine.gathers_weights:
            return blocks_s
        for layer, compute_s in zip(layouts.blocks, blocks_s, strict=True):
            parameters = layer.roofline.block_parameters
            moving_s = gathers * fsdp_gather_s(layouts, parameters)
            exposed_s = layouts.engine.overheads.exposed_share * np.minimum(compute_s, moving_s)
            times_s.append(np.maximum(compute_s, moving_s + streaming_s(layouts, parameters)) + exposed_s)
        return times_s

    def _ends_gather_s(self) -> Values:
        """Return the time of FSDP's first gather, which nothing hides.

        It brings the embedding, the head and a block.
        """
        layouts = self.layouts
        if not layouts.engine.gathers_weights:
            return 0.0
        parameters = layouts.ends_parameters + layouts.largest_block_parameters
        return streaming_s(layouts, parameters) + fsdp_gather_s(layouts, parameters)


def _host_step_s(layouts: LayoutBatch) -> Values:
    """Return the time of an optimizer step on the CPU.

    Gradients go down and weights come up, and a node's devices share its memory's bandwidth.
    """
    job, parameters = layouts.costs.job, layouts.optimized_parameters
    on_node = np.minimum(np.ceil(layouts.size / (layouts.spread_nodes or 1)), job.cluster.devices_per_node)
    copies_s = layouts.costs.network.host.time_s(parameters * (4 + job.value_bytes))
    return copies_s + on_node * parameters * HOST_STEP_TRAFFIC_BYTES / HOST_MEMORY_BYTE_S


def _update_s(layouts: LayoutBatch) -> Values:
    """Clear and reduce the gradients, step this device's share of the weights, and gather them."""
    time_s = layouts.layers("optimizer_step_s", layouts.optimized_parameters)
    if layouts.engine.host_optimizer_bytes:
        time_s = _host_step_s(layouts)
    if not layouts.engine.accumulates_gradients:
        return time_s + zero_reduction_s(layouts)
    return (
        time_s + layouts.costs.network.local.time_s(4 * sum(layouts.fullest_trained_stage)) / 2 + reduction_s(layouts)
    )
