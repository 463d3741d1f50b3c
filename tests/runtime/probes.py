"""Requests that tests send to the shared workers, to look at models outside any program."""

from dataclasses import dataclass, replace
from functools import partial

import torch

import realplan
from realplan.planner.program.instructions import Run
from realplan.planner.program.sharding.shard_map import shard_map
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.spec.call_entry import PARTS
from realplan.planner.spec.placement import Options
from realplan.planner.spec.training import Training
from realplan.runtime.data.model_source import find_source
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.samples.sample import Sample


def job_of(folder, **changes):
    job = {
        "algorithm": "generate",
        "models": {"actor": str(folder)},
        "cluster": {"device": "cpu", "devices_per_node": 4},
        "batch": {"prompts": 1},
        "lengths": {"prompt": 32, "response": 32},
    }
    return realplan.load_job(job | changes)


@dataclass(frozen=True)
class Checkpoint:
    shape: object
    source: object
    dtype: torch.dtype = torch.float32

    @classmethod
    def of(cls, folder):
        job = job_of(folder)
        return cls(job.shapes["actor"], find_source(job, "actor"))

    def in_bf16(self):
        return replace(self, dtype=torch.bfloat16)


def ask(pool, probe, *arguments):
    """The answers of the devices that have one."""
    request = Request(remote(probe, *arguments))
    return [answer for answer in pool(lambda workers: workers.ask_all(request)) if answer is not None]


def load_all(model, checkpoint):
    from realplan.runtime.model.adapter_weights import load_adapters
    from realplan.runtime.model.weights import load_weights

    load_weights(model, checkpoint.source, seed=0)
    if model.shape.lora:
        load_adapters(model, checkpoint.source.adapters, seed=0)


def build(process, checkpoint, layout, load=True):
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.model.gpt import ModelShard

    groups = process.groups.of_layout(layout)
    if groups is None:
        return None
    model = ModelShard(checkpoint.shape, checkpoint.source.numerics, layout, groups, process.device, checkpoint.dtype)
    megatron_compat.apply_options(model, Options())
    for parameter in model.parameters():
        parameter.data.fill_(7.0)
    if load:
        load_all(model, checkpoint)
    return model


@torch.no_grad()
def logits(process, checkpoint, layout, sequences):
    from realplan.planner.program.pipeline.schedules import forward_only
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.passes.executor import Stage, run_stage

    model, results = build(process, checkpoint, layout), []
    if model is None:
        return None
    tokens = torch.tensor([token for sequence in sequences for token in sequence])

    def forward(task, received):
        hidden = model(tokens, model.packing([len(sequence) for sequence in sequences]), received)
        results.append(model.vocabulary().logits(hidden[:, 0]).float().numpy() if model.post_process else None)
        return hidden

    with megatron_compat.as_global_groups(model.groups):
        run_stage(Stage(model, lambda task: len(tokens), forward), forward_only("", 1))
    return results[0] if model.position.replica == 0 else None


def trainable(process, checkpoint, layout):
    from realplan.runtime.model.model_copy import ModelCopy
    from realplan.runtime.model.optimizer import Optimizer

    if model := build(process, checkpoint, layout, load=False):
        optimizer = Optimizer(
            model, Training(max_grad_norm=1e9, weight_decay=0.1), partial(load_all, model, checkpoint)
        )
        return ModelCopy(model, process.device, optimizer)
    return None


def update(held, checkpoint, options, sequences, learning_rate):
    """Descend on the summed log-probabilities, and return Megatron's norm of their gradient."""
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.passes.micro_batch import run_passes

    model, optimizer, layout = held.model, held.optimizer, held.model.layout
    samples = [Sample(index, 0, 1, len(sequence) - 1) for index, sequence in enumerate(sequences)]
    micro_batches = [[sample] for sample in samples[model.position.replica :: layout.dp]]
    run = Run(job_of(checkpoint.source.folder, algorithm="sft").dataflow["actor_train"], layout, options=options)
    tokens = dict(enumerate(map(torch.tensor, sequences)))
    megatron_compat.apply_options(model, options)
    with megatron_compat.as_global_groups(model.groups):
        optimizer.clear_gradients()
        run_passes(model, run, micro_batches, tokens, lambda readout: readout.per_response_token(1.0)[0].sum())
        optimizer.reduce_gradients(1)
        return optimizer.step(learning_rate)


def gradients(process, checkpoint, layout, options, sequences):
    """Of the summed log-probabilities, as (weight, box, values) for each trained piece; and Megatron's norm of them."""
    from realplan.runtime.model.weights import slices

    if not (held := trainable(process, checkpoint, layout)):
        return None
    model, norm = held.model, update(held, checkpoint, options, sequences, 0.0)
    pieces = shard_map(checkpoint.shape, layout, process.device.index)
    return norm, [
        (
            piece.weight,
            slices(piece.box),
            model.get_parameter(piece.parameter).main_grad[slices(piece.local_box)].numpy(),
        )
        for piece in pieces
        if piece.is_adapter or not checkpoint.shape.lora
    ]


def changed_by_training(process, checkpoint, layout, updates):
    """For each piece, whether it is an adapter, has changed, has a gradient and has moments. It is offloaded often."""
    from realplan.runtime.model.weights import part_of

    fresh, held = build(process, checkpoint, layout), trainable(process, checkpoint, layout)
    for _ in range(updates):
        update(held, checkpoint, Options(), [[1, 2, 3, 4]], 1e-2)
        held.release(PARTS, write_back=True)
        held.restore(PARTS)
    with_state, facts = {parameter for parameter, _, _ in held.optimizer.shards()}, set()
    for piece in shard_map(checkpoint.shape, layout, process.device.index):
        before, after = (part_of(model, piece.parameter, piece.local_box) for model in (fresh, held.model))
        parameter = held.model.get_parameter(piece.parameter)
        has_gradient = hasattr(parameter, "main_grad") or parameter.grad is not None
        facts.add((piece.is_adapter, not before.equal(after), has_gradient, parameter in with_state))
    return facts


def save(process, checkpoint, layout, folder):
    from realplan.runtime.model.weights import save_weights

    model = build(process, checkpoint, layout)
    return model and save_weights(
        model, Exchange(process.device, process.groups.transfers), folder, checkpoint.source.weights.layout
    )


def reallocate(process, checkpoint, source, target, bucket_bytes):
    """The target's parameters that differ from ones loaded from the files, and the most memory that moving took."""
    from realplan.runtime.worker.reallocation import Reallocation

    make = partial(build, process, checkpoint)
    old, new, expected = make(source), make(target, load=False), make(target)
    transfers = transfers_of(checkpoint.shape, source, target, 2, process.device.index)
    exchange, meter = Exchange(process.device, process.groups.transfers, bucket_bytes), MemoryMeter(process.device)
    with meter.watch("reallocation"):
        Reallocation(exchange, transfers, old, new).finish()
    pairs = expected.named_parameters() if new else ()
    return [name for name, own in pairs if not torch.equal(own, new.get_parameter(name))], meter.readings[0].peak_bytes
