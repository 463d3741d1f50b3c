"""Holds all that a rehearsal replaces in a worker: what needs a GPU, a file, or a tensor's values."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.cost.model import roofline_of
from realplan.planner.program.instructions import Run
from realplan.planner.program.limits import draft_length
from realplan.planner.program.pipeline.schedules import Message
from realplan.planner.spec.job import Job
from realplan.runtime import algorithms
from realplan.runtime.device.device import Device
from realplan.runtime.generation import native, speculation
from realplan.runtime.generation.engine import Ending, Rollout
from realplan.runtime.generation.limits import prefill_budget
from realplan.runtime.generation.scheduler import EngineStep, Scheduler, SequenceState
from realplan.runtime.generation.turns import Answer, Answerer
from realplan.runtime.kernels.interface import Kernels
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.model import layer_specs
from realplan.runtime.model.experts import MixtureOfExperts
from realplan.runtime.model.groups import Groups
from realplan.runtime.passes import executor
from realplan.runtime.protocol import Phase
from realplan.runtime.rehearsal.recording import Recording
from realplan.runtime.rehearsal.tensors import META, MetaTensors
from realplan.runtime.samples.batch import Generated
from realplan.runtime.samples.sample import Sample, Turn
from realplan.runtime.worker import generating, worker
from realplan.runtime.worker.context import WorkerContext


class MetaDevice(Device):
    """Stands for a device.

    It chooses the kernels and the limits of the device that it stands for, and its peers always agree with it.
    """

    @property
    def place(self) -> torch.device:
        return META

    def kernels(self, dtype: torch.dtype) -> Kernels:
        kernels = replace(super().kernels(dtype), grouped_linear=_GroupedLinear.apply)
        if self.is_cpu:
            return replace(kernels, noise_keys=lambda prefixes, sequences, positions: positions.long())
        # The delta rule in torch needs more memory than flash-linear-attention's, so the result holds for both.
        return replace(kernels, rms_norm=_FusedRmsNorm.apply, delta_rule=PLAIN.delta_rule)

    def in_background(self, work: Callable[[], None]) -> Future[None]:
        work()
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def host_buffer(self, size_bytes: int) -> Tensor:
        return torch.empty(1, dtype=torch.uint8).expand(size_bytes)

    def _reduce(self, numbers: Sequence[int], group: dist.ProcessGroup, operation: Any) -> list[int]:
        super()._reduce(numbers, group, operation)
        return [number * (group.size() if operation == dist.ReduceOp.SUM else 1) for number in numbers]


@contextmanager
def standing_in(job: Job, tensors: MetaTensors, recording: Recording) -> Iterator[None]:
    resize, create, transfer = torch.UntypedStorage.resize_, torch.tensor, executor._Executor._operation

    def counted_resize(storage: torch.UntypedStorage, size_bytes: int) -> None:
        resize(storage, size_bytes)
        tensors.count(storage)

    def counted_create(data: Any, device: Any = None, **options: Any) -> Tensor:
        """Create a tensor where it is counted. torch makes a meta tensor from a list where no dispatch mode sees it."""
        return create(data, **options).to(META if device == "cuda" else device)

    def named_transfer(self: Any, message: Message) -> dist.P2POp:
        """Name a transfer's task, since micro-batches of one size could change places unnoticed."""
        operation, (call, micro_batch, direction) = transfer(self, message), message.task
        operation.purpose = f" for {call} {direction} {micro_batch + 1}"  # type: ignore[attr-defined]
        return operation

    replacements: list[tuple[Any, str, Any]] = [
        (
            torch.Tensor,
            "is_cpu" if job.cluster.is_cpu else "is_cuda",
            property(lambda t: job.cluster.is_cpu or t.is_meta),
        ),
        (torch.UntypedStorage, "resize_", counted_resize),
        (torch, "tensor", counted_create),
        (torch.cuda, "get_device_capability", lambda device=None: (9, 0)),
        (torch, "segment_reduce", lambda values, _, lengths, unsafe: values[: len(lengths)].clone()),
        (torch.nn.functional, "scaled_dot_product_attention", _fused_attention),
        (dist, "batch_isend_irecv", recording.transfers),
        (executor._Executor, "_operation", named_transfer),
        (native, "Scheduler", _BriefScheduler),
        (generating, "NativeEngine", _BriefEngine),
        (speculation, "LEAST_ACCEPTANCE", 0),
        (Groups, "replicas_on_host", lambda groups, layout: None),
        (layer_specs, "MixtureOfExperts", _expected_routing(job)),
        (worker, "load_weights", lambda model, source, seed: None),
        (worker, "load_adapters", lambda model, start, seed: None),
        (worker, "SampleText", lambda setup: _Texts()),
        (generating, "Rewards", mock.Mock()),
        (generating, "Episodes", _Episodes),
        (algorithms, "custom_loss", lambda loss, prepare: algorithms.offline.SFT),
    ]
    if not job.cluster.is_cpu:
        import triton

        replacements.append((triton.JITFunction, "run", lambda *args, **keywords: None))
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


class _Texts:
    stop_strings = None

    def prompts(self, phase: Phase, samples: Sequence[Sample]) -> dict[Sample, list[int]]:
        return {sample: [sample.row] * sample.prompt_tokens for sample in samples}

    def sequences(self, phase: Phase, samples: Sequence[Sample]) -> dict[int, Tensor]:
        return {sample.id: torch.ones(sample.tokens, dtype=torch.int32) for sample in samples}

    def has_stopped(self, drawn: list[int]) -> bool:
        return True

    def ending(self, rollout: Rollout) -> Ending:
        return "done"

    def describe(self, rollout: Rollout) -> Generated:
        return Generated("", "", len(rollout.response))


class _Episodes:
    """Answers at once. The first observations are as long as can be, until they have filled a micro-batch."""

    def __init__(self, context: WorkerContext, *_: Any) -> None:
        self._lengths = context.setup.job.lengths
        self._answers: list[Answer] = []

    def answerer(self, run: Run, phase: Phase, rollouts: Sequence[Rollout]) -> Answerer:
        self._tokens_left = prefill_budget(run.options, self._lengths)
        return self

    def ask(self, rollout: Rollout) -> None:
        room = self._lengths.response.max - len(rollout.response) - 1
        tokens = max(0, room) if self._tokens_left > 0 else 0
        self._tokens_left -= tokens
        turn = Turn(len(rollout.tokens) - rollout.turn_start)
        self._answers.append(Answer(rollout.sample.id, turn, [1] * tokens, done=not tokens))

    def answers(self, wait_s: float) -> list[Answer]:
        answers, self._answers = self._answers, []
        return answers

    def end(self, rollout: Rollout) -> None:
        pass

    def close(self) -> None:
        pass


class _BriefScheduler(Scheduler):
    """Ends responses once the batch is full and each stage has decoded, since the KV cache is allocated whole."""

    # So many sequences go on for two more rounds, by themselves.
    staying = 0
    _decoded = _decoded_alone = 0

    def accept(self, finished: EngineStep, tokens: Sequence[int]) -> dict[int, int]:
        self._decoded += not finished.prefill_tokens
        self._decoded_alone += self.unfinished <= self.staying and not finished.prefill_tokens
        return super().accept(finished, tokens)

    def _has_ended(self, sequence: SequenceState) -> bool:
        stages = self._limits.steps_in_flight
        is_over = self._decoded_alone >= 2 * stages if sequence.index < self.staying else self._decoded >= stages
        return is_over or super()._has_ended(sequence)


class _BriefEngine(native.NativeEngine):
    """Shrinks its batch to the one that verifies the most drafted tokens, if it drafts."""

    _scheduler: _BriefScheduler

    def wake(self, sequences: int, greedy: bool = False) -> None:
        super().wake(sequences, greedy)
        if tokens := self._run.options.draft_tokens:
            stages, is_cpu = self._run.layout.pp, self._job.cluster.is_cpu
            batches = np.arange(1, max(1, sequences // stages) + 1)
            lengths = draft_length(is_cpu, tokens, batches)
            self._scheduler.staying = stages * int(batches[np.argmax(batches * (1 + lengths) * (lengths > 0))])


def _expected_routing(job: Job) -> type[MixtureOfExperts]:
    """Return a layer in which this rank is the busiest, by as much as the cost model expects."""
    kernels = roofline_of(job, job.shapes["actor"], tp=1).kernels

    class Layer(MixtureOfExperts):
        def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
            self._rows = len(tokens) * self._experts.top_k
            return super()._route(tokens)

        def _traffic(self, counts: Tensor, arriving: Tensor) -> list[list[int]]:
            super()._traffic(counts, arriving)
            ep = self._groups.ep.size()
            totals = self._rows, int(self._rows * kernels.busiest_rank_load(self._experts.count, ep))
            return [[(total + rank) // ep for rank in range(ep)] for total in totals]

    return Layer


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool = False,
    **_: Any,
) -> Any:
    """Attend without holding all the scores, which torch would do on meta tensors and no real device does."""
    bias = None if mask is None else mask.to(query.dtype)
    return torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, is_causal=is_causal, attn_mask=bias)[0]


class _FusedRmsNorm(torch.autograd.Function):
    """Stands for one kernel each way on a GPU, which torch would take apart on meta tensors."""

    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        context.save_for_backward(values, weight, values.new_empty(values.shape[:-1], dtype=torch.float32))
        return values.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, _ = context.saved_tensors
        return gradient.contiguous() * values, torch.empty_like(weight), None


class _GroupedLinear(torch.autograd.Function):
    """Stands for a grouped GEMM, whose results' sizes do not depend on how many rows each expert has."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        context.save_for_backward(rows, weights)
        return rows @ weights[0].T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights = context.saved_tensors
        return torch.empty_like(rows), torch.empty_like(weights) if weights.requires_grad else None, None
