"""Holds one rank of a vLLM replica: its engine, its parameters, and whether they are on the device."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor
from vllm import EngineArgs, LLMEngine, envs

from realplan.planner.errors import RunError
from realplan.planner.io.files import write_text
from realplan.planner.program.sharding.vllm import vllm_parameter_sizes
from realplan.runtime.checkpoints.manifest import digest
from realplan.runtime.device.device import Device, torch_dtype
from realplan.runtime.vllm import compat
from realplan.runtime.vllm.drafts import DraftCounter
from realplan.runtime.vllm.sampling import ComputedLogits, KeyedSampler
from realplan.runtime.vllm.settings import VllmSettings

# vLLM's levels of sleep.
_PAUSED, _WEIGHTS_ON_HOST, _WEIGHTS_DISCARDED = range(3)


class VllmShard:
    """Implements `Shard` on vLLM's own parameters. Their addresses never change, so its CUDA graphs stay valid.

    A step of training wakes the weights, begins an update and writes them, wakes the cache, generates, and then
    frees the cache and the weights.
    """

    def __init__(
        self,
        settings: VllmSettings,
        device: Device,
        groups: ProcessGroupCollection,
        host_groups: Sequence[dist.ProcessGroup],
    ) -> None:
        self.shape, self.layout, self.device, self.groups = settings.shape, settings.layout, device, groups
        self.sampler, self.drafts = _sampler(settings, device, alone=groups.pp), DraftCounter()
        compat.prepare_vllm()
        replica, borrowed = self.layout.group(device.index, "tp"), [*host_groups, groups.tp, groups.pp]
        folder = _model_folder(settings, device)
        with compat.as_world(replica, borrowed):
            arguments = EngineArgs(folder, logits_processors=[self.sampler.processor()], **settings.engine_arguments())
            self.engine = LLMEngine.from_engine_args(arguments, stat_loggers=[lambda *_: self.drafts])
        self._model: torch.nn.Module = self.engine.apply_model(lambda model: model)[0]
        self.begin_update()
        if mismatch := self._mismatch(torch_dtype(settings.dtype)):
            self.close()
            raise RunError(f"{mismatch}; generate with engine: megatron")
        self.free_weights()

    def get_parameter(self, target: str) -> Tensor:
        parameter = self._model.get_parameter(target).data
        return parameter.view(-1, parameter.shape[-1]) if parameter.ndim == 3 else parameter

    def wake_weights(self) -> None:
        self.engine.wake_up(["weights"])

    def offload_weights(self) -> None:
        self.engine.sleep(_WEIGHTS_ON_HOST)

    def free_weights(self) -> None:
        self.engine.sleep(_WEIGHTS_DISCARDED)

    def begin_update(self) -> None:
        """Let the parameters be written as the shard map has them. All must be, before the engine generates."""
        compat.begin_update(self.engine, self._model)
        self._is_updating = True

    def finish_update(self) -> None:
        """Make what was written ready to generate with, and forget all that earlier weights computed."""
        if self._is_updating:
            compat.finish_update(self.engine, self._model, self.device.place)
            self._is_updating = False
        if not self.engine.reset_prefix_cache():
            raise RunError("vLLM could not reset its prefix cache, and would mix the old weights with the new")

    def wake_cache(self) -> None:
        self.engine.wake_up(["kv_cache"])

    def free_cache(self) -> None:
        compat.drain(self.engine)
        self.engine.sleep(_PAUSED)
        self.engine.release_kv_cache_memory()

    def close(self) -> None:
        """Give back all memory, and let another engine start in this process.

        It needs room to wake for a moment, because vLLM's allocator would unmap sleeping memory a second time.
        """
        self.engine.wake_up()
        del self._model
        compat.shut_down(self.engine)

    def _mismatch(self, dtype: torch.dtype) -> str | None:
        """Name a parameter that the shard map does not describe, and that a reallocation would fill wrongly."""
        sizes = vllm_parameter_sizes(self.shape, self.layout.tp, self.layout.rank(self.device.index, "tp"))
        expected = {name: f"{list(size)} of {dtype}" for name, size in sizes.items()}
        parameters = {name: self.get_parameter(name) for name, _ in self._model.named_parameters()}
        found = {name: f"{list(it.shape)} of {it.dtype}" for name, it in parameters.items()}
        for name in expected | found:
            if found.get(name) != expected.get(name):
                return (
                    f"vLLM's {name} is {found.get(name, 'absent')}, and in realplan's shard map it is "
                    f"{expected.get(name, 'absent')}"
                )
        return None


def _model_folder(settings: VllmSettings, device: Device) -> str:
    """Write the model's config where a later run will too, since the folder's name keys what vLLM has compiled.

    Each device has its own, or replicas would write the same files at once.
    """
    config = settings.model_config()
    folder = Path(envs.VLLM_CACHE_ROOT, "realplan", f"{digest(config)[:16]}-{device.index}")
    write_text(folder / "config.json", json.dumps(config))
    return str(folder)


def _sampler(settings: VllmSettings, device: Device, alone: dist.ProcessGroup) -> KeyedSampler:
    vocab, padding_ids = settings.shape.vocab, settings.numerics.padding_ids
    padding = torch.tensor(padding_ids, device=device.place) if padding_ids else None
    kernels = device.kernels(torch_dtype(settings.dtype))
    vocabulary = ComputedLogits(torch.empty(vocab, 0), range(vocab), alone, kernels, padding)
    return KeyedSampler(device, vocabulary, settings.sampling)
