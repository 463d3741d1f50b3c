"""Makes a folder of trained weights a model that `from_pretrained` loads as it did the original."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from realplan.planner.io.files import write_text
from realplan.planner.models.hf_config import read_config
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.data.tensor_layout import in_files
from realplan.runtime.data.weight_files import INDEX_NAME, Weights

_COPIED_FILES = (
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def complete_model(
    folder: Path, files: dict[str, str], source: ModelSource, tokenizer: Any, dtype: str, step: int
) -> None:
    """Add all that the original has beside the trained tensors. `files` has the file of each of those."""
    files = files | _copy_untrained(source.weights, folder)
    size_bytes = sum((folder / name).stat().st_size for name in set(files.values()))
    index = {"metadata": {"total_size": size_bytes, "step": step}, "weight_map": dict(sorted(files.items()))}
    write_text(folder / INDEX_NAME, json.dumps(index, indent=2))
    for name in set(files.values()):
        shutil.copymode(folder / INDEX_NAME, folder / name)  # safetensors writes for the owner alone.
    config = _with_dtype(read_config(source.folder), "float32" if dtype == "fp32" else "bfloat16")
    write_text(folder / "config.json", json.dumps(config, indent=2))
    for name in _COPIED_FILES:
        if (source.folder / name).exists():
            shutil.copyfile(source.folder / name, folder / name)
    tokenizer.save_pretrained(folder)


def _copy_untrained(weights: Weights, folder: Path) -> dict[str, str]:
    """Write the tensors that are not trained, each in the precision that it has, and return their files."""
    files: dict[str, str] = {}
    for number, names in enumerate(in_files(weights.untrained, value_bytes=4)):
        file = f"model-untrained-{number:03}.safetensors"
        save_file({name: weights.read(name) for name in names}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    return files


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    result = {key: value for key, value in config.items() if key != "torch_dtype"} | {"dtype": dtype}
    return result | {"text_config": _with_dtype(config["text_config"], dtype)} if "text_config" in config else result
