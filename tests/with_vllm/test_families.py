"""Each family draws on vLLM what it draws on one device, and so ends at the same weights."""

import pytest
from transformers import Qwen2Tokenizer

from realplan.planner.spec.vllm_rules import ARCHITECTURES
from tests import tiny
from tests.runtime.test_families import MODELS
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run
from tests.runtime.test_training import column
from tests.with_vllm.jobs import DP_2, TP_2, grpo

# Replicas are separate engines, so the other families have only the layout that cuts their weights.
AT_BOTH = ("llama", "qwen3", "qwen3_moe")


def save_model(folder, family):
    tiny.save_model(folder, family, **MODELS[family])
    if family == "qwen2":  # transformers insists on its own class of tokenizer.
        tokenizer = Qwen2Tokenizer({"<eos>": 0}, [], unk_token="<eos>", eos_token="<eos>", pad_token="<eos>")
        tokenizer.add_tokens(tiny.WORDS[1:])
        tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_family_gives_the_one_device_run(family, inputs, train, tmp_path):
    job = grpo(inputs, save_model(tmp_path, family))
    baseline = train(job, ONE_DEVICE)
    for calls in (TP_2, DP_2) if family in AT_BOTH else (TP_2,):
        run = train(job, calls, verifies=True)
        assert max(column(run, "actor/logprob_gap")) < 1e-5
        assert_same_run(run, baseline)
