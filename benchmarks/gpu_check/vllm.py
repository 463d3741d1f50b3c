"""vLLM beside the runtime's own generator, in bf16 and on the same weights: log-probabilities, speed and memory.

vLLM is filled by reallocation, sleeps, and is filled again with other weights, as in a run.
"""

import random
import time
from dataclasses import replace

import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.machine import ask
from realplan.planner.program.instructions import Run
from realplan.planner.program.lowering import WEIGHTS
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.output.health import LARGE_LOGPROB_GAP
from realplan.runtime.vllm.installation import installation_obstacle

MODELS = {"llama-3-8b": 8, "qwen3-30b-a3b": 2}
LEAST_FREED_SHARE = 0.95


def check(machine, findings):
    if obstacle := installation_obstacle(machine.is_cpu):
        findings.skip(obstacle)
        return
    sequences, prompt_tokens, response_tokens = (3, 40, 8) if machine.is_cpu else (128, 512, 256)
    limit, cases = LARGE_LOGPROB_GAP["bf16"], [(name, 1) for name in MODELS]
    if machine.is_cpu or torch.cuda.device_count() > 1:
        cases.append((cases[0][0], 2))
    with machine.workers(cases[-1][1]) as use:
        for name, tp in cases:
            job = models.job_of(name, machine.cluster(tp), sequences, prompt_tokens, response_tokens)
            with findings.guard(label := f"{name} with vLLM at tp {tp}"):
                found = ask(use, compare_engines, job, models.shape_of(job, layers=MODELS[name]), tp)
                findings.at_most(f"{label}, our worst gap to the trainer in nats", found["own_gap"], limit)
                findings.at_most(f"{label}, vLLM's", found["gaps"][0], limit)
                findings.at_most(f"{label}, vLLM's after sleeping and new weights", found["gaps"][1], limit)
                findings.at_least(f"{label}, vLLM's to other weights, on purpose", found["stale_gap"], 2 * limit)
                findings.note(f"{label}, share of first tokens that both drew", found["same_share"])
                findings.note(f"{label}, our tokens a second on one device", found["own_token_s"])
                findings.note(f"{label}, vLLM's over that, waking included", found["token_s"] / found["own_token_s"])
                if not machine.is_cpu:
                    findings.at_least(f"{label}, share of its weights freed", found["freed_share"], LEAST_FREED_SHARE)


def compare_engines(process, job, shape, tp):
    """The first device has the trainer's weights, and answers."""
    from realplan.runtime.data.numerics import Numerics
    from realplan.runtime.device.exchange import Exchange
    from realplan.runtime.generation.decoder import Decoder
    from realplan.runtime.generation.engine import generate
    from realplan.runtime.vllm.launch import start_vllm
    from realplan.runtime.vllm.settings import VllmSettings
    from realplan.runtime.worker.reallocation import Reallocation

    device, source = process.device, Layout(range(1), 1, (shape.layers,))
    layout = Layout(range(tp), tp, (job.shapes["actor"].layers,), engine="vllm")
    run = Run(job.dataflow.generator, layout, options=Options(micro_batch_tokens=8192, kv_cache_gib=8))
    settings = replace(VllmSettings.of(job, run, Numerics.of(shape)), shape=shape, dtype="bf16")
    process.groups.of_layout(source)
    if not (held := start_vllm(settings, device, process.groups, is_refilled=True)):
        return None
    model = None if device.index else models.random_model(process, shape)
    transfers = transfers_of(shape, source, layout, tp, device.index)
    lengths = random.Random(0).choices(range(job.lengths.prompt.max // 2, job.lengths.prompt.max), k=run.call.sequences)
    found, rollouts = {"gaps": []}, []
    for _ in range(2):
        if model and rollouts:
            model.output_layer.weight.data.neg_()
            model.decoder.layers[0].self_attention.linear_qkv.weight.data.neg_()
            found["stale_gap"] = models.worst_gap(model, rollouts)
        held.restore(WEIGHTS)
        Reallocation(Exchange(device, process.groups.transfers), transfers, model, held.model).finish()
        rollouts, start_s = models.random_rollouts(shape, lengths), time.perf_counter()
        generate(held.engine(run, job, (), None), rollouts)
        found["token_s"] = _tokens(rollouts) / (time.perf_counter() - start_s)
        free_bytes = device.free_bytes()
        held.release(WEIGHTS, write_back=False)
        if model:
            found["freed_share"] = tp * (device.free_bytes() - free_bytes) / sum(it.nbytes for it in model.parameters())
            found["gaps"].append(models.worst_gap(model, rollouts))
    held.model.close()
    if not model:
        return None
    decoder = Decoder(model)
    for _ in range(2):
        start_s = time.perf_counter()
        own = models.generated(decoder, job, lengths, stop_tokens=())
        found["own_token_s"] = _tokens(own) / (time.perf_counter() - start_s)
    same = sum(ours.response[0] == theirs.response[0] for ours, theirs in zip(own, rollouts, strict=True))
    return found | {"own_gap": models.worst_gap(model, own), "same_share": same / len(own)}


def _tokens(rollouts):
    return sum(len(rollout.response) for rollout in rollouts)
