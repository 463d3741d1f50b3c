"""Devices' names, and links that are not one switch in one node."""

import numba
import numpy as np
import pytest

from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.network import Network
from realplan.planner.cost.hardware.presets import preset_of
from realplan.planner.cost.profile.file import LinkTable
from realplan.planner.search.mcmc.kernel import _place
from realplan.planner.search.space.candidates import mesh_starts
from realplan.planner.search.space.tables import CHOICE
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.devices import DATASHEETS, preset_called
from tests.planner.cost import ideal
from tests.planner.search.random_jobs import random_job, space_of

DRIVERS_NAMES = {
    "NVIDIA GB200": "gb200",
    "NVIDIA B300 SXM6 AC": "b300",
    "AMD Instinct MI300X OAM": "mi300x",
    "NVIDIA GeForce RTX 4090": "rtx4090",
    "rtx_5090": "rtx5090",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtx-pro-6000",
    "rtxpro6000": "rtx-pro-6000",
    "NVIDIA RTX A6000": "a6000",
    "NVIDIA L4": "l4",
    "NVIDIA H100 80GB HBM3": "h100",
    "NVIDIA A100-SXM4-40GB": "a100-40gb",
    "NVIDIA A100-SXM4-80GB": "a100",
}
OTHER_PARTS = [
    "H100 PCIe",
    "H100 NVL",
    "RTX 6000 Ada Generation",
    "RTX 4090 Laptop GPU",
    "4090 48GB",
    "L40",
    "GH200",
    "",
]


def test_a_device_is_known_by_its_drivers_name_and_no_other_part_is():
    assert {name: Cluster(device=name, devices_per_node=1).device for name in DRIVERS_NAMES} == DRIVERS_NAMES
    assert [preset_called(name) for name in DATASHEETS] == list(DATASHEETS)
    assert not any(map(preset_called, OTHER_PARTS))
    assert Cluster(device="rtx4090", devices_per_node=1, price_per_device_hour={"RTX 4090": 0.4}).device_price == 0.4


def test_a_jobs_own_device_keeps_its_figures_under_a_presets_name():
    own = {"name": "rtx4090", "tflops": 100, "memory_gib": 48, "memory_gbyte_s": 900}
    cluster = Cluster(device=own, devices_per_node=4)
    assert (cluster.datasheet.memory_gib, preset_of(cluster)) == (48, fitted.PRESETS["a100"])


@pytest.mark.parametrize(
    ("keys", "domain", "tp"),
    [
        ({"nodes": 1}, 4, 4),
        ({"nodes": 5}, 20, 16),
        ({"nodes": 18}, 72, 64),
        ({"nodes": 32}, 64, 64),
        ({"nodes": 36}, 72, 64),
        ({"nodes": 32, "nvlink_domain_nodes": 2}, 8, 8),
        ({"nodes": 18, "devices_per_node": 8}, 72, 64),
        ({"nodes": 4, "device": "b200"}, 4, 4),
    ],
)
def test_the_devices_that_nvlink_joins(keys, domain, tp):
    cluster = Cluster(**{"device": "gb200", "devices_per_node": 4} | keys)
    assert (cluster.domain_devices, cluster.widest_tp) == (domain, tp)


def test_a_domain_of_two_nodes_is_priced_as_one_node_of_their_size():
    def step_s(**keys):
        cluster = {"device": "h100", "inter_node_gbyte_s": 1} | keys
        return ideal.step_s({"devices": "0-15", "tp": 8}, cluster=cluster)

    joined = step_s(nodes=4, devices_per_node=4, nvlink_domain_nodes=2)
    assert joined == pytest.approx(step_s(nodes=2, devices_per_node=8))
    assert step_s(nodes=4, devices_per_node=4) > 1.5 * joined


def test_a_mesh_astride_two_racks_pays_for_the_network():
    cluster = {"device": "gb200", "nodes": 36, "devices_per_node": 4}
    job = {"cluster": cluster, "model": {"hidden_size": 8192}, "lengths": {"prompt": 1, "response": 16_384}}
    first, inside, astride = (
        ideal.step_s({"devices": f"{start}-{start + 7}", "tp": 8}, **job) for start in (0, 64, 68)
    )
    assert first == inside < astride / 1.1


def test_two_profiled_nodes_of_a_rack_do_not_price_the_network_between_racks():
    table = LinkTable(operation="send", devices=2, span="inter_node", source="measured", points=((2**26, 1e-4),))
    assert Network(Cluster(device="gb200", nodes=36, devices_per_node=4), [table]).inter_node.byte_s < 50e9


def test_without_a_switch_two_devices_have_one_link():
    network = Network(Cluster(device="mi300x", devices_per_node=8), ())
    pair_s, all_s = (network.collective_s("all_gather", 1e12, devices, False) for devices in (2, 8))
    assert pair_s / all_s == pytest.approx((1 / 2) / (1 / 8), rel=0.01)


def test_the_chains_place_meshes_only_where_the_bound_does():
    # Python cannot call what is compiled only to be inlined.
    place = numba.njit(_place.py_func)
    for seed in range(3):
        space = space_of(random_job(seed, "ppo on racks"))
        plan, cluster = np.zeros(len(space.tables.calls), CHOICE), space.job.cluster
        for size, row in zip(*np.unique(space.rows_of(0)["size"], return_index=True), strict=True):
            placed = set()
            for first in range(cluster.devices):
                place(space.tables, plan, 0, row, first)
                placed.add(plan[0]["first_device"])
            assert sorted(placed) == mesh_starts(cluster, size)


@pytest.mark.parametrize(
    ("cluster", "said"),
    [
        ({"device": "rtx4090"}, "32 GB/s inside a node"),
        ({"device": "rtx4090"}, "Priced from the rtx4090 datasheet"),
        ({"device": "rtx4090"}, "an assumed speed of PCIe"),
        ({"device": "gb200", "nodes": 32}, "NVLink joins each 64 GPUs"),
        ({"device": "gb200", "devices_per_node": 8}, "A gb200 node has 4 GPUs"),
    ],
)
def test_a_plan_says_what_it_assumed_of_the_machines(cluster, said):
    plan = ideal.plan({"devices": "0-3"}, cluster={"devices_per_node": 4} | cluster)
    assert said in " ".join(repr(plan).split())
