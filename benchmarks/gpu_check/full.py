"""Runs GRPO on a real model's shape, under a plan that is predicted to just fit, and that no profile has priced."""

import gc
import math
import random
from bisect import bisect
from statistics import median

import torch

import realplan
from benchmarks.gpu_check import models
from benchmarks.gpu_check.machine import ask
from realplan.planner.spec.lengths import LEVELS
from realplan.planner.units import GIB
from realplan.runtime.output.metrics import VERL_TIMINGS
from tests import tiny

MODEL, STEPS = "qwen2.5-1.5b", 4
_TOKEN_STEP = 512


def check(machine, findings):
    with machine.workers(1) as use:
        plan = _fullest_plan(_job(machine, use))
        predicted = plan.predict()
        steps = machine.train(use, plan, "run")[1:]
        tensors_gib, reserved_gib, outside_gib = ask(use, peaks_gib)
    for name, call in predicted.calls.items():
        measured_s = median(line[f"timing_s/{VERL_TIMINGS[name]}"] for line in steps)
        findings.note(f"{name}, predicted over the measured {measured_s:.3g} s", call.time_s / measured_s)
    measured_s, (low_s, high_s) = median(line["timing_s/step"] for line in steps), predicted.step_range_s
    findings.note(f"the step, predicted over the measured {measured_s:.3g} s", predicted.step_s / measured_s)
    findings.note("the decoder's gap to the trainer", max(line["actor/logprob_gap"] for line in steps))
    if machine.is_cpu:
        return
    findings.at_least("the step over the low end of its range", measured_s / low_s, 1)
    findings.at_most("the step over the high end of its range", measured_s / high_s, 1)
    findings.at_most(f"tensors of {tensors_gib:.1f} GiB over the predicted", tensors_gib / predicted.peak_tensor_gib, 1)
    findings.note("the allocator's memory over its tensors", reserved_gib / tensors_gib)
    findings.note("GiB outside the allocator", outside_gib)
    used_gib = reserved_gib + outside_gib
    findings.at_most(f"all {used_gib:.1f} GiB over the predicted", used_gib / predicted.peak_memory_gib, 1)


def _job(machine, use):
    """A share of the vocabulary stops a response, so that lengths are geometric."""
    prompts, prompt_tokens, mean, longest = (2, 16, 8, 32) if machine.is_cpu else (32, 128, 400, 1536)
    inputs, shape = machine.scratch, models.shape_of(models.job_of(MODEL, machine.cluster(1), 1, 1, 1))
    ask(use, save_random_model, inputs / "actor", shape)
    words = random.Random(0).choices
    rows = [{"prompt": " ".join(words(tiny.WORDS[1:], k=prompt_tokens))} for _ in range(prompts * STEPS)]
    (inputs / "rewards.py").write_text(tiny.REWARD_SOURCE)
    percentiles = [min(longest, 1 + round(-mean * math.log(max(1 - level, 1e-9)))) for level in LEVELS]
    return {
        "algorithm": "grpo",
        "models": {"actor": str(inputs / "actor"), "reward": f"{inputs}/rewards.py:even_share"},
        "cluster": machine.cluster(1),
        "batch": {"prompts": prompts, "samples_per_prompt": 8},
        "lengths": {"prompt": prompt_tokens, "response": {"percentiles": percentiles, "max": longest}},
        "data": str(tiny.write_lines(inputs / "prompts.jsonl", rows)),
        "sampling": {"stop": list(range(shape.vocab // mean))},
        "training": {"steps": STEPS},
    }


def _fullest_plan(job):
    """Return the plan with the largest micro-batches in training that fit."""

    def plan_of(tokens):
        calls = {"default": {"devices": 0}, "actor_train": {"devices": 0, "micro_batch_tokens": tokens}}
        calls["actor_train"]["recompute"] = "none"
        return realplan.load_plan({"job": job, "calls": calls})

    loaded = realplan.load_job(job)
    sizes = range(loaded.lengths.longest, int(loaded.batch.samples * loaded.lengths.mean), _TOKEN_STEP)
    return plan_of(sizes[bisect(sizes, False, key=lambda tokens: not plan_of(tokens).predict().fits) - 1])


def save_random_model(process, folder, shape):
    sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.hidden, "intermediate_size": shape.ffn}
    sizes |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
    sizes |= {"vocab_size": shape.vocab, "tie_word_embeddings": shape.tied_embeddings}
    with process.device.place:
        tiny.save_model(folder, "llama", **sizes, initializer_range=0.02, dtype="bfloat16")
    gc.collect()
    process.device.release_cache()


def peaks_gib(process):
    """Return the most that tensors and torch's allocator have held, and what is in use outside that allocator now."""
    if process.device.is_cpu:
        return 0, 0, 0
    free, total = torch.cuda.mem_get_info()
    outside = total - free - torch.cuda.memory_reserved()
    return torch.cuda.max_memory_allocated() / GIB, torch.cuda.max_memory_reserved() / GIB, outside / GIB
