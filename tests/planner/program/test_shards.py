"""Shard maps and transfers, against whole numpy tensors."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from realplan.planner.models.shape import Experts, Shape
from realplan.planner.program.sharding.shard_map import box_size, shard_map, stage_parameters, weight_sizes
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.spec.layout import Layout

NODE = 4
EXPERTS = Experts(count=4, top_k=2, ffn=8)
TIED = Shape(family="llama", layers=3, hidden=4, heads=8, kv_heads=2, head_dim=2, ffn=8, vocab=61, tied_embeddings=True)


@st.composite
def shapes(draw):
    changes = {
        "family": draw(st.sampled_from(["llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"])),
        "layers": draw(st.integers(1, 4)),
        "kv_heads": draw(st.sampled_from([1, 2, 4, 8])),
        "tied_embeddings": draw(st.booleans()),
    }
    if changes["family"] in ("mixtral", "qwen3_moe"):
        changes["experts"] = EXPERTS
    shape = TIED.model_copy(update=changes)
    return shape.with_scalar_head() if draw(st.integers(0, 4)) == 0 else shape


@st.composite
def layouts(draw, shape):
    ep = draw(st.sampled_from([1, 2, 4] if shape.experts else [1]))
    tp, dp = draw(st.sampled_from(shape.tp_degrees(8 // ep))), ep * draw(st.integers(1, 3))
    cuts = sorted(draw(st.sets(st.integers(0, shape.layers))) | {0, shape.layers})
    stages, start = tuple(np.diff(cuts).tolist()), draw(st.integers(0, 9))
    return Layout(range(start, start + tp * dp * len(stages)), tp, stages, ep, reversed=draw(st.booleans()))


moves = shapes().flatmap(lambda shape: st.tuples(st.just(shape), layouts(shape), layouts(shape)))


def numbered_weights(shape):
    """Every element of the model has its own number."""
    weights, start = {}, 1
    for name, size in weight_sizes(shape).items():
        weights[name] = np.arange(start, start + np.prod(size)).reshape(size)
        start += np.prod(size)
    return weights


def parameters(shape, layout, device, weights):
    pieces, by_parameter = shard_map(shape, layout, device), defaultdict(list)
    for piece in pieces:
        by_parameter[piece.parameter].append([side.stop for side in piece.local_box])
    held = {name: np.zeros(np.max(ends, axis=0), dtype=int) for name, ends in by_parameter.items()}
    for piece in pieces:
        held[piece.parameter][np.ix_(*piece.local_box)] += weights[piece.weight][np.ix_(*piece.box)]
    return held


@given(moves)
def test_ep_replicas_hold_every_element_and_no_parameter_has_a_gap(move):
    shape, layout, _ = move
    weights = numbered_weights(shape)
    devices = [device for replica in range(layout.ep) for device in layout.replica_devices(replica)]
    held = [parameters(shape, layout, device, weights) for device in devices]
    numbers = np.concatenate([array.ravel() for own in held for array in own.values()])
    assert set(numbers) == set(range(1, sum(weight.size for weight in weights.values()) + 1))
    if layout.ep == 1:
        assert sum(array.size for array in held[0].values()) == stage_parameters(shape, layout.layers(0), layout.tp)


@settings(max_examples=60)
@given(moves)
@example((TIED, Layout(range(8), 8, (3,)), Layout(range(2, 10), 4, (1, 2))))
@example((TIED, Layout(range(3), 1, (1, 1, 1)), Layout(range(8, 16), 8, (3,))))
def test_transfers_write_each_element_of_the_target_once(move):
    shape, source, target = move
    weights = numbered_weights(shape)
    old = {device: parameters(shape, source, device, weights) for device in source.mesh}
    listed = {device: transfers_of(shape, source, target, NODE, device) for device in {*source.mesh, *target.mesh}}
    for receiver in target.mesh:
        expected = parameters(shape, target, receiver, weights)
        new = {name: np.zeros_like(array) for name, array in expected.items()}
        for sender in source.mesh:
            sent, received = (
                [transfer for transfer in listed[end] if (transfer.sender, transfer.receiver) == (sender, receiver)]
                for end in (sender, receiver)
            )
            assert sent == received
            for transfer in sent:
                part = old[sender][transfer.source.parameter][np.ix_(*transfer.source.box)]
                new[transfer.target.parameter][np.ix_(*transfer.target.box)] += part
                assert sender == receiver or not any(np.isin(part, own).any() for own in old.get(receiver, {}).values())
        assert all(np.array_equal(new[name], expected[name]) for name in expected)


def sent_by_device(source, target, shape=TIED):
    sent = Counter()
    for device in target.mesh:
        for transfer in transfers_of(shape, source, target, NODE, device):
            sent[transfer.sender] += box_size(transfer.source.box)
    return sent


@pytest.mark.parametrize("ep", [1, 2])
def test_senders_are_spread_over_the_holders(ep):
    shape = TIED.model_copy(update={"family": "mixtral", "experts": EXPERTS})
    sent = sent_by_device(Layout(range(4), 1, (3,), ep), Layout(range(4, 12), 2, (3,), ep), shape)
    assert sorted(sent) == [0, 1, 2, 3]
    assert max(sent.values()) < 1.02 * min(sent.values())


def test_a_holder_on_the_same_node_is_preferred():
    assert set(sent_by_device(Layout(range(6), 1, (3,)), Layout(range(6, 8), 1, (3,)))) == {4, 5}
