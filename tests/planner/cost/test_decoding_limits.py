"""What holds decoding back, against cases worked by hand for Llama 3 8B on one H100.

The model has 15 GB of weights that a step reads, which takes 5 ms at 3.35 TB/s, and 128 KiB of cache a token. The H100
does about 300 FLOPs in the time that it reads a byte, so a batch of that order is where arithmetic catches up.
"""

import re
from dataclasses import replace

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.decoding import decoding_limits
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from tests.planner.spec import samples

AMPLE_TOKENS = 1e12


def job_of(sequences, prompt=16, response=16, **changes):
    lengths = {"prompt": prompt, "response": response}
    return samples.job(models={"actor": "llama-3-8b"}, batch={"prompts": sequences}, lengths=lengths, **changes)


def limits(job, cache_tokens=AMPLE_TOKENS, graphed=1e9, **host_s):
    """The host takes no time but what is given."""
    costs = CostModel(realplan.load_job(job))
    engine = costs.engines["vllm"]
    overheads = replace(engine.overheads, **({"step_s": 0, "sequence_s": 0, "eager_operation_s": 0} | host_s))
    changes = {"overheads": overheads, "most_graphed_sequences": graphed, "most_running_sequences": 1e9}
    costs.engines["vllm"] = replace(engine, **changes)
    layouts = LayoutBatch(costs, "actor", tp=1, stage_layers=(32,), dp=np.ones((1, 1)), engine_key="vllm")
    return decoding_limits(layouts, costs.job.dataflow["actor_generate"], cache_tokens)


def only(limit):
    return pytest.approx({"host": 0, "memory bandwidth": 0, "compute": 0} | {limit: 1})


@pytest.mark.parametrize(
    ("sequences", "prompt", "limit"),
    [
        (1, 16, "memory bandwidth"),
        (64, 16, "memory bandwidth"),
        # 2,048 x 15 GFLOP take 31 ms, and the weights and 6 GB of cache 6 ms.
        (2048, 16, "compute"),
        # The same arithmetic, beside 1.1 TB of cache, which takes 330 ms.
        (2048, 4096, "memory bandwidth"),
    ],
)
def test_the_device_is_bound_by_the_slower_of_reading_and_arithmetic(sequences, prompt, limit):
    assert limits(job_of(sequences, prompt)) == only(limit)


def test_a_small_cache_makes_small_batches_of_a_large_one():
    assert limits(job_of(2048), cache_tokens=1024) == only("memory bandwidth")


def test_the_tail_of_a_large_batch_is_bound_by_bandwidth():
    shares = limits(job_of(4096, response={"mean": 32, "max": 1024}))
    assert min(shares["compute"], shares["memory bandwidth"]) > 0.1
    assert sum(shares.values()) == pytest.approx(1)


@pytest.mark.parametrize("step_s", [0.002, 0.02])
def test_scheduling_takes_its_share_of_a_step(step_s):
    """The device takes 5 to 8 ms, with what its kernels lose."""
    shares = limits(job_of(1), step_s=step_s)
    assert step_s / (step_s + 0.008) < shares["host"] < step_s / (step_s + 0.005)
    assert shares["memory bandwidth"] == pytest.approx(1 - shares["host"])


@pytest.mark.parametrize(
    ("operation_s", "graphed", "limit"),
    [(1e-6, 0, "memory bandwidth"), (3e-5, 0, "host"), (1e-3, 0, "host"), (1e-3, 1, "memory bandwidth")],
)
def test_without_a_graph_the_host_is_the_limit_once_it_is_slower_than_the_kernels(operation_s, graphed, limit):
    """A block's dozen kernels take about 0.2 ms. At 30 µs each, Python takes longer, though not twice as long."""
    assert limits(job_of(1), graphed=graphed, eager_operation_s=operation_s) == only(limit)


def explanation(job, **entry):
    plan = realplan.load_plan(samples.plan({"actor_generate": {"devices": 0, **entry}}, job=job))
    return " ".join(repr(plan).split())


def test_a_report_names_the_limit_and_does_not_call_decoding_compute():
    text = explanation(job_of(8, response=4096))
    assert "Decoding in actor_generate is bound by memory bandwidth" in text
    assert "actor_generate" not in text.partition("Compute limits")[2].partition(".")[0]
    shares = {use: int(share) for share, use in re.findall(r"(\d+)% (compute|prefill and decoding)", text)}
    assert shares["prefill and decoding"] > 5 * shares.get("compute", 0)


def test_a_report_blames_the_host_where_a_small_model_has_no_graphs():
    job = samples.job(framework={"name": "verl", "cuda_graphs": False})
    assert "Decoding in actor_generate is bound by the host." in explanation(job, engine="vllm")


def test_a_response_of_one_token_is_not_decoded():
    assert "is bound by" not in explanation(job_of(8, response=1))
