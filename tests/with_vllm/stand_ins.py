"""Plain torch in place of vLLM's compiled code, so that the wheel that users run on GPUs runs here.

Its scheduler, prefix cache, model runner, models, loaders and sampler are its own. These stand-ins are as unforgiving
as a GPU: experts are repacked, memory that sleeps is gone, and it comes back full of NaN.
"""

import dataclasses
import functools

import torch
import torch.nn.functional as functional
from triton.runtime import interpreter
from vllm.config import CompilationMode
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.worker.cpu_worker import CPUWorker


def store(keys, values, key_pages, value_pages, slots, *_):
    pages, places = slots // key_pages.shape[2], slots % key_pages.shape[2]
    for pool, rows in ((key_pages, keys), (value_pages, values)):
        pool[pages, :, places] = rows[: len(slots)]


def attend(queries, key_pages, value_pages, out, starts, lengths, scale, is_causal, slopes, window, tables, cap, *_):
    assert is_causal
    assert slopes is None
    assert not cap
    page_tokens = key_pages.shape[2]
    for first, stop, length, table in zip(starts.tolist(), starts[1:].tolist(), lengths.tolist(), tables, strict=False):
        asking = torch.arange(length - (stop - first), length)
        # The pages behind a window may have gone to other sequences.
        seen = torch.arange(max(0, int(asking[0]) - window + 1) if window > 0 else 0, length)
        keys, values = (
            pool[table[seen // page_tokens].long(), :, seen % page_tokens] for pool in (key_pages, value_pages)
        )
        distance = asking[:, None] - seen
        mask = (distance >= 0) & (distance < window) if window > 0 else distance >= 0
        heads_first = (tensor.transpose(0, 1) for tensor in (queries[first:stop], keys, values))
        attended = functional.scaled_dot_product_attention(*heads_first, mask, scale=scale, enable_gqa=True)
        out[first:stop] = attended.transpose(0, 1)


def pack_experts(backend, w13_weight, w2_weight, **_):
    """It runs where the GPUs' kernels repack, after each update. vLLM's CPU kernel would do so only at the start."""
    return w13_weight.flip(1), w2_weight.flip(1)


def run_experts(out, rows, gate_up, down, gate_up_bias, down_bias, shares, chosen, skips_shares, activation, isa):
    assert (gate_up_bias, down_bias, skips_shares, activation) == (None, None, False, "silu")
    gate, up = torch.einsum("th,tkfh->tkf", rows, gate_up.flip(1)[chosen.long()]).chunk(2, dim=-1)
    each = torch.einsum("tkf,tkhf->tkh", functional.silu(gate) * up, down.flip(1)[chosen.long()])
    out.copy_((each * shares[..., None]).sum(dim=1))


class Pools:
    """Stands for vLLM's allocator, whose pools sleep and wake by their tags."""

    def __init__(self, worker):
        self._runner, self.asleep = worker.model_runner, {}

    def storages(self, tag):
        tensors = self._runner.model.parameters() if tag == "weights" else self._runner.kv_caches
        return list({id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}.values())

    def sleep(self, tag, keeps):
        if tag not in self.asleep:
            self.asleep[tag] = [(it, it.nbytes(), it.clone() if keeps else None) for it in self.storages(tag)]
            for storage, _, _ in self.asleep[tag]:
                storage.resize_(0)

    def wake(self, tag):
        for storage, size_bytes, kept in self.asleep.pop(tag):
            storage.resize_(size_bytes)
            _ = storage.fill_(0xFF) if kept is None else storage.copy_(kept)


def sleep(worker, level):
    worker.pools.sleep("weights", keeps=level == 1)
    worker.pools.sleep("kv_cache", keeps=False)


def wake_up(worker, tags):
    for tag in tags or list(worker.pools.asleep):
        worker.pools.wake(tag)


def discard(worker, tags):
    for tag in tags:
        worker.pools.sleep(tag, keeps=False)


@functools.cache
def install():
    operators = {
        "init_cpu_memory_env": lambda nodes: None,
        "get_scheduler_metadata": lambda *_: torch.empty(0),
        "cpu_attn_reshape_and_cache": store,
        "cpu_attention_with_kv_cache": attend,
        "cpu_fused_moe": run_experts,
    }
    for name, operator in operators.items():
        setattr(torch.ops._C, name, operator)
    unquantized_fused_moe_method.convert_to_unquantized_kernel_format = pack_experts
    CPUUnquantizedExperts.process_weights_after_loading = lambda experts, layer: None
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda cls: [])
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda kv_cache_spec=None: [16])
    CPUWorker.pools = functools.cached_property(Pools)
    CPUWorker.pools.__set_name__(CPUWorker, "pools")
    CPUWorker.sleep, CPUWorker.wake_up, CPUWorker.discard = sleep, wake_up, discard
    CpuPlatform.is_sleep_mode_available = lambda platform: True
    # The interpreter's checks for overflow are a quarter of its time.
    interpreter.interpreter_builder.options = dataclasses.replace(
        interpreter.interpreter_builder.options, sanitize_overflow=False
    )
    # Each architecture would otherwise cost each worker a second import of vLLM.
    registry._run_in_subprocess = lambda inspect: inspect()
    for_cpus, init_device = CpuPlatform.check_and_update_config, CPUWorker.init_device

    def configure(platform, config):
        """Schedule a step ahead, as on GPUs, and use none of the other compiled operators."""
        is_ahead = config.scheduler_config.async_scheduling
        for_cpus(config)
        config.scheduler_config.async_scheduling = is_ahead
        config.compilation_config.mode, config.compilation_config.custom_ops = CompilationMode.NONE, ["none"]
        config.kernel_config.enable_jit_warmup = False

    def keep_set_num_threads(worker):
        set_num_threads = torch.set_num_threads
        init_device(worker)
        torch.set_num_threads = set_num_threads

    CpuPlatform.check_and_update_config, CPUWorker.init_device = classmethod(configure), keep_set_num_threads
