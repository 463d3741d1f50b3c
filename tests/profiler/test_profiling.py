"""The profiler, on a tiny model."""

from dataclasses import replace
from typing import get_args
from unittest import mock

import numpy as np
import pytest
import torch

import realplan
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import training_memory
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import LayerQuantity, LinkOperation, Profile
from realplan.planner.program.sharding.shard_map import block_parameters
from realplan.planner.report.profiles import profile_summary
from realplan.planner.report.progress import no_status
from realplan.planner.spec.stages import kinds_of
from realplan.profiler.measure import _check_gpu, _measure_nccl_memory, measure_on
from realplan.profiler.series import QUANTITIES, bodies_of, series_of
from realplan.profiler.worker_api import ProfilerApi
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers
from tests import tiny
from tests.runtime import probes

JOB = {
    "algorithm": "grpo",
    "models": {"actor": tiny.SHAPE},
    "cluster": {"device": "cpu", "devices_per_node": 2},
    "batch": {"prompts": 2, "samples_per_prompt": 2},
    "lengths": {"prompt": 8, "response": 8},
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
RECURRENT = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 2},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "qwen3_5_text": RECURRENT,
    "qwen3_next": RECURRENT | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 20},
}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with LocalWorkers(2, True, tmp_path_factory.mktemp("logs"), [ProfilerApi.module()]) as workers:
        yield workers


@pytest.fixture(scope="module")
def profile(workers):
    return measure_on(workers, realplan.load_job(JOB), no_status)


@pytest.mark.slow
def test_a_job_with_adapters_times_the_same_layers_and_is_priced_from_them(profile):
    whole, adapted = realplan.load_job(JOB), realplan.load_job(JOB | {"training": {"lora": {"rank": 4}}})
    assert bodies_of(adapted) == bodies_of(whole)
    assert all(layer.measured for layer in CostModel(adapted, profile).layers("actor", 1, "megatron", 1, 1))


def test_every_quantity_is_measured_at_every_tp(profile):
    (model,) = profile.models
    assert {(table.quantity, table.tp) for table in model.tables} == {
        (quantity, tp) for quantity in get_args(LayerQuantity) for tp in (1, 2)
    }
    assert all(table.source == "measured" and table.points for table in model.tables)


def test_links_say_where_they_came_from(profile):
    assert {(link.span, link.source, bool(link.points)) for link in profile.links} == {
        ("intra_node", "measured", True),
        ("inter_node", "preset", False),
    }
    assert {link.operation for link in profile.links if link.points} == set(get_args(LinkOperation))


def test_a_saved_profile_prices_a_plan(profile, tmp_path):
    profile.save(tmp_path / "profile.json")
    assert Profile.load(tmp_path / "profile.json").digest == profile.digest
    plan = {"job": JOB, "calls": {"default": {"devices": "0-1", "tp": 2}}}
    profiled = realplan.load_plan(plan, profile=tmp_path / "profile.json").predict()
    assert profiled.to_dict()["basis"] == "profiled"
    assert profiled.step_s != realplan.load_plan(plan).predict().step_s


def job_of(family):
    return realplan.load_job(JOB | {"models": {"actor": tiny.SHAPE | FAMILIES[family] | {"model_type": family}}})


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_layer_is_timed_as_a_tp_rank_has_it(workers, family):
    job = job_of(family)
    shape = job.shapes["actor"]
    wanted = {(series.activity, series.kind): series for series in series_of(job, shape, 2)}
    assert {kind for _, kind in wanted} == {None, *shape.layer_kinds}
    workers.ask_all(Request(remote(ProfilerApi.start)))
    for (activity, kind), series in wanted.items():
        if kind:
            assert set(series.stand_in.layer_kinds) == {kind}
            assert block_parameters(series.stand_in, 1, kind) == block_parameters(shape, 2, kind)
        readings, _ = workers.ask_all(Request(remote(ProfilerApi.measure_series, replace(series, sizes=(16,)))))
        assert set(readings[16]) == set(QUANTITIES[activity])


@pytest.mark.slow
def test_a_profile_has_what_each_kind_keeps_and_training_is_charged_that(workers, tmp_path):
    job = job_of("glm4_moe")
    with mock.patch("realplan.profiler.measure._measure_links", return_value=()):
        measure_on(workers, job, no_status).save(tmp_path / "profile.json")
    profile = Profile.load(tmp_path / "profile.json")
    assert "a layer with full attention and a dense MLP: " in profile_summary(profile)
    kept = {
        table.kind: next(value for size, context, value in table.points if size == context == 16)
        for table in profile.models[0].tables
        if (table.quantity, table.tp) == ("block_activation_bytes", 1)
    }
    layout = LayoutBatch(CostModel(job, profile), "actor", 1, (4,), np.array([[1]]))
    assert len(set(kept.values())) == 2
    assert training_memory(layout, 16, "none", False).layers_bytes == pytest.approx(
        [kept[kind] for kind in kinds_of(layout.shape)]
    )


@pytest.mark.parametrize(("hardware", "memory_gib"), [("NVIDIA A100-SXM4-80GB", 79), ("NVIDIA L40S", 44)])
def test_another_gpu_than_the_jobs_is_refused(hardware, memory_gib):
    job = realplan.load_job(JOB | {"cluster": {"device": "a100-40gb", "devices_per_node": 2}})
    _check_gpu(job, "NVIDIA A100-SXM4-40GB", 39.5)
    with pytest.raises(realplan.InputError, match="profile on the job's device"):
        _check_gpu(job, hardware, memory_gib)


def decode_series(sizes):
    job = realplan.load_job(JOB)
    return replace(next(s for s in series_of(job, job.shapes["actor"], 1) if s.activity == "decode"), sizes=sizes)


def measure_with_little_memory(process, series, free_bytes, failing_batch):
    from realplan.profiler import layers

    def decode(bench, batch, context, real=layers.Bench.decode):
        if batch >= failing_batch:
            raise torch.OutOfMemoryError
        return real(bench, batch, context)

    timer = layers.LayerTimer(process)
    with (
        mock.patch.object(layers.Bench, "decode", decode),
        mock.patch.object(type(process.device), "free_bytes", return_value=free_bytes),
    ):
        return list(timer.measure_series(series))


@pytest.mark.parametrize(
    ("free_bytes", "failing_batch"), [(2**21, 2**30), (2**40, 1024)], ids=["foreseen", "raised by the allocator"]
)
def test_a_point_that_does_not_fit_is_survived(workers, free_bytes, failing_batch):
    arguments = decode_series((1, 2, 1024)), free_bytes, failing_batch
    assert workers.ask_all(Request(remote(measure_with_little_memory, *arguments))) == [[1, 2], [1, 2]]


def let_each_operation_take_memory(process):
    """As NCCL would: 1 GiB for the first collective, and 2 for the sends."""
    mock.patch.object(type(process.device), "free_bytes", side_effect=[gib * 2**30 for gib in (9, 8, 8, 6)]).start()


def stop_taking_memory(process):
    mock.patch.stopall()


def test_nccls_memory_is_what_its_first_operations_take(pool):
    probes.ask(pool, let_each_operation_take_memory)
    try:
        assert pool(lambda workers: _measure_nccl_memory(workers, devices_per_node=3)) == [1, 2 / 2]
    finally:
        probes.ask(pool, stop_taking_memory)
