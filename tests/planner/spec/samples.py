"""Small jobs, plans and profiles that plan without any weights."""

import pytest
import yaml

import realplan
from realplan.planner.cost.profile.file import PROFILE_FORMAT, ModelTables, Profile

CONFIG = {
    "num_hidden_layers": 6,
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 100,
}


def job(**changes):
    return {
        "algorithm": "ppo",
        "models": {"actor": "qwen3-0.6b"},
        "cluster": {"device": "h100", "devices_per_node": 8},
        "batch": {"prompts": 64},
        "lengths": {"prompt": 128, "response": 256},
        **changes,
    }


def plan(calls=None, **changes):
    return {"job": job(), "calls": {"default": {"devices": "0-7"}, **(calls or {})}, **changes}


def profile_of(document, **changes):
    """A profile that matches the job, and leaves every figure to the preset."""
    loaded = realplan.load_job(document)
    models = [ModelTables(shape=shape, tables=()) for shape in loaded.shapes.values()]
    keys = {"device": loaded.cluster.device_name, "dtype": loaded.dtype, "hardware": "none", "host_memory_gib": 512}
    return Profile(**{"format": PROFILE_FORMAT, **keys, "models": models, "links": (), **changes})


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else yaml.safe_dump(content), encoding="utf-8")
    return path


def refusal(load, *arguments, **keywords):
    """The message with which the input is refused. It is a single line."""
    with pytest.raises(realplan.InputError) as caught:
        load(*arguments, **keywords)
    assert "\n" not in str(caught.value)
    return str(caught.value)
