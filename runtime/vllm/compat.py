"""Holds every reach into vLLM's internals. Only workers import it."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from vllm import LLMEngine
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.model_loader import reload
from vllm.utils import flashinfer
from vllm.v1.engine import core


def prepare_vllm() -> None:
    """Patch vLLM for the rest of this process's life."""
    # An engine that ends would destroy torch's default group, and with it all of the worker's.
    core.cleanup_dist_env_and_memory = _forget_groups
    # Unless FlashInfer's kernels are installed, vLLM asks NVIDIA's server whether it could download them.
    flashinfer.has_nvidia_artifactory = flashinfer.has_flashinfer_cubin


def _forget_groups() -> None:
    parallel_state.destroy_model_parallel()
    parallel_state._WORLD = parallel_state._NODE_COUNT = None
    gc.collect()


@contextmanager
def as_world(replica: list[int], groups: Sequence[dist.ProcessGroup]) -> Iterator[None]:
    """Let an engine that starts in this block take one replica for the whole world, and borrow the worker's groups.

    Those are the replica's and one of this device alone, each for the device and for the host. vLLM would make its own,
    which hangs unless every worker does, and would give them message queues, which listen on ports and go unused.
    """
    place, size_of = replica.index(dist.get_rank()), dist.get_world_size
    by_kind = {(group.size(), dist.get_backend(group)): group for group in groups}

    class Borrowing(parallel_state.GroupCoordinator):  # type: ignore[misc]
        def __init__(self, group_ranks: list[list[int]], **options: Any) -> None:
            own = [[replica[rank] for rank in ranks] for ranks in group_ranks if place in ranks]
            super().__init__(own, **options | {"use_message_queue_broadcaster": False})

        def destroy(self) -> None:
            if self.device_communicator:
                self.device_communicator.destroy()

    with (
        mock.patch.object(parallel_state, "GroupCoordinator", Borrowing),
        mock.patch.object(dist, "new_group", lambda ranks, backend, **_: by_kind[len(ranks), backend]),
        mock.patch.object(dist, "get_world_size", lambda group=None: size_of(group) if group else len(replica)),
    ):
        yield


def begin_update(engine: LLMEngine, model: torch.nn.Module) -> None:
    """Give every parameter the layout that vLLM's loaders write, in the memory that it has."""
    with set_current_vllm_config(engine.vllm_config):
        reload.start_reload(model)


def finish_update(engine: LLMEngine, model: torch.nn.Module, place: torch.device) -> None:
    """Let vLLM's loader finish as it does after reading files. Most kernels for experts have it repack theirs."""
    with set_current_vllm_config(engine.vllm_config):
        reload.finish_reload(model, engine.model_config, place)


def drain(engine: LLMEngine) -> None:
    """Finish the steps that are in flight for requests that have ended. vLLM keeps its cache until then."""
    inner = engine.engine_core.engine_core
    while inner.scheduler.has_requests() or inner.batch_queue:
        engine.step()


def shut_down(engine: LLMEngine) -> None:
    engine.engine_core.shutdown()
