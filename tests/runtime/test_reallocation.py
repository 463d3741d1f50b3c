"""Reallocation between real processes is bit-exact, and takes at most two buckets."""

import time

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.spec.layout import Layout
from realplan.runtime.device.exchange import Exchange
from tests import tiny
from tests.runtime import probes

BUCKET_BYTES = 2048
LAYOUTS = [
    Layout(range(start, start + tp * dp * len(stages)), tp, stages)
    for tp in (1, 2, 4)
    for dp in (1, 2, 3, 4)
    for stages in ((4,), (2, 2), (1, 3), (2, 1, 1), (1, 1, 1, 1))
    for start in range(5 - tp * dp * len(stages))
]


@pytest.fixture(scope="module", params=["tied llama", "qwen2 in bf16"])
def checkpoint(request, inputs, tmp_path_factory):
    if request.param == "tied llama":
        return probes.Checkpoint.of(inputs / "actor")
    return probes.Checkpoint.of(tiny.save_model(tmp_path_factory.mktemp("qwen2"), "qwen2")).in_bf16()


@settings(max_examples=12)
@given(source=st.sampled_from(LAYOUTS), target=st.sampled_from(LAYOUTS))
@example(source=Layout(range(4), 4, (4,)), target=Layout(range(4), 2, (1, 3)))
@example(source=Layout(range(1, 4), 1, (2, 1, 1)), target=Layout(range(4), 4, (4,)))
@example(source=Layout(range(2), 2, (4,)), target=Layout(range(2, 4), 1, (2, 2)))
@example(source=Layout(range(4), 1, (1, 3)), target=Layout(range(4), 1, (1, 3), reversed=True))
@example(source=Layout(range(1, 4), 1, (2, 1, 1), reversed=True), target=Layout(range(4), 2, (2, 2)))
@pytest.mark.slow_except("tied llama")
def test_the_target_equals_a_fresh_load(pool, checkpoint, source, target):
    for differing, extra_bytes in probes.ask(pool, probes.reallocate, checkpoint, source, target, BUCKET_BYTES):
        assert not differing
        assert extra_bytes <= 2 * BUCKET_BYTES


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Layout(range(4), 1, (4,), ep=4), Layout(range(4), 2, (4,), ep=2)),
        (Layout(range(4), 1, (1, 3), ep=2), Layout(range(1, 4), 1, (4,))),
        (Layout(range(2), 2, (4,)), Layout(range(4), 1, (4,), ep=4)),
    ],
    ids=str,
)
def test_experts_move_between_degrees_of_ep(pool, source, target, tmp_path):
    checkpoint = probes.Checkpoint.of(tiny.save_model(tmp_path, "mixtral", num_local_experts=4))
    answers = probes.ask(pool, probes.reallocate, checkpoint, source, target, BUCKET_BYTES)
    assert [differing for differing, _ in answers] == [[]] * 4


def test_the_meter_sees_the_buckets(pool, checkpoint):
    layouts = Layout(range(2), 2, (4,)), Layout(range(2), 1, (2, 2))
    (_, extra_bytes), *_ = probes.ask(pool, probes.reallocate, checkpoint, *layouts, BUCKET_BYTES)
    assert extra_bytes > BUCKET_BYTES


def arrives_unawaited(process, checkpoint, source, target):
    from realplan.runtime.worker.reallocation import Reallocation

    old, expected = probes.build(process, checkpoint, source), probes.build(process, checkpoint, target)
    new = probes.build(process, checkpoint, target, load=False)
    transfers = transfers_of(checkpoint.shape, source, target, 4, process.device.index)
    started = Reallocation(Exchange(process.device, process.groups.transfers, BUCKET_BYTES), transfers, old, new)
    deadline_s, arrived = time.monotonic() + 30, False
    while not arrived and time.monotonic() < deadline_s:
        arrived = all(map(torch.equal, new.parameters(), expected.parameters()))
    started.finish()
    return arrived


def test_it_proceeds_beside_other_work(pool, checkpoint):
    layouts = Layout(range(4), 1, (1, 1, 1, 1)), Layout(range(4), 2, (4,))
    assert probes.ask(pool, arrives_unawaited, checkpoint, *layouts) == [True] * 4


def swap_with_neighbour(process):
    """Large and small tensors, of which each end holds other ones contiguously."""

    def parcel(seed, strided):
        generator = torch.Generator().manual_seed(seed)
        sizes = [(3, 5), (300, 200), (1, 7), (200, 300), (900, 400), (256, 128)]
        tensors = [torch.randn(size, generator=generator) for size in sizes]
        return [tensor.T.contiguous().T if index % 3 == strided else tensor for index, tensor in enumerate(tensors)]

    me, peer = process.device.index, process.device.index ^ 1
    received = parcel(9, strided=0)
    Exchange(process.device, process.groups.transfers, 2**19).complete({peer: parcel(me, strided=1)}, {peer: received})
    return all(map(torch.equal, received, parcel(peer, strided=2)))


def test_large_tensors_arrive_whichever_end_stages_them(pool):
    assert probes.ask(pool, swap_with_neighbour) == [True] * 4
