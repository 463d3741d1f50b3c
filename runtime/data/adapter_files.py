"""Says how peft's file of LoRA adapters names the shard map's tensors, and checks one against a model."""

import re
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import weight_sizes
from realplan.planner.spec.models import Model
from realplan.planner.spec.peft_folder import PREFIXES
from realplan.runtime.data.tensor_layout import Size

ADAPTERS_NAME = "adapter_model.safetensors"
# peft wraps a model twice.
_WRAPPERS = "base_model.model."
_STORED_PREFIX = re.compile(rf"^{re.escape(_WRAPPERS)}({'|'.join(map(re.escape, PREFIXES))})(?=layers\.)")


@dataclass(frozen=True)
class AdapterFile:
    """Holds the adapters that a run starts from."""

    path: Path
    # The file's name for each of the shard map's tensors.
    names: dict[str, str]


def adapter_sizes(shape: Shape) -> dict[str, Size]:
    base = weight_sizes(shape.with_lora(None))
    return {weight: size for weight, size in weight_sizes(shape).items() if weight not in base}


def path_in(model: Model, weight: str) -> str:
    """Return the name of a tensor in the model that transformers builds, which need not be that in its files."""
    return PREFIXES[bool(model.towers)] + weight.removeprefix("model.")


def stored_name(model: Model, weight: str) -> str:
    return _WRAPPERS + path_in(model, weight)


def find_adapters(folder: Path, shape: Shape) -> AdapterFile:
    """Check that a peft folder holds exactly a shape's adapters.

    Raises ValueError, with what follows the model's name in a message.
    """
    path, needed = folder / ADAPTERS_NAME, adapter_sizes(shape)
    try:
        with safe_open(path, "numpy") as file:
            sizes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"needs its adapters in safetensors, and {path} cannot be read ({error})") from None
    names = {_STORED_PREFIX.sub("model.", name): name for name in sizes}
    if others := sorted(names[weight] for weight in names.keys() - needed.keys()):
        raise ValueError(
            f"has no place for {others[0]} of {path}, since only linear layers of the language model's blocks take "
            "adapters; merge them into the base with peft, and name the result"
        )
    for weight, size in needed.items():
        if (held := sizes.get(names.get(weight, ""), "no such tensor")) != size:
            raise ValueError(f"needs {weight} of size {size}, and {path} holds {held}; check that it is of this base")
    return AdapterFile(path, names)
