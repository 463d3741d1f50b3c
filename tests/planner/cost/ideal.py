"""A device with round figures and no overheads, on which predictions can be worked by hand."""

from dataclasses import fields

import realplan
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.hardware import fitted, fitted_steps, presets
from realplan.planner.cost.hardware.constants import Common, Driver, Overheads, Preset
from realplan.planner.cost.model import CostModel

IDEAL = Preset(**{field.name: float(field.name.endswith("share")) for field in fields(Preset)})
COMMON = Common(
    inter_node_latency_s=0, inter_node_share=1, inter_node_hop_s=0, routing_skew=0, launch_s=0, congestion_exponent=0
)
# Arithmetic alone takes time on the first, and memory traffic alone on the second.
ARITHMETIC = {"name": "arithmetic", "tflops": 1, "memory_gib": 1e6, "memory_gbyte_s": 1e9}
TRAFFIC = {"name": "traffic", "tflops": 1e9, "memory_gib": 1e6, "memory_gbyte_s": 1}

# A block has 1024 x (1024 + 2 x 256 + 1024 + 3 x 4096) weights in GEMMs, and two norms.
MODEL = {"num_hidden_layers": 4, "hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
MODEL |= {"intermediate_size": 4096, "vocab_size": 1000}
BLOCK, TABLE = 1024 * 14_848, 1024 * 1000
PARAMETERS = 4 * (BLOCK + 2048) + 2 * TABLE + 1024
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}


def idealize(monkeypatch):
    monkeypatch.setitem(presets.fitted.PRESETS, "a100", IDEAL)
    monkeypatch.setattr(fitted, "COMMON", COMMON)
    monkeypatch.setattr(fitted, "ENGINES", dict.fromkeys(fitted.ENGINES, Overheads(1, 0)))
    monkeypatch.setattr(fitted_steps, "ENGINES", dict(fitted.ENGINES))
    monkeypatch.setattr(fitted_steps, "DRIVER", Driver())


def plan(call, algorithm="sft", device=ARITHMETIC, model=None, links=1e9, **changes):
    cluster = {"device": device, "nodes": 2, "devices_per_node": 4, "intra_node_gbyte_s": links}
    job = {
        "algorithm": algorithm,
        "models": {"actor": MODEL | (model or {})},
        "cluster": cluster | {"inter_node_gbyte_s": 1e9},
        "batch": {"prompts": 8},
        "lengths": {"prompt": 256, "response": 768},
    }
    return realplan.load_plan({"job": job | changes, "calls": {"default": {"recompute": "none"} | call}})


def step_s(call, **changes):
    return plan(call, **changes).predict().step_s


def layouts(call, **changes):
    loaded = plan(call, **changes)
    return LayoutBatch.of(CostModel(loaded.job), "actor", next(iter(loaded.calls.values())).layout)


# Of one sequence of 1,024 tokens, in seconds at 1 TFLOP/s. Only the 768 of the response have logits.
GEMMS_S, ATTENTION_S, HEAD_S = 2 * 1024 * BLOCK / 1e12, 4 * 1024 * 512 * 1024 / 1e12, 2 * 768 * TABLE / 1e12
LAYER_S = 3 * GEMMS_S + 3.5 * ATTENTION_S
