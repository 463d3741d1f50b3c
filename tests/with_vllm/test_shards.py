"""vLLM's parameters and memory in a worker, outside any program."""

import random
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import realplan
from realplan.planner.errors import RunError
from realplan.planner.program.lowering import WEIGHTS
from realplan.planner.units import GIB
from realplan.runtime.data.model_source import find_source
from realplan.runtime.vllm.settings import PAGE_TOKENS, VllmSettings
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_families import MODELS
from tests.with_vllm.jobs import grpo, on_vllm


def planned(inputs, actor=None, devices="1-2", **keys):
    plan = realplan.load_plan({"job": grpo(inputs, actor), "calls": on_vllm(devices, **keys)})
    source = find_source(plan.job, "actor")
    return plan, source, VllmSettings.of(plan.job, plan.program.runs[0], source.numerics)


def start(process, settings):
    from realplan.runtime.vllm.launch import start_vllm

    return start_vllm(settings, process.device, process.groups, is_refilled=True)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_the_shard_map_puts_each_value_where_vllms_own_loader_does(family, inputs, pool, tmp_path):
    _, source, settings = planned(inputs, tiny.save_model(tmp_path, family, **MODELS[family]), "0-3", tp=4)
    assert probes.ask(pool, differences_from_its_loader, settings, source) == [[]] * 4


def differences_from_its_loader(process, settings, source):
    from realplan.runtime.model.weights import load_weights

    held, filled = start(process, settings), []
    held.restore(WEIGHTS)
    model = held.model.engine.apply_model(lambda model: model)[0]
    files = load_file(source.folder / "model.safetensors")
    for fill in (lambda: load_weights(held.model, source, 0), lambda: model.load_weights(files.items())):
        for parameter in model.parameters():
            parameter.data.zero_()
        fill()
        filled.append({name: parameter.clone() for name, parameter in model.named_parameters()})
    held.model.close()
    return [name for name, ours in filled[0].items() if not (ours.any() and ours.equal(filled[1][name]))]


def test_memory_is_held_only_while_the_plan_counts_it_and_the_workers_state_is_left_alone(inputs, pool):
    budget_bytes = 5 * PAGE_TOKENS * 4 * 2 * 8 * 4
    _, _, settings = planned(inputs, tp=2, kv_cache_gib=budget_bytes / GIB)
    # The embedding is padded to 64 rows, and the cache has one empty page.
    weights, cache = 4 * (32 * 32 + 32 + 4 * (2 * 32 + 32 * 32 + 32 * 16 + 3 * 24 * 32)), budget_bytes * 6 // 5
    cycle = [(0, 0), (weights, 0), (weights, cache), (weights, 0), (0, 0)]
    assert probes.ask(pool, memory_in_a_cycle, settings) == [cycle] * 2


def memory_in_a_cycle(process, settings):
    def state():
        return random.getstate(), torch.get_rng_state().tolist(), torch.get_num_threads()

    before = state()
    if not (held := start(process, settings)):
        return None
    assert state() == before
    assert sys.modules["vllm.envs"].VLLM_NO_USAGE_STATS
    shard, readings = held.model, []
    pools = shard.engine.collective_rpc(lambda worker: worker.pools)[0]
    for change in (tuple, shard.wake_weights, shard.wake_cache, shard.free_cache, shard.free_weights):
        change()
        readings.append(tuple(sum(it.nbytes() for it in pools.storages(tag)) for tag in ("weights", "kv_cache")))
    shard.close()
    return readings


def test_a_parameter_that_the_shard_map_does_not_describe_stops_the_start(inputs, pool):
    _, _, settings = planned(inputs, devices=0)
    (refusal,) = probes.ask(pool, start_with_a_wider_mlp, settings)
    assert "model.layers.0.mlp.gate_up_proj.weight is [128, 32] of torch.float32" in refusal
    assert "shard map it is [96, 32]" in refusal


def start_with_a_wider_mlp(process, settings):
    config = replace(settings, shape=settings.shape.model_copy(update={"ffn": 64})).model_config()
    try:
        with mock.patch.object(VllmSettings, "model_config", return_value=config):
            return start(process, settings)
    except RunError as error:
        return str(error)
