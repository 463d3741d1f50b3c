"""Rare turns of generation, which need no workers."""

from types import SimpleNamespace

import torch

import realplan
from realplan.planner.spec.job import Sampling
from realplan.runtime.generation.native import _limits
from realplan.runtime.generation.sampling import sample
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.kernels.plain.sampling import gumbel_noise
from realplan.runtime.model.vocabulary import VocabularyShard

# SplitMix64 run backwards from all ones: this key gives token 3 the least noise that there is.
UNLUCKIEST_KEY = 282242682113404160


def test_the_only_token_that_truncation_keeps_is_drawn_whatever_its_noise():
    keys, logits = torch.tensor([UNLUCKIEST_KEY]), torch.tensor([[0.0], [0.0], [0.0], [30.0]])
    assert gumbel_noise(keys, range(4))[0, 3] < -2.8
    vocabulary = VocabularyShard(logits, range(4), SimpleNamespace(size=lambda: 1), PLAIN)
    tokens, _ = sample(vocabulary, torch.ones(1, 1), keys, Sampling(top_p=0.9))
    assert tokens.tolist() == [3]


def test_a_pass_prefills_no_more_than_memory_was_planned_for():
    job = {
        "algorithm": "generate",
        "models": {"actor": "llama-3-8b"},
        "cluster": {"device": "h100", "devices_per_node": 1},
        "batch": {"prompts": 2, "samples_per_prompt": 16},
        "lengths": {"prompt": 32, "response": {"mean": 2000, "max": 32768}},
    }
    entries = ({"devices": 0, "kv_cache_gib": 8, "micro_batch_tokens": tokens} for tokens in (64, 32768))
    tight, loose = (realplan.load_plan({"job": job, "calls": {"default": entry}}) for entry in entries)
    assert loose.predict().peak_tensor_gib == tight.predict().peak_tensor_gib
    model = SimpleNamespace(shape=loose.job.shapes["actor"], dtype=torch.bfloat16, device=SimpleNamespace(is_cpu=False))
    (run,) = loose.program.runs
    assert _limits(model, run, loose.job, sequences=32).prefill_tokens == 64
