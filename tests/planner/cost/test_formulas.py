"""The formulas against cases worked by hand, on a device with round figures and no overheads."""

from dataclasses import replace

import pytest

from realplan.planner.cost.calls.cache import kv_bytes_per_token
from realplan.planner.cost.calls.memory import part_bytes
from realplan.planner.cost.calls.passes import StageTimes
from realplan.planner.cost.calls.workload import drain
from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.kernels import KernelTimes, experts_in_use
from realplan.planner.cost.hardware.network import Network
from realplan.planner.cost.profile.file import LinkTable
from realplan.planner.spec.lengths import Length
from realplan.planner.spec.stages import summed
from tests.planner.cost.ideal import (
    ARITHMETIC,
    ATTENTION_S,
    BLOCK,
    COMMON,
    EXPERTS,
    GEMMS_S,
    HEAD_S,
    IDEAL,
    LAYER_S,
    MODEL,
    PARAMETERS,
    TABLE,
    TRAFFIC,
    idealize,
    layouts,
    plan,
    step_s,
)


@pytest.fixture(autouse=True)
def ideal_constants(monkeypatch):
    idealize(monkeypatch)


def test_training_counts_each_gemm_three_times_and_the_logits_four():
    assert step_s({"devices": 0}) == pytest.approx(8 * (4 * LAYER_S + 4 * HEAD_S), rel=1e-4)


def test_a_frameworks_megatron_keeps_its_logits_and_takes_them_for_prompts_too():
    all_logits_s = HEAD_S * 1024 / 768
    assert step_s({"devices": 0}, framework="verl") == pytest.approx(8 * (4 * LAYER_S + 3 * all_logits_s), rel=1e-4)


def test_a_reward_function_takes_its_time_for_each_sample_of_the_busiest_replica():
    def with_reward(time_per_sample_s):
        reward = {"function": "rewards.py:score", "time_per_sample_s": time_per_sample_s}
        return step_s({"devices": "0-2"}, algorithm="generate", models={"actor": MODEL, "reward": reward})

    assert with_reward(2.0) - with_reward(0.0) == pytest.approx(3 * 2.0)


def test_full_recomputation_adds_one_forward_pass():
    added_s = step_s({"devices": 0, "recompute": "full"}) - step_s({"devices": 0})
    assert added_s == pytest.approx(8 * 4 * (GEMMS_S + ATTENTION_S), rel=1e-4)


@pytest.mark.parametrize("degrees", [{"dp": 2}, {"tp": 2}, {"cp": 2}])
def test_without_communication_two_devices_halve_the_time(degrees):
    assert step_s({"devices": "0-1"} | degrees) == pytest.approx(step_s({"devices": 0}) / 2, rel=1e-4)


def test_the_slowest_of_uneven_stages_sets_the_pace():
    call = {"devices": "0-1", "stage_layers": [3, 1], "micro_batch_sequences": 1}
    assert step_s(call) == pytest.approx(4 * LAYER_S + 4 * HEAD_S + 7 * 3 * LAYER_S, rel=1e-4)
    stages = layouts({"devices": "0-2", "stage_layers": [2, 1, 1]}).stages
    assert StageTimes(stages, embedding_s=1, blocks_s=[10], head_s=25, send_s=2).pipeline_s(4) == 70 + 3 * 37


def test_gradients_are_reduced_in_fp32_and_weights_gathered_in_bf16():
    added_s = step_s({"devices": "0-3"}, links=1) - step_s({"devices": "0-3"})
    assert added_s == pytest.approx((4 + 2) * PARAMETERS * 3 / 4 / 1e9, rel=1e-4)


def test_tp_sums_twice_a_layer_in_each_direction_and_once_at_each_end():
    call = {"devices": "0-1", "tp": 2, "sequence_parallel": False}
    all_reduce_s = 8 * 1024 * 1024 * 2 / 1e9
    assert step_s(call, links=1) - step_s(call) == pytest.approx((4 * 4 + 2) * all_reduce_s, rel=1e-4)


def test_fsdp_waits_for_three_passes_over_the_weights_and_an_fp32_gradient():
    block_s = 2 * (BLOCK + 2048) * 3 / 4 / 1e3
    call = {"devices": "0-3", "engine": "fsdp", "micro_batch_sequences": 2}
    ends_s = block_s + 2 * (2 * TABLE + 1024) * 3 / 4 / 1e3
    assert step_s(call, links=1e-6) == pytest.approx(4 * 4 * block_s + 3 * ends_s, rel=1e-4)


def test_launching_sets_a_floor(monkeypatch):
    monkeypatch.setattr(fitted, "COMMON", replace(COMMON, launch_s=1.0))
    layers = layouts({"devices": 0}).layers
    assert (layers("block_forward_s", 1024, 1024), layers("block_backward_s", 1024, 1024)) == (14, 28)


def test_a_window_bounds_the_keys_that_a_token_sees():
    def attention_s(**model):
        layout = layouts({"devices": 0}, model=model)
        return summed(layout.stages.total, (layer.roofline.mixing_s(1024, 1024) for layer in layout.blocks)) / 4

    seen = sum(min(position + 0.5, 128) for position in range(1024)) / 1024
    assert attention_s(model_type="mistral", sliding_window=128) == pytest.approx(ATTENTION_S * seen / 512)
    gemma_s = attention_s(model_type="gemma2", head_dim=128, sliding_window=128)
    assert gemma_s == pytest.approx(ATTENTION_S * (seen + 512) / 1024)
    qwen = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 128}
    assert attention_s(**qwen, max_window_layers=3) == pytest.approx(ATTENTION_S * (seen + 3 * 512) / 2048)
    assert attention_s(**qwen, max_window_layers=4) == pytest.approx(ATTENTION_S)


def test_attention_follows_the_mean_square_of_the_lengths():
    def extra_s(response):
        lengths, batch = {"prompt": 1, "response": response}, {"prompts": 100_000}
        return step_s({"devices": 0}, lengths=lengths, batch=batch) / 100_000 - (12 * GEMMS_S + 16 / 3 * HEAD_S)

    # A lognormal's mean square is exp(sigma^2) times its squared mean.
    ratio = extra_s({"mean": 1023, "sigma": 0.5, "max": 10**6}) / extra_s(1023)
    assert ratio == pytest.approx(1.284, rel=0.01)


def test_a_token_passes_only_its_experts_and_a_plain_mlp_has_two_matrices():
    mlp_s, dense_s = 8 * 4 * 3 * 2 * 1024 * (3 * 1024 * 4096) / 1e12, step_s({"devices": 0})
    assert step_s({"devices": 0}, model=EXPERTS) == pytest.approx(dense_s + mlp_s, rel=1e-3)
    assert step_s({"devices": 0}, model={"gated_mlp": False}) == pytest.approx(dense_s - mlp_s / 3, rel=1e-4)
    assert experts_in_use(2, 8, 2) == 8 * (1 - 36 / 64)


def test_experts_send_each_visit_there_and_back_in_each_direction():
    def added_s(ep):
        call = {"devices": "0-1", "ep": ep}
        return step_s(call, model=EXPERTS, links=1) - step_s(call, model=EXPERTS)

    all_to_all_s, experts_reduction_s = 4 * 1024 * 2 * 1024 * 2 / 2 / 1e9, 6 * 4 * 8 * 3 * 1024 * 4096 / 2 / 1e9
    assert added_s(2) - added_s(1) == pytest.approx(4 * 4 * all_to_all_s - experts_reduction_s, rel=1e-4)


def test_uneven_routing_loads_the_busiest_rank():
    kernels = KernelTimes(IDEAL, replace(COMMON, routing_skew=0.5), 1, 1, 2)
    assert kernels.busiest_rank_load(64, 1) == 1
    assert kernels.busiest_rank_load(64, 4) == pytest.approx(1 + 0.5 / 4 * 1.665, rel=1e-3)


def test_decoding_reads_the_weights_and_a_growing_cache():
    weights_s, token_s = 2 * (4 * BLOCK + TABLE) / 1e9, 4 * 2 * 256 * 2 / 1e9
    expected_s = sum(weights_s + 8 * (256 + age) * token_s for age in range(1, 768))
    # Activations and the prefill's traffic come on top.
    assert 1 < step_s({"devices": 0, "engine": "vllm"}, algorithm="generate", device=TRAFFIC) / expected_s < 1.04


def test_a_cache_for_half_the_batch_reads_the_weights_twice():
    whole, half = (
        step_s({"devices": 0, "kv_cache_gib": sequences * 1024 * 4096 / 2**30}, algorithm="generate", device=TRAFFIC)
        for sequences in (8, 4)
    )
    assert half - whole == pytest.approx(767 * 2 * (4 * BLOCK + TABLE) / 1e9, rel=1e-3)


def test_a_group_shares_its_prefill():
    def generation_s(prompts, samples):
        batch, lengths = {"prompts": prompts, "samples_per_prompt": samples}, {"prompt": 1024, "response": 1}
        return step_s({"devices": 0}, algorithm="generate", batch=batch, lengths=lengths)

    assert generation_s(8, 1) - generation_s(2, 4) == pytest.approx(6 * 4 * (GEMMS_S + ATTENTION_S), rel=1e-4)


def test_decoding_lasts_until_the_longest_response_and_counts_every_token():
    # The last stretch is that of a response which runs away to the cap.
    alive, steps, _ = (column[:-1] for column in drain(Length(median=100, p99=1000, max=10**6), 1000))
    sigma = 2.302585 / 2.326348
    assert steps.sum() == pytest.approx(100 * 2.718282 ** (3.2272 * sigma), rel=0.01)
    assert (alive * steps).sum() == pytest.approx(100 * 2.718282 ** (sigma**2 / 2), rel=0.02)


def test_a_ring_across_nodes_pools_each_nodes_links():
    cluster = {"device": ARITHMETIC, "devices_per_node": 4, "intra_node_gbyte_s": 100, "inter_node_gbyte_s": 10}
    network = Network(plan({"devices": 0}, cluster=cluster).job.cluster, ())
    assert network.collective_s("all_reduce", 8e9, 4, crosses=False) == pytest.approx(2 * 6 / 100)
    assert network.collective_s("all_gather", 8e9, 8, crosses=True) == pytest.approx(7 / 40)
    assert network.collective_s("all_gather", 8e9, 2, crosses=True, stride=4) == pytest.approx(4 / 10)
    assert network.collective_s("all_to_all", 8e9, 8, crosses=True) == pytest.approx(4 / 10)
    # Neighbours on either side of a border have one link each, and not their nodes' four.
    assert network.collective_s("all_gather", 8e9, 2, crosses=True) == pytest.approx(4 / 10)


def test_a_small_all_reduce_across_nodes_takes_a_tree_and_a_large_one_the_ring(monkeypatch):
    monkeypatch.setattr(fitted, "COMMON", replace(COMMON, inter_node_latency_s=20e-6, inter_node_hop_s=5e-6))
    cluster = {"device": ARITHMETIC, "devices_per_node": 4, "intra_node_gbyte_s": 100, "inter_node_gbyte_s": 10}
    network = Network(plan({"devices": 0}, cluster=cluster).job.cluster, ())
    # Eight nodes are three levels, up and down. The ring would take 2 x (20 + 31 x 5) microseconds.
    assert network.collective_s("all_reduce", 8, 32, crosses=True) == pytest.approx(2 * 3 * 20e-6, rel=1e-3)
    assert network.collective_s("all_reduce", 8e9, 8, crosses=True) == pytest.approx(2 * 7 / 40, rel=1e-3)


def test_measured_links_between_nodes_count_unless_the_job_states_its_own():
    tables = [
        LinkTable(
            operation=operation, devices=2, span="inter_node", source="measured", points=[(1, 1e-6), (1e9, time_s)]
        )
        for operation, time_s in (("send", 1), ("all_gather", 3))
    ]
    cluster = {"device": ARITHMETIC, "nodes": 2, "devices_per_node": 4}
    measured, stated = (
        Network(plan({"devices": 0}, cluster=cluster | more).job.cluster, tables)
        for more in ({}, {"inter_node_gbyte_s": 2})
    )
    assert measured.collective_s("all_gather", 1e9, 2, crosses=True, stride=4) == pytest.approx(3)
    assert "profiled between them" in measured.basis
    assert stated.collective_s("all_gather", 1e9, 2, crosses=True, stride=4) == pytest.approx(0.25)


def test_bytes_of_weights_gradients_and_optimizer():
    def parts(call, **changes):
        return [part_bytes(layouts(call, **changes), part).item() for part in ("weights", "gradients", "optimizer")]

    assert parts({"devices": "0-3"}) == [2 * PARAMETERS, 4 * PARAMETERS, 3 * PARAMETERS]
    assert sum(parts({"devices": "0-3", "engine": "fsdp"})) == 4 * PARAMETERS
    expert = 4 * 3 * 1024 * 4096
    dense = PARAMETERS - expert + 4 * 8 * 1024
    weights, _, optimizer = parts({"devices": "0-3", "ep": 2}, model=EXPERTS)
    assert (weights, optimizer) == (2 * (dense + 4 * expert), 12 * (dense / 4 + 4 * expert / 2))


def test_the_cache_holds_grouped_heads_or_one_latent_vector():
    assert kv_bytes_per_token(layouts({"devices": 0})) == 4 * 2 * 2 * 128 * 2
    assert kv_bytes_per_token(layouts({"devices": "0-3", "tp": 4})) == 4 * 2 * 1 * 128 * 2
    assert kv_bytes_per_token(layouts({"devices": "0-7", "tp": 8}, models={"actor": "deepseek-v3"})) == 61 * 576 * 2


def test_activations_in_flight_and_logits():
    def tensors(call, **changes):
        return plan({"micro_batch_sequences": 1} | call, **changes).predict().peak.tensors["activations"]

    block, boundary = 1024 * 2 * (4 * 1024 + 1536 + 1024 + 3 * 4096), 1024 * 2 * 1024
    one_stage, first_of_four = tensors({"devices": 0}), tensors({"devices": "0-3", "stage_layers": [1, 1, 1, 1]})
    assert first_of_four - one_stage == 3 * boundary
    assert one_stage - tensors({"devices": 0, "recompute": "full"}) == 3 * (block - boundary)
    larger, large = (tensors({"devices": 0}, model={"vocab_size": vocab}) for vocab in (200_000, 100_000))
    assert larger - large == 1024 * 100_000 * 2
