"""Adapters that peft itself makes, loads and trains. It imports nothing from realplan."""

import json
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM


def save_peft(base, folder, **config):
    """Unless the config says otherwise, each linear layer of the blocks gets an adapter. Their Bs are not zero."""
    torch.manual_seed(5)
    model = AutoModelForCausalLM.from_pretrained(base)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    targets = [name for name in linear if "_proj" in name]
    settings = {"r": 3, "lora_alpha": 5, "target_modules": targets, "init_lora_weights": False} | config
    get_peft_model(model, LoraConfig(**settings)).save_pretrained(folder)
    # peft shortens a long list to the names' ends, which on loading it finds in routed experts too.
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"target_modules": settings["target_modules"]}))
    return folder


def load_peft(base, folder, kind=AutoModelForCausalLM):
    """peft only warns of an adapter that the folder lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return PeftModel.from_pretrained(kind.from_pretrained(base), folder, is_trainable=True)


def adapters_of(model):
    return {name.replace(".default", ""): values for name, values in model.named_parameters() if values.requires_grad}


def adapters_in(folder):
    return load_file(folder / "adapter_model.safetensors")


def with_adapters(plain, folder):
    """Make a plain algorithm train these adapters in place of its actor's weights."""
    plain.actor = load_peft(plain.job["models"]["actor"], folder)
    parameters = list(adapters_of(plain.actor).values())
    plain.optimizers["actor"] = plain.adamw(parameters, plain.job["training"]["learning_rate"])
    return plain
