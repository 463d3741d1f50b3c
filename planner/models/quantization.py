"""Reads how a checkpoint's weights are stored from its config's `quantization_config`."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from realplan.planner.io.section import Section
from realplan.planner.models.shape import Shape

Format = Literal["fp8", "mxfp4", "nvfp4", "int8", "int4", "other"]

# The rows and columns of a matrix that share one scale, in DeepSeek's scheme and in those that follow it.
BLOCK = 128

# Each tool has its own name for the list of the modules that it left alone.
_EXCLUSIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_ATTENTION = re.compile(r"(self|linear)_attn(\W*$|\.[qo]_proj)")


class Quantization(Section):
    """Describes a checkpoint whose layers' matrices have fewer than 16 bits. Embeddings and norms keep theirs."""

    shorthand: ClassVar[str] = "format"

    format: Format
    # Whether attention was left in 16 bits, so that only the routed experts are sure to have fewer.
    experts_only: bool = False
    # Whether each block of a matrix has a scale, in place of each row or the whole.
    in_blocks: bool = False

    def cut_obstacle(self, shape: Shape, tp: int, ep: int | None) -> str | None:
        """Say why serving engines cannot cut these weights so: a rank's part of an MLP must be whole blocks."""
        widths = {} if self.experts_only else {shape.unrouted_ffn(kind): "MLP" for kind in shape.layer_kinds}
        if shape.experts and ep == 1:
            widths[shape.experts.ffn] = "expert"
        for width, part in widths.items():
            if self.in_blocks and tp > 1 and width % (tp * BLOCK):
                return (
                    f"tp {tp} cuts an {part} of width {width:,} through the blocks of {BLOCK} in which FP8 is scaled; "
                    f"choose another tp{', or spread the experts with ep' if part == 'expert' else ''}"
                )
        return None


def quantization_of(config: Mapping[str, Any]) -> Quantization | None:
    """Return what a language model's config says of its weights. A scheme that is not known, or mixed, is "other"."""
    if not (scheme := config.get("quantization_config")):
        return None
    if not isinstance(scheme, Mapping):
        return Quantization(format="other")
    excluded = [str(name) for key in _EXCLUSIONS if isinstance(scheme.get(key), list) for name in scheme[key]]
    experts_only, in_blocks = any(map(_ATTENTION.search, excluded)), bool(scheme.get("weight_block_size"))
    return Quantization(format=_format(scheme), experts_only=experts_only, in_blocks=in_blocks)


def _format(scheme: Mapping[str, Any]) -> Format:
    names = {str(scheme.get(key)).lower() for key in ("quant_method", "quant_algo")}
    named: dict[str, Format] = {"fp8": "fp8", "fbgemm_fp8": "fp8", "mxfp4": "mxfp4", "nvfp4": "nvfp4"}
    if formats := [named[name] for name in named if name in names]:
        return formats[0]
    if names & {"awq", "gptq"}:
        return _of_weights({"type": "int", "num_bits": scheme.get("bits")})
    groups = scheme.get("config_groups")
    each = groups.values() if isinstance(groups, Mapping) else ()
    found = {_of_weights(group.get("weights") if isinstance(group, Mapping) else None) for group in each}
    return found.pop() if len(found) == 1 else "other"


def _of_weights(weights: Any) -> Format:
    """Return the format that compressed-tensors describes by a type, a number of bits and a group's size."""
    match weights:
        case {"type": "float", "num_bits": 8}:
            return "fp8"
        case {"type": "float", "num_bits": 4}:
            return "nvfp4" if weights.get("group_size") == 16 else "mxfp4"
        case {"type": "int", "num_bits": 8}:
            return "int8"
        case {"type": "int", "num_bits": 4}:
            return "int4"
    return "other"
