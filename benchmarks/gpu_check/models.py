"""Models of real shapes with random weights, made inside a worker, and generation on them."""

import gc
import math
import random

import torch

import realplan
from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.sample import NoiseKey, Sample

_SMALL = {"hidden": 256, "heads": 4, "kv_heads": 2, "head_dim": 64, "ffn": 512, "vocab": 8192}
_SMALL_RECURRENCE = {"key_heads": 2, "value_heads": 4, "key_dim": 32, "value_dim": 32}


def job_of(model, cluster, sequences, prompt_tokens, response_tokens):
    lengths = {"prompt": prompt_tokens, "response": response_tokens}
    job = {"algorithm": "generate", "models": {"actor": model}, "cluster": cluster, "lengths": lengths}
    return realplan.load_job(job | {"batch": {"prompts": sequences}})


def shape_of(job, **changes):
    """A CPU takes a small model of the same kind."""
    shape = job.shapes["actor"]
    if job.cluster.is_cpu:
        changes |= _SMALL | {"layers": 2, "experts": shape.experts and shape.experts.model_copy(update={"ffn": 32})}
        changes["recurrence"] = shape.recurrence and shape.recurrence.model_copy(update=_SMALL_RECURRENCE)
    return shape.model_copy(update=changes)


@torch.no_grad()
def random_model(process, shape, dtype=torch.bfloat16):
    """Its attention is sharp and its logits are spread, so that a wrong key or value changes its log-probabilities."""
    from realplan.runtime.data.numerics import Numerics
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.model.gpt import ModelShard

    gc.collect()  # An earlier model refers to itself.
    torch.manual_seed(0)
    layout = Layout(range(1), 1, (shape.layers,))
    numerics, groups = Numerics.of(shape), process.groups.of_layout(layout)
    model = ModelShard(shape, numerics, layout, groups, process.device, dtype).eval()
    megatron_compat.apply_options(model, Options())
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # A state that forgot at once would hide a wrong one.
            weight.uniform_(-6, -2)
        elif weight.ndim == 1:
            is_zero_centred = shape.architecture.zero_centred_norms and "layernorm" in name
            weight.fill_((1.5 if "q_layernorm" in name or "k_layernorm" in name else 1) - is_zero_centred)
        elif "linear_proj" in name and shape.architecture.gated_attention:  # The gate halves attention's output.
            weight.normal_(std=2 / math.sqrt(weight.shape[1]))
        elif "word_embeddings" in name:
            weight.normal_()
        else:
            weight.normal_(std=(1.5 if "qkv" in name or "output_layer" in name else 1) / math.sqrt(weight.shape[1]))
    return model


def random_rollouts(shape, prompt_lengths):
    from realplan.runtime.generation.engine import Rollout

    choices = random.Random(0).choices
    return [
        Rollout(Sample(index, index, length, noise_key=NoiseKey(1, index)), choices(range(shape.vocab), k=length))
        for index, length in enumerate(prompt_lengths)
    ]


def generated(decoder, job, prompt_lengths, stop_tokens, draft_tokens=0, drafter=None):
    """Return the rollouts of random prompts with these lengths."""
    from realplan.runtime.generation.engine import generate
    from realplan.runtime.generation.native import NativeEngine
    from realplan.runtime.model import megatron_compat

    model, rollouts = decoder.model, random_rollouts(decoder.model.shape, prompt_lengths)
    # No more cache is allocated than the rollouts can fill.
    options = Options(micro_batch_tokens=8192, kv_cache_gib=1024, draft_tokens=draft_tokens)
    with megatron_compat.as_global_groups(model.groups):
        run = Run(job.dataflow.generator, model.layout, options=options)
        generate(NativeEngine(run, job, stop_tokens, decoder, drafter=drafter), rollouts)
    return rollouts


@torch.no_grad()
def worst_gap(model, rollouts):
    """Return the largest mean gap of any rollout to the trainer's log-probabilities.

    A short response counts as 8 tokens, so one token cannot fail it.
    """
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.passes.micro_batch import Readout

    gaps = []
    for rollout in rollouts:
        sample = rollout.sample._replace(response_tokens=len(rollout.response))
        tokens = torch.tensor(rollout.tokens, device=model.place)
        with megatron_compat.as_global_groups(model.groups):
            hidden = model(tokens, model.packing([len(tokens)]), None)
            trained, _ = Readout(model, [sample], tokens, hidden).per_response_token(1.0)
        gaps.append((trained.cpu() - torch.tensor(rollout.logprobs)).abs().sum() / max(8, len(trained)))
    return float(torch.stack(gaps).nan_to_num(torch.inf).max())
