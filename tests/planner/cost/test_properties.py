"""What must hold whatever the constants are, among it each mistake that ReaL's planner makes."""

import numpy as np
import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.transfers import local_share
from realplan.planner.plan import Plan
from realplan.planner.program.instructions import Copy
from realplan.planner.program.sharding.shard_map import box_size
from realplan.planner.program.sharding.transfers import transfers_of
from tests.planner.search.random_jobs import random_plan, random_space

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "llama-3-8b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "nodes": 2, "devices_per_node": 8},
    "batch": {"prompts": 32, "samples_per_prompt": 4},
    "lengths": {"prompt": 512, "response": 512},
}
WEIGHT_BYTES = 2 * 8_030_261_248


def predict(generate, train, *overrides):
    calls = {"actor_generate": generate, "actor_train": train}
    return realplan.load_plan({"job": JOB, "calls": calls}, overrides).predict()


def random_plans():
    for seed in range(8):
        space, rng = random_space(seed, "ppo"), np.random.default_rng(seed)
        yield from (Plan(space.job, *space.decode(random_plan(space, rng))) for _ in range(4))


def with_job(plan, *overrides):
    calls = {name: placement.to_entry() for name, placement in plan.calls.items()}
    return realplan.load_plan({"job": plan.job, "calls": calls, "order": plan.order}, overrides).predict()


@pytest.mark.parametrize("key", ["intra_node_gbyte_s", "inter_node_gbyte_s"])
@pytest.mark.slow_except("intra.*")
def test_more_bandwidth_is_never_slower(key):
    times_s = np.array([[with_job(p, f"cluster.{key}={rate}").step_s for rate in (2, 30, 900)] for p in random_plans()])
    assert np.all(np.diff(times_s) <= 1e-12)
    assert np.mean(times_s[:, 0] > times_s[:, 2]) > 0.4


def test_full_recomputation_trades_time_for_memory_and_selective_changes_nothing():
    """Fused attention keeps no scores, which is all that selective recomputation would drop."""
    saves = []
    for plan in random_plans():
        fixed = plan.with_call("actor_train", micro_batch_sequences=2)
        none, selective, full = (
            fixed.with_call("actor_train", recompute=kind).predict().calls["actor_train"]
            for kind in ("none", "selective", "full")
        )
        assert selective == none
        assert full.time_s > none.time_s
        saves.append(none.peak_memory_gib - full.peak_memory_gib)
    assert min(saves) >= 0
    assert np.mean(np.array(saves) > 0) > 0.5


def test_what_a_reallocation_keeps_is_never_overstated():
    kept = []
    for plan in random_plans():
        old, new = (plan.calls[name].layout for name in ("actor_train", "actor_generate"))
        if old.runtime_obstacle() or new.runtime_obstacle():
            continue
        kept.append(local_share(CostModel(plan.job), Copy("actor", old), Copy("actor", new)))
        for device in new.mesh:
            listed = transfers_of(plan.job.shapes["actor"], old, new, plan.job.cluster.devices_per_node, device)
            sizes = [(t.sender == device, box_size(t.target.box)) for t in listed if t.receiver == device]
            assert sum(size for local, size in sizes if local) >= (kept[-1] - 1e-3) * sum(size for _, size in sizes)
    assert min(kept) == 0
    assert max(kept) == 1


def test_moving_to_other_devices_with_the_same_degrees_costs_one_copy_over_the_link():
    moved = predict({"devices": "8-15", "tp": 4}, {"devices": "0-7", "tp": 4}).reallocation_s
    assert 1 < moved / (WEIGHT_BYTES / 4 / 50e9) < 1.5
    assert predict({"devices": "0-7", "tp": 4}, {"devices": "0-7", "tp": 4}).reallocation_s == 0


def test_a_reallocation_keeps_generation_behind_training():
    apart = predict({"devices": "8-15"}, {"devices": "0-7", "tp": 4})
    assert apart.step_s >= sum(call.time_s for call in apart.calls.values()) + apart.reallocation_s


def test_training_is_priced_at_the_whole_length():
    layouts = {"devices": "0-7"}, {"devices": "0-7", "tp": 4}
    short, long = (predict(*layouts, f"lengths.response={n}").calls["actor_train"].time_s for n in (512, 1536))
    assert long > 1.8 * short


def test_offloading_takes_time_and_host_memory_which_can_run_out():
    generate, train = {"devices": "0-7"}, {"devices": "0-7", "tp": 4, "micro_batch_sequences": 1}
    resident, offloaded = predict(generate, train), predict(generate, train | {"offload": ["optimizer"]})
    assert offloaded.step_s - resident.step_s > 2 * 6 * WEIGHT_BYTES / 8 / 64e9
    assert offloaded.peak_host_memory_gib == pytest.approx(6 * WEIGHT_BYTES / 2**30, rel=1e-3)
    cramped = predict(generate, train | {"offload": ["optimizer"]}, "cluster.host_memory_gib=64")
    assert offloaded.fits
    assert not cramped.fits
    assert "host memory" in cramped.shortfall()


def test_moving_data_takes_time():
    shared = predict({"devices": "0-7", "tp": 4}, {"devices": "0-7", "tp": 4})
    assert shared.step_s > sum(call.time_s for call in shared.calls.values()) * (1 + 1e-6)


def test_a_tail_slows_generation_at_the_same_mean():
    layouts = {"devices": "0-7"}, {"devices": "0-7", "tp": 4}
    even, tailed = (predict(*layouts, f"lengths.response={n}") for n in (512, "{mean: 512, max: 8192}"))
    assert tailed.calls["actor_generate"].time_s > 3 * even.calls["actor_generate"].time_s


@pytest.mark.parametrize(
    ("device", "basis"),
    [
        *((name, "calibrated") for name in ("a100", "a100-40gb", "h100", "h20", "h200", "b200", "l40s")),
        *((name, "calibrated") for name in ("b300", "gb200", "gb300", "rtx-pro-6000")),
        *((name, "datasheet") for name in ("a800", "h800", "mi300x", "rtx4090", "rtx5090", "a6000", "l4")),
        ("{name: h100, tflops: 500, memory_gib: 64, memory_gbyte_s: 2000}", "datasheet"),
    ],
)
def test_a_prediction_says_what_it_rests_on(device, basis):
    assert predict({"devices": "0-7"}, {"devices": "0-7"}, f"cluster.device={device}").basis == basis
