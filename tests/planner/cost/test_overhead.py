"""What NCCL and CUDA graphs keep, against cases worked by hand."""

import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.overhead import overhead_bytes
from realplan.planner.units import GIB

# The context, and a communicator each for transfers, for the trainer's replicas and for its mesh.
BASE_GIB, PEER_GIB = 1 + 3 * 0.25, 0.44


def plan_of(call, device="h100", nodes=1, algorithm="sft"):
    job = {"algorithm": algorithm, "models": {"actor": "qwen3-30b-a3b"}, "batch": {"prompts": 64}}
    job |= {
        "cluster": {"device": device, "nodes": nodes, "devices_per_node": 8},
        "lengths": {"prompt": 64, "response": 64},
    }
    return realplan.load_plan({"job": job, "calls": {"default": {"devices": f"0-{8 * nodes - 1}"} | call}})


def outside_gib(plan, profile=None):
    return overhead_bytes(CostModel(plan.job, profile), plan.program, with_torch=False)[0] / GIB


@pytest.mark.parametrize(
    ("call", "cluster", "expected_gib"),
    [
        ({}, {}, BASE_GIB + 7 * PEER_GIB),
        ({}, {"nodes": 2}, BASE_GIB + 7 * PEER_GIB / 8),
        ({}, {"device": "l40s"}, BASE_GIB + 7 * PEER_GIB / 8),
        ({"ep": 8}, {"nodes": 2}, BASE_GIB + 0.5 + 7 * PEER_GIB / 8 + 7 * PEER_GIB),
        ({"ep": 16}, {"nodes": 2}, BASE_GIB + 0.5 + 2 * 7 * PEER_GIB / 8),
        ({"pp": 4}, {}, BASE_GIB + 0.25 + 7 * PEER_GIB + 2 * PEER_GIB),
        ({"pp": 2}, {"nodes": 2}, BASE_GIB + 0.25 + 7 * PEER_GIB / 8),
        ({"engine": "fsdp"}, {}, BASE_GIB),
    ],
    ids=["one node", "two", "PCIe", "ep in a node", "ep across", "pp in a node", "pp across", "another engine"],
)
def test_nccl_is_priced_by_peers(call, cluster, expected_gib):
    assert outside_gib(plan_of(call, **cluster)) == pytest.approx(expected_gib)


def test_calls_with_the_same_mesh_and_degrees_share_their_communicators():
    together, elsewhere = plan_of({"tp": 4}, algorithm="ppo"), BASE_GIB + 7 * PEER_GIB
    assert outside_gib(together) == pytest.approx(elsewhere + 0.25)
    assert outside_gib(together.with_call("reward_infer", tp=2)) == pytest.approx(elsewhere + 2 * 0.25)
    assert outside_gib(together.with_call("critic_train", tp=2)) == pytest.approx(elsewhere + 4 * 0.25)


def test_a_profile_replaces_both_assumptions():
    measured = {"communicator_memory_gib": 0.5, "peer_memory_gib": 0.1, "models": [], "links": []}
    profile = Profile.parse({"format": 1, "device": "h100", "dtype": "bf16", "hardware": "H100"} | measured, "profile")
    assert outside_gib(plan_of({}), profile) == pytest.approx(1 + 3 * 0.5 + 7 * 0.1)


def test_graphs_keep_more_where_holders_of_experts_pool_their_tokens():
    def graphs_bytes(ep):
        plan = plan_of({"ep": ep}, algorithm="generate")
        return overhead_bytes(CostModel(plan.job), plan.program)[0] - outside_gib(plan) * GIB - 128 * 2**20

    # Each of 8 sequences a replica visits 8 experts, with an input, a result and three inner tensors.
    routed_bytes = 8 * 8 * (2 * 2048 + 3 * 768) * 2
    assert routed_bytes < graphs_bytes(1) < 2 * routed_bytes
    assert 7 * routed_bytes < graphs_bytes(8) - graphs_bytes(1) < 8 * routed_bytes
