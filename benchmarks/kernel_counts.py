"""Counts what the GPU path launches, waits for and moves, by playing a real worker on meta tensors. No GPU is used.

A torch operation or a Triton launch counts as one kernel, which reads or writes each of its tensors once.
"""

import argparse
import json
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Run
from realplan.runtime.generation import native, sampling, scheduler
from realplan.runtime.rehearsal import player
from realplan.runtime.rehearsal.recording import Recording
from realplan.runtime.rehearsal.script import script_of
from realplan.runtime.rehearsal.tensors import MetaTensors, tensors_in

DENSE, MIXTURE, HYBRID = "llama-3-8b", "qwen3-30b-a3b", "qwen3.5-0.8b"
# Few long sequences, so that attention is split over the context, and a further kernel joins the parts.
SEQUENCES, PROMPT_TOKENS = 8, 4096
TARGETS = {"dense_layer_kernels": 12, "step_waits": 2, "sampling_bytes": 16}

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}
_GEMMS = {"mm", "addmm", "addmm_"}


@dataclass
class Tally:
    kernels: int = 0
    waits: int = 0
    # Apart from the GEMMs, which the cost model prices by themselves.
    moved_bytes: int = 0


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def launch(self, *args, **keywords):
        self.tally.kernels += 1
        self.tally.moved_bytes += sum(tensor.nbytes for tensor in tensors_in([args, [*keywords.values()]]))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation._opname
        result = operation(*args, **kwargs)
        tensors = [tensor for tensor in tensors_in([args, result]) if tensor.is_meta or tensor.ndim]
        if operation.is_view or name in _ALLOCATIONS or not any(tensor.is_meta for tensor in tensors):
            return result
        if name == "_local_scalar_dense" or not all(tensor.is_meta for tensor in tensors):
            is_queued = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
            self.tally.waits += not is_queued
        elif name in _GEMMS:
            self.tally.kernels += 1
        else:
            self.launch(tensors)
        return result


@contextmanager
def counting():
    with Counter() as counter, mock.patch.object(triton.JITFunction, "run", counter.launch):
        yield counter.tally


@contextmanager
def loaded(model, response_tokens):
    """Yield a worker that holds the model on one GPU, and its instruction to generate."""
    job = {
        "algorithm": "grpo",
        "models": {"actor": model, "reward": "unused.py:reward"},
        "cluster": {"device": "h100", "devices_per_node": 1},
        "batch": {"prompts": SEQUENCES // 2, "samples_per_prompt": 2},
        "lengths": {"prompt": PROMPT_TOKENS, "response": response_tokens},
    }
    calls = {"default": {"devices": 0}, "actor_generate": {"devices": 0, "kv_cache_gib": 4}}
    plan = realplan.load_plan({"job": job, "calls": calls})
    script, recording = script_of(CostModel(plan.job), plan.program), Recording()
    order = next(order for order in script.body if isinstance(order.instruction, Run))
    with player.opened(script, 0, MetaTensors(recording.collective), recording) as worker:
        for earlier in (*script.prologue, *script.body[: script.body.index(order)]):
            player.perform(worker, earlier)
        yield worker, order


def decoding(model):
    """Return the kernels of one layer, and the tally of one step, as the difference that one more token makes."""
    tallies = []
    for response_tokens in (3, 4):
        with loaded(model, response_tokens) as (worker, order), counting() as tally:
            marks, layer = [], worker.copies[order.instruction.copy].model.decoder.layers[1]
            layer.register_forward_pre_hook(lambda *_, marks=marks, tally=tally: marks.append(tally.kernels))
            layer.register_forward_hook(lambda *_, marks=marks, tally=tally: marks.append(tally.kernels))
            with mock.patch.object(native, "Scheduler", scheduler.Scheduler):
                player.perform(worker, order)
            tallies.append(tally)
    shorter, longer = tallies
    return marks[-1] - marks[-2], Tally(longer.kernels - shorter.kernels, longer.waits - shorter.waits)


def logit_traffic():
    """Return the bytes a logit that sampling moves, and that log-probabilities move forward and backward."""
    with loaded(DENSE, 3) as (worker, order):
        model = worker.copies[order.instruction.copy].model
        vocabulary, rows = model.vocabulary(), model.empty_hidden(SEQUENCES)[:, 0].requires_grad_()
        keys = torch.empty(SEQUENCES, dtype=torch.long, device=model.place)
        with counting() as drawing, torch.no_grad():
            sampling.sample(vocabulary, rows, keys, worker.job.sampling)
        with counting() as forward:
            logprobs, _ = vocabulary.logprobs(rows, keys, 1.0)
        with counting() as backward:
            logprobs.sum().backward()
    # The gradient's kernel writes over the logits that it has read, so it passes that one tensor twice.
    backward.moved_bytes += SEQUENCES * model.shape.vocab * rows.itemsize
    return [tally.moved_bytes / (SEQUENCES * model.shape.vocab) for tally in (drawing, forward, backward)]


def counts():
    player.prepare_process()
    (dense_kernels, step), (expert_kernels, _) = decoding(DENSE), decoding(MIXTURE)
    drawing, forward, backward = logit_traffic()
    return {
        "dense_layer_kernels": dense_kernels,
        "expert_layer_kernels": expert_kernels,
        "recurrent_layer_kernels": decoding(HYBRID)[0],
        "step_kernels": step.kernels,
        "step_waits": step.waits,
        "sampling_bytes": round(drawing, 2),
        "logprobs_forward_bytes": round(forward, 2),
        "logprobs_backward_bytes": round(backward, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json, found = parser.parse_args().json, counts()
    lines = (
        f"{name}: {count:g}" + (f"; target at most {TARGETS[name]}" if name in TARGETS else "")
        for name, count in found.items()
    )
    print(json.dumps(found) if as_json else "\n".join(lines))
    if missed := [name for name, most in TARGETS.items() if found[name] > most]:
        raise SystemExit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
