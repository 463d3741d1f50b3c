"""Each fused kernel against plain torch, on uneven batches with Llama-3-8B's sizes.

A CPU has only Triton's interpreter, which is slow and cannot multiply bf16, so it takes small sizes in fp32.
"""

from dataclasses import replace

import torch

from benchmarks.gpu_check.machine import ask
from tests.runtime.kernel_cases import CASES, Sizes, error_of

LLAMA_3_8B = Sizes(longest=1500, kv_heads=8, group=4, head_dim=128, hidden=4096, vocab=128_256)
BATCHES = (*range(1, 10), 200)
# Of a row, against fp32. One rounding to bf16 is up to 0.004, and a backward pass has several.
TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 1e-4}


def check(machine, findings):
    runs = [(torch.bfloat16, LLAMA_3_8B, BATCHES), (torch.float32, Sizes(), (3,))]
    if machine.is_cpu:
        runs = [(torch.float32, Sizes(longest=300, vocab=2500), (1, 2, 9))]
    with machine.workers(1, interpreted=machine.is_cpu) as use:
        for dtype, sizes, batches in runs:
            # Where the plain kernel is chosen, it would only be compared with itself.
            plain = {"sequence_attention"} if dtype == torch.float32 else set()
            plain |= {"rms_norm"} if machine.is_cpu else set()
            for name in (name for name in CASES if name not in plain):
                label = f"{name} in {dtype}"
                with findings.guard(label):
                    errors = {n: ask(use, error_of, name, replace(sizes, sequences=n), dtype) for n in batches}
                    worst = max(errors, key=errors.get)
                    findings.at_most(f"{label}, error at its worst batch of {worst}", errors[worst], TOLERANCES[dtype])
