"""Repairs Triton's interpreter, which runs the kernels on a CPU."""

from typing import Any

import triton


def allow_loops_over_tensors() -> None:
    """Let a loop's bound be a tensor under numpy 2.5, which Triton does by itself from 3.7 on."""
    if not (triton.knobs.runtime.interpret and triton.__version__.startswith("3.6.")):
        return
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def allow_ligers_norm() -> None:
    """Give Liger's RMSNorm a square root that the interpreter has. Its own comes from CUDA's library."""
    if triton.knobs.runtime.interpret:
        from liger_kernel.ops import rms_norm

        rms_norm.rsqrt = lambda values: triton.language.rsqrt(values)
