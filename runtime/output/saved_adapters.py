"""Writes trained LoRA adapters as a folder that peft's `PeftModel.from_pretrained` loads."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from realplan.planner.io.files import write_text
from realplan.planner.spec.job import Job
from realplan.planner.spec.peft_folder import CONFIG_NAME
from realplan.runtime.data.adapter_files import ADAPTERS_NAME, adapter_sizes, path_in, stored_name
from realplan.runtime.data.model_source import ModelSource


def write_adapters(folder: Path, adapters: Mapping[str, Tensor], job: Job, step: int) -> None:
    tensors = {stored_name(job.models.actor, weight): tensor for weight, tensor in adapters.items()}
    save_file(tensors, folder / ADAPTERS_NAME, {"format": "pt", "step": str(step)})


def step_of_adapters(folder: Path) -> int:
    with safe_open(folder / ADAPTERS_NAME, "numpy") as file:
        return int(file.metadata()["step"])


def complete_adapters(folder: Path, job: Job, base: ModelSource, tokenizer: Any) -> None:
    """Add the config and the tokenizer to a folder that has the adapters' tensors."""
    actor, shape = job.models.actor, job.shapes["actor"]
    assert shape.lora
    alpha = shape.lora.alpha or shape.lora.scale * shape.lora.rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": actor.name or str(base.folder),
        "r": shape.lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        # Whole names, since peft would find their ends in a tower and in routed experts too.
        "target_modules": list(
            dict.fromkeys(path_in(actor, weight).rsplit(".", 2)[0] for weight in adapter_sizes(shape))
        ),
    }
    write_text(folder / CONFIG_NAME, json.dumps(config, indent=2))
    shutil.copymode(folder / CONFIG_NAME, folder / ADAPTERS_NAME)  # safetensors writes for the owner alone.
    tokenizer.save_pretrained(folder)
