"""What context parallelism costs, against cases worked by hand."""

from dataclasses import replace

import pytest

from realplan.planner.cost.calls.memory import part_bytes, training_memory
from realplan.planner.cost.hardware.network import Network
from realplan.planner.cost.layers import mixer_kernels
from realplan.planner.cost.profile.file import LinkTable
from tests.planner.cost.ideal import HEAD_S, LAYER_S, PARAMETERS, idealize, layouts, plan, step_s


@pytest.fixture(autouse=True)
def ideal_constants(monkeypatch):
    idealize(monkeypatch)


@pytest.mark.parametrize(("cp", "kv_heads_sent"), [(2, 2), (4, 4)])
def test_each_layer_trades_its_heads_in_both_directions(cp, kv_heads_sent):
    """Replicas reduce the same gradients, and trade nothing. The model has 8 heads and 2 KV heads."""
    devices = {"devices": f"0-{cp - 1}"}
    added_s = step_s(devices | {"cp": cp}, links=1) - step_s(devices, links=1)
    layer_bytes = 8 * 1024 / cp * (2 * 8 + 2 * kv_heads_sent) * 128 * 2
    assert added_s == pytest.approx(2 * 4 * layer_bytes * (cp - 1) / cp / 1e9, rel=1e-3)


def test_with_one_sequence_the_last_rank_has_logits_for_all_its_tokens():
    call = {"devices": "0-3", "cp": 4, "micro_batch_sequences": 1}
    assert step_s(call) == pytest.approx(8 * (4 * LAYER_S / 4 + 4 * HEAD_S * 256 / 768), rel=1e-4)


def test_the_chunks_of_a_recurrence_still_follow_one_another(monkeypatch):
    """Three of the four layers are recurrent. Each scans a sequence's 16 chunks once forward and four times back."""
    model = {"model_type": "qwen3_5_text", "linear_num_key_heads": 4, "linear_num_value_heads": 8, "head_dim": 128}
    call = {"devices": "0-3", "cp": 4, "micro_batch_sequences": 1}
    before_s, fitted = step_s(call, model=model), mixer_kernels.FITTED
    monkeypatch.setattr(mixer_kernels, "FITTED", replace(fitted, chunk_s=fitted.chunk_s + 1))
    assert step_s(call, model=model) - before_s == pytest.approx(8 * 3 * 5 * 16, rel=1e-4)


def test_a_rank_keeps_its_tokens_with_the_output_twice_and_repeated_kv_heads():
    """It also has a statistic for each of 8 heads and 2 norms."""

    def layer_bytes(call):
        return training_memory(layouts(call), 1024, "none", sequence_parallel=False).layers_bytes[0]

    more_bytes = 2 * (8 * 128 + 2 * (4 - 2) * 128) + 4 * (8 + 2)
    assert layer_bytes({"devices": "0-3", "cp": 4}) == layer_bytes({"devices": 0}) / 4 + 256 * more_bytes


def test_the_ranks_hold_the_same_weights_and_share_the_optimizer():
    split = layouts({"devices": "0-3", "cp": 2})
    assert (part_bytes(split, "weights"), part_bytes(split, "optimizer")) == (2 * PARAMETERS, 12 * PARAMETERS / 4)


def test_a_profiled_all_to_all_takes_the_place_of_the_all_gather():
    cluster = plan({"devices": 0}).job.cluster.model_copy(update={"intra_node_gbyte_s": None})

    def time_s(**times_s):
        tables = [
            LinkTable(operation=name, devices=2, span="intra_node", source="measured", points=((2**20, each_s),))
            for name, each_s in times_s.items()
        ]
        return Network(cluster, tables).collective_s("all_to_all", 2**20, 2, crosses=False)

    assert (time_s(all_gather=1.0), time_s(all_gather=1.0, all_to_all=3.0)) == pytest.approx((1.0, 3.0))
