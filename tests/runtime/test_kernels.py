"""The fused kernels: run under Triton's interpreter against the plain ones, and compiled for each kind of GPU."""

import importlib
import pkgutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from realplan.runtime.device.device import Device
from realplan.runtime.kernels.plain import PLAIN
from tests.runtime import probes
from tests.runtime.kernel_cases import CASES, Inputs, Sizes, error_of

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")

ATTENTION = ["decoding_attention", "short_span_attention", "prefill_attention"]
# For these, the interpreter's kernels are torch's or the plain ones, and only gpu-check can tell anything.
ONLY_ON_A_GPU = {"sequence_attention", "rms_norm"}
# What an L40S or an RTX 4090 gives one block, which is the least among current GPUs.
SHARED_MEMORY_BYTES = 99 * 1024


@pytest.mark.parametrize("name", sorted(CASES.keys() - ONLY_ON_A_GPU))
def test_a_fused_kernel_matches_the_plain_one(fused_pool, name):
    assert probes.ask(fused_pool, error_of, name, Sizes(), torch.float32)[0] < 1e-5


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize(
    "sizes",
    [
        Sizes(sequences=9, longest=40, group=1, page_tokens=1),
        Sizes(sequences=2, longest=300, kv_heads=1, group=20, head_dim=128, page_tokens=5),
    ],
    ids=["ungrouped heads on pages of one token", "a group above the least tile"],
)
def test_attention_matches_in_other_shapes(fused_pool, name, sizes):
    assert probes.ask(fused_pool, error_of, name, sizes, torch.float32)[0] < 1e-5


def error_when_sequences_overwrite_the_first(process):
    def overwriting(batch):
        return lambda *arguments: attention(batch)(*arguments).roll(1, dims=0)

    attention = process.device.kernels(torch.float32).paged_attention
    return error_of(process, "decoding_attention", Sizes(longest=20), torch.float32, paged_attention=overwriting)


def test_the_comparison_notices_a_result_in_another_sequences_row(fused_pool):
    assert probes.ask(fused_pool, error_when_sequences_overwrite_the_first)[0] > 0.5


def test_an_expert_without_rows_gets_no_gradient_whatever_torch_leaves_there():
    from realplan.runtime.kernels.fused import libraries

    weights = torch.ones(3, 2, 2, requires_grad=True)
    with mock.patch.object(libraries.layers, "grouped_linear", lambda rows, weights, counts: weights * 7):
        libraries.grouped_linear(torch.ones(4, 2), weights, torch.tensor([1, 0, 3])).sum().backward()
    assert weights.grad.sum(dim=(1, 2)).tolist() == [28, 0, 28]


def compile_launches(architecture, sizes, dtype, names):
    """Run the cases with every launch turned into a compilation for that GPU, and return the compiled kernels."""
    from triton.backends.compiler import GPUTarget

    from realplan.runtime.kernels.fused import FUSED

    compiled, run = [], triton.JITFunction.run
    gpu = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )

    def compile_only(kernel, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    with (
        mock.patch.object(triton.runtime.driver, "_active", gpu),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        for name in names:
            CASES[name](replace(FUSED, add_product=PLAIN.add_product), Inputs(Device(0, 1, True), sizes, dtype, dtype))
    return compiled


def our_kernels():
    from realplan.runtime.kernels import fused

    modules = [
        importlib.import_module(f"{fused.__name__}.{found.name}") for found in pkgutil.iter_modules(fused.__path__)
    ]
    return {name for module in modules for name, value in vars(module).items() if is_kernel(name, value)}


def is_kernel(name, value):
    return isinstance(value, triton.JITFunction) and name.endswith("_kernel")


@pytest.mark.parametrize("architecture", [80, 90, 100], ids="sm_{}".format)
@pytest.mark.slow
def test_every_kernel_compiles(architecture, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    llama = Sizes(group=4, head_dim=128, hidden=1024)
    compiled = compile_launches(architecture, llama, torch.bfloat16, CASES.keys() - ONLY_ON_A_GPU)
    compiled += compile_launches(architecture, replace(llama, longest=64), torch.float32, ATTENTION[:1])
    compiled += compile_launches(architecture, replace(llama, longest=64, head_dim=256), torch.bfloat16, ATTENTION)
    names = {kernel.name for kernel in compiled}
    assert names > our_kernels()
    assert sum("swiglu" in name for name in names) == 2
    assert sum("rms_norm" in name for name in names) == 2
    for kernel in compiled:
        assert f".target sm_{architecture}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES, kernel.name
