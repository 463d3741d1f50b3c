"""What a framework's step spends around its kernels. Each case turns on one constant, and is worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.workload import RUNAWAY_SHARE, drain, padded_length
from realplan.planner.cost.hardware import fitted, fitted_steps, kernel_counts
from realplan.planner.cost.hardware.constants import Driver
from realplan.planner.cost.hardware.network import HOST_LINK_SHARE, Network
from realplan.planner.cost.profile.file import LinkTable
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.lengths import LEVELS, Length, Lengths
from tests.planner.cost.ideal import ARITHMETIC, BLOCK, COMMON, EXPERTS, MODEL, PARAMETERS, idealize, plan, step_s

GIB = 2**30
# Nothing that this device does takes time.
INSTANT = ARITHMETIC | {"tflops": 1e9}


@pytest.fixture(autouse=True)
def ideal_constants(monkeypatch):
    idealize(monkeypatch)


def give(engine, **constants):
    fitted_steps.ENGINES[engine] = replace(fitted_steps.ENGINES[engine], **constants)


def grpo(framework=None, generate=None, **default):
    job = {
        "algorithm": "grpo",
        "framework": {"name": "verl", "recompute_logprobs": False} | (framework or {}),
        "models": {"actor": MODEL, "reward": "rewards.py:score"},
        "cluster": {"device": INSTANT, "devices_per_node": 2, "intra_node_gbyte_s": 1e9},
        "batch": {"prompts": 4, "samples_per_prompt": 2},
        "lengths": {"prompt": 256, "response": 768},
    }
    trainer = {"devices": 0, "engine": "fsdp", "micro_batch_sequences": 4} | default
    rollout = {"devices": 0, "engine": "vllm", "kv_cache_gib": 1} | (generate or {})
    calls = {"actor_generate": rollout, "reference_infer": trainer | {"offload": False}, "actor_train": trainer}
    return realplan.load_plan({"job": job, "calls": calls})


def call_s(loaded, name):
    return loaded.predict().calls[name].time_s


@pytest.mark.parametrize(("framework", "padded_tokens"), [("verl", 8 * 1024), ("slime", 0)])
def test_a_call_pays_for_its_dispatch_and_for_a_batch_that_travels_padded(framework, padded_tokens):
    fitted_steps.DRIVER = Driver(call_s=2, padded_token_s=1e-3)
    lengths = {"prompt": 256, "response": {"mean": 100, "max": 768}}
    took_s = step_s({"devices": 0}, device=INSTANT, framework=framework, lengths=lengths)
    assert took_s == pytest.approx(2 + padded_tokens / 1000, rel=1e-4)


def test_our_own_runtime_has_no_frameworks_overheads():
    fitted_steps.DRIVER = Driver(call_s=2)
    give("megatron", micro_batch_s=1)
    assert step_s({"devices": 0}, device=INSTANT) < 1e-3


@pytest.mark.parametrize(("sequences", "micro_batches"), [(1, 8), (3, 3), (8, 1)])
def test_each_micro_batch_has_a_fixed_cost_and_each_pass_through_a_block_a_wait(sequences, micro_batches):
    give("fsdp", micro_batch_s=1, block_wait_s=0.01)
    call = {"devices": 0, "engine": "fsdp", "micro_batch_sequences": sequences}
    assert step_s(call, device=INSTANT, framework="verl") == pytest.approx(micro_batches * (1 + 2 * 4 * 0.01), rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "is_eager"),
    [
        ({}, False),
        ({"cuda_graphs": False}, True),
        ({"cuda_graph_sequences": 7}, True),
        ({"cuda_graph_sequences": 8}, False),
    ],
)
def test_python_issues_each_kernel_of_a_batch_that_has_no_cuda_graph(settings, is_eager):
    give("vllm", eager_operation_s=1e-3)
    kernels, norms = kernel_counts.MIXER_KERNELS["full"] + kernel_counts.MLP_KERNELS["gated"], 2
    issuing_s = 767 * 4 * (kernels + norms) * 1e-3
    assert call_s(grpo(settings), "actor_generate") == pytest.approx(is_eager * issuing_s, abs=0.01)


def test_a_streamed_reference_copies_all_its_weights_for_each_micro_batch():
    fitted_steps.DRIVER = Driver(stream_share=0.5)
    streamed = grpo()
    byte_s = streamed.job.cluster.datasheet.host_gbyte_s * 1e9 * HOST_LINK_SHARE * 0.5
    # The block that comes with the embedding and the head is counted with those too.
    assert call_s(streamed, "reference_infer") == pytest.approx(2 * 4 * (PARAMETERS + BLOCK) / byte_s, rel=0.01)
    assert call_s(grpo({"name": "areal"}), "reference_infer") < 1e-4


def test_a_weight_sync_moves_the_whole_model_and_wakes_an_engine_that_slept():
    fitted_steps.DRIVER = Driver(sync_s=3, sync_byte_s=1e8, wake_byte_s=1e9)
    sync_s, wake_s = 3 + 2 * PARAMETERS / 1e8, (2 * PARAMETERS + GIB) / 1e9
    assert grpo().predict().reallocation_s == pytest.approx(sync_s + wake_s, rel=1e-3)
    assert grpo({"rollout_sleeps": False}).predict().reallocation_s == pytest.approx(sync_s, rel=1e-3)
    assert grpo(generate={"devices": 1}).predict().reallocation_s == pytest.approx(sync_s, rel=1e-3)


def test_offloading_reaches_only_the_trainers_share_of_the_link():
    def offloading_s():
        return grpo(offload=True).predict().step_s - grpo().predict().step_s

    pinned_s = offloading_s()
    give("fsdp", host_copy_share=0.25)
    assert offloading_s() == pytest.approx(4 * pinned_s, rel=1e-3)
    assert pinned_s > 0.01


@pytest.mark.parametrize("sequences", [1, 3, 16, 200])
def test_padding_brings_a_micro_batch_to_the_longest_of_its_draws(sequences):
    lengths = Lengths.parse({"prompt": 100, "response": {"median": 300, "p99": 1929, "max": 4000}}, "lengths")
    draws = np.minimum(4000, 300 * np.exp(0.8 * np.random.default_rng(0).standard_normal((20_000, sequences))))
    assert padded_length(lengths, sequences) == pytest.approx(100 + draws.max(axis=1).mean(), rel=0.02)


def test_a_padded_micro_batch_takes_longer_and_has_room_for_all_to_be_as_long_as_the_cap():
    def predicted(padded, response):
        framework, lengths = {"name": "verl", "padded_micro_batches": padded}, {"prompt": 256, "response": response}
        return plan({"devices": 0, "micro_batch_sequences": 8}, framework=framework, lengths=lengths).predict()

    uneven = {"mean": 100, "max": 4000}
    packed, padded, at_cap = predicted(False, uneven), predicted(True, uneven), predicted(False, 4000)
    assert 1.3 * packed.step_s < padded.step_s < at_cap.step_s / 2
    assert packed.peak_tensor_gib < padded.peak_tensor_gib == pytest.approx(at_cap.peak_tensor_gib)
    assert predicted(True, 4000).step_s == pytest.approx(at_cap.step_s)


@pytest.mark.parametrize("sequences", [64, 5120])
def test_a_rare_response_runs_to_the_cap(sequences):
    def steps(cap):
        return drain(Length(max=cap, mean=100, sigma=0.3), sequences).steps.sum()

    some_run_away = 1 - (1 - RUNAWAY_SHARE) ** sequences
    assert steps(20_000) - steps(10_000) == pytest.approx(10_000 * some_run_away, rel=1e-3)


def test_lengths_that_were_seen_get_no_further_runaways():
    seen = (1, *[100] * (len(LEVELS) - 1))
    assert drain(Length(max=20_000, percentiles=seen), 5120).steps.sum() == pytest.approx(99)


def test_a_reduction_is_congested_by_the_nodes_that_it_spans(monkeypatch):
    def reduction_s(nodes, exponent):
        monkeypatch.setattr(fitted, "COMMON", replace(COMMON, congestion_exponent=exponent))
        cluster = {"device": INSTANT, "nodes": nodes, "devices_per_node": 2, "inter_node_gbyte_s": 1}
        return step_s({"devices": f"0-{2 * nodes - 1}"}, cluster=cluster)

    assert reduction_s(4, 0.5) == pytest.approx(2 * reduction_s(4, 0), rel=1e-3)
    assert reduction_s(1, 0.5) == reduction_s(1, 0)


def test_a_profile_already_has_the_congestion_of_its_own_nodes(monkeypatch):
    monkeypatch.setattr(fitted, "COMMON", replace(COMMON, congestion_exponent=0.5))
    table = LinkTable(operation="all_gather", devices=4, span="inter_node", source="measured", points=((1e6, 1e-3),))
    network = Network(Cluster(device="h100", nodes=8, devices_per_node=8), [table])
    assert [network.congestion(nodes) for nodes in (2, 4, 8)] == [1, 1, math.sqrt(2)]


def test_uncut_experts_keep_the_rows_of_their_own_ranks_tokens():
    def activations_gib(expert_tp):
        call = {"devices": "0-3", "tp": 4, "micro_batch_sequences": 1}
        framework = {"name": "verl", "expert_tp": expert_tp}
        peak = plan(call, model=EXPERTS, framework=framework).predict().peak
        return peak.tensors["activations"] / GIB

    # Two visits' inputs and outputs, in four layers and in half a layer's gradients.
    rows_gib = 1024 * 2 * 2 * 1024 * 2 * 4.5 / GIB
    weight_gradient_gib = 2 * 8 * 4096 * 1024 * 2 / GIB
    assert activations_gib(4) - activations_gib(1) == pytest.approx(0.75 * (rows_gib - weight_gradient_gib), rel=1e-3)


def test_verls_reference_keeps_no_entropy_beside_its_logits():
    def more_gib(call):
        peaks_gib = []
        for sequences in (2, 4):
            job = {
                "algorithm": "grpo",
                "framework": {"name": "verl", "recompute_logprobs": True},
                "models": {"actor": "qwen2.5-0.5b", "reward": "rewards.py:score"},
                "cluster": {"device": "h100", "devices_per_node": 1},
                "batch": {"prompts": 4, "samples_per_prompt": 2},
                "lengths": {"prompt": 256, "response": 768},
            }
            passes = {"devices": 0, "engine": "fsdp", "micro_batch_sequences": 1}
            calls = dict.fromkeys(("reference_infer", "actor_infer", "actor_train"), passes)
            calls |= {
                "actor_generate": {"devices": 0, "engine": "vllm"},
                call: passes | {"micro_batch_sequences": sequences},
            }
            peaks_gib.append(realplan.load_plan({"job": job, "calls": calls}).predict().calls[call].peak_memory_gib)
        return peaks_gib[1] - peaks_gib[0]

    # Qwen's logits dwarf the rest of a token's memory.
    assert more_gib("reference_infer") / more_gib("actor_infer") == pytest.approx(4 / 6, rel=0.01)


def test_a_streamed_reference_keeps_no_shard_on_the_device():
    def held(framework):
        peaks = grpo({"name": framework}).predict().run_peaks
        return next(peak.tensors for run, peak in peaks.items() if run.call.name == "reference_infer")

    assert "reference weights" not in held("verl")
    assert held("areal")["reference weights"] == pytest.approx(2 * PARAMETERS)
