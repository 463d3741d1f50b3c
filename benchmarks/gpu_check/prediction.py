"""Profiles, searches and runs PPO, and compares its time and its memory with the prediction and the rehearsal."""

from statistics import median

import torch
from transformers import AutoTokenizer

import realplan
from benchmarks.runtime_memory import peak_of, tensor_readings
from realplan.planner.units import GIB
from realplan.runtime.output.metrics import VERL_TIMINGS
from tests import tiny

# Half a billion parameters: enough for kernels, and not their launches, to take the time.
GPU_SHAPE = {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
GPU_SHAPE |= {"num_key_value_heads": 8, "head_dim": 128}
CPU_SHAPE = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64}
# A CPU's cores also serve the controller, and whatever else the machine is doing.
GPU_TIME_TOLERANCE, CPU_TIME_TOLERANCE = 0.15, 0.2


def check(machine, findings):
    job, inputs = _job(machine), machine.scratch
    plan = realplan.search(job, minutes=0.25, profile=realplan.profile(job, out=inputs / "profile.json"))
    print(plan)
    predicted, steps = plan.predict(), realplan.run(plan, out=inputs / "run")[1:]
    for name, call in predicted.calls.items():
        measured_s = median(line[f"timing_s/{VERL_TIMINGS[name]}"] for line in steps)
        findings.note(f"{name}, predicted over the measured {measured_s:.3g} s", call.time_s / measured_s)
    measured_s = median(line["timing_s/step"] for line in steps)
    tolerance = CPU_TIME_TOLERANCE if machine.is_cpu else GPU_TIME_TOLERANCE
    findings.at_most(f"error of a step of {measured_s:.3g} s", abs(predicted.step_s / measured_s - 1), tolerance)

    peak_gib = peak_of(tensor_readings(plan)) / GIB
    findings.at_most(f"peak of {peak_gib:.3g} GiB over the predicted", peak_gib / predicted.peak_tensor_gib, 1)
    findings.at_most("error of the rehearsed peak", abs(realplan.rehearse(plan).peak_tensor_gib / peak_gib - 1), 0.05)


def _job(machine):
    inputs, devices = tiny.save_inputs(machine.scratch), 2 if machine.is_cpu else torch.cuda.device_count()
    shape = CPU_SHAPE if machine.is_cpu else GPU_SHAPE
    actor = tiny.save_model(inputs / "timed", **shape, initializer_range=0.02, eos_token_id=None)
    # With no end token, responses are as long as planned.
    AutoTokenizer.from_pretrained(actor, eos_token=None).save_pretrained(actor)
    (inputs / "length.py").write_text("def length(solution_str): return len(solution_str) / 1000")
    return {
        "algorithm": "ppo",
        "models": {"actor": str(actor), "reward": f"{inputs}/length.py:length"},
        "cluster": machine.cluster(devices),
        "batch": {"prompts": (8 if machine.is_cpu else 64) * devices, "minibatches": 2},
        "lengths": {"prompt": {"mean": 4.5, "max": 8}, "response": 64 if machine.is_cpu else 256},
        "data": str(inputs / "prompts.jsonl"),
        "training": {"steps": 6},
    }
