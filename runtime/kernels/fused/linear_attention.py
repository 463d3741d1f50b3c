"""Computes the delta rule with flash-linear-attention, which is optional."""

from importlib.metadata import distributions
from importlib.util import find_spec

import torch
import torch.nn.functional as functional
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from realplan.runtime.kernels.interface import DeltaInputs, Tile

# Earlier ones refuse to train on Hopper with any current Triton.
_OLDEST_RELEASE = "0.5.2"


def is_usable() -> bool:
    """Say whether it is installed, and can train here. On Hopper it refuses to, with older Triton and no TileLang."""
    installed = (found for name in ("fla-core", "flash-linear-attention") for found in distributions(name=name))
    if not any(TorchVersion(found.version) >= _OLDEST_RELEASE for found in installed):
        return False
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    return not is_hopper or TorchVersion(triton.__version__) >= "3.7.1" or bool(find_spec("tilelang"))


def delta_rule(inputs: DeltaInputs, tile: Tile, state: Tensor | None) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, log_decay, strength = (values[None] for values in inputs)
    later_sequences = len(tile.borders) - 2
    borders = torch.tensor(tile.borders) if later_sequences else None
    output, states = chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=strength,
        initial_state=None if state is None else functional.pad(state[None], (0,) * 7 + (later_sequences,)),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=None if borders is None else borders.to(value.device, non_blocking=True),
        cu_seqlens_cpu=borders,
    )
    # A view would keep every sequence's state alive.
    return output[0], states[-1].clone()
