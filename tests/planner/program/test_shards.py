"""Shard maps and transfers, against whole numpy tensors."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from realplan.planner.models.hf_config import shape_of_config
from realplan.planner.models.parts import Experts
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import box_size, shard_map, stage_parameters, weight_sizes
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.vllm_rules import ARCHITECTURES

NODE = 4
EXPERTS = Experts(count=4, top_k=2, ffn=8)
TIED = Shape(family="llama", layers=3, hidden=4, heads=8, kv_heads=2, head_dim=2, ffn=8, vocab=61, tied_embeddings=True)
SMALL = {"num_hidden_layers": 4, "hidden_size": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 2}
SMALL |= {"intermediate_size": 8, "vocab_size": 61}
MOE = SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 2, "linear_value_head_dim": 3}
LATENT = {"q_lora_rank": 3, "kv_lora_rank": 3, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 3}
LATER_FAMILIES = {
    "qwen3_5_text": SMALL | LINEAR,
    "qwen3_next": MOE | LINEAR | {"shared_expert_intermediate_size": 16},
    "nemotron_h": MOE | LINEAR | {"hybrid_override_pattern": "ME*-", "moe_latent_size": 2},
    "glm4_moe": MOE | {"attention_bias": True},
    "glm_moe_dsa": MOE | LATENT | {"index_n_heads": 2, "index_head_dim": 2, "index_topk_pattern": "FSFS"},
    "gpt_oss": MOE,
    "gemma4_text": MOE
    | {"enable_moe_block": True, "hidden_size_per_layer_input": 0, "global_head_dim": 4, "attention_k_eq_v": True},
}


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
    if draw(st.booleans()):
        shape = shape_of_config(
            LATER_FAMILIES[family := draw(st.sampled_from(list(LATER_FAMILIES)))] | {"model_type": family}
        )
    return shape.with_scalar_head() if draw(st.integers(0, 4)) == 0 else shape


@st.composite
def layouts(draw, shape):
    ep = draw(st.sampled_from([1, 2, 4] if shape.experts else [1]))
    tp, dp = draw(st.sampled_from(shape.tp_degrees(8 // ep))), ep * draw(st.integers(1, 3))
    cuts = sorted(draw(st.sets(st.integers(0, shape.layers))) | {0, shape.layers})
    stages, start = tuple(np.diff(cuts).tolist()), draw(st.integers(0, 9))
    return Layout(range(start, start + tp * dp * len(stages)), tp, stages, ep, reversed=draw(st.booleans()))


@st.composite
def moves_to_vllm(draw):
    """With 130 tokens, the padding leaves some ranks none."""
    shape = draw(shapes().filter(lambda shape: shape.family in ARCHITECTURES and not shape.scalar_head))
    shape, tp = shape.model_copy(update={"vocab": draw(st.sampled_from([61, 130]))}), 2 ** draw(st.integers(0, 3))
    target = Layout(range(2, 2 + tp * draw(st.integers(1, 2))), tp, (shape.layers,), engine="vllm")
    return shape, draw(layouts(shape)), target


moves = shapes().flatmap(lambda shape: st.tuples(st.just(shape), layouts(shape), layouts(shape)))


def numbered_weights(shape):
    """Every element of the model has its own number."""
    weights, start = {}, 1
    for name, size in weight_sizes(shape).items():
        weights[name] = np.arange(start, start + np.prod(size)).reshape(size)
        start += np.prod(size)
    return weights


def at(box):
    return tuple(slice(side.start, side.stop) for side in box)


def parameters(shape, layout, device, weights):
    pieces, by_parameter = shard_map(shape, layout, device), defaultdict(list)
    for piece in pieces:
        by_parameter[piece.parameter].append([side.stop for side in piece.local_box])
    held = {name: np.zeros(np.max(ends, axis=0), dtype=int) for name, ends in by_parameter.items()}
    for piece in pieces:
        held[piece.parameter][at(piece.local_box)] += weights[piece.weight][at(piece.box)]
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


@settings(max_examples=80)
@given(moves | moves_to_vllm())
@example((TIED, Layout(range(8), 8, (3,)), Layout(range(2, 10), 4, (1, 2))))
@example((TIED, Layout(range(3), 1, (1, 1, 1)), Layout(range(8, 16), 8, (3,))))
def test_transfers_write_each_element_of_the_target_once(move):
    shape, source, target = move
    weights = numbered_weights(shape)
    old = {device: parameters(shape, source, device, weights) for device in source.mesh}
    sent, received = defaultdict(list), defaultdict(list)
    for device in {*source.mesh, *target.mesh}:
        for transfer in transfers_of(shape, source, target, NODE, device):
            for lists, end in ((sent, transfer.sender), (received, transfer.receiver)):
                if end == device:
                    lists[transfer.receiver, transfer.sender].append(transfer)
    assert sent == received
    for receiver in target.mesh:
        expected = parameters(shape, target, receiver, weights)
        new = {name: np.zeros_like(array) for name, array in expected.items()}
        was_here = np.zeros(1 + sum(weight.size for weight in weights.values()), dtype=bool)
        for own in old.get(receiver, {}).values():
            was_here[own] = True
        for sender in source.mesh:
            for transfer in sent[receiver, sender]:
                part = old[sender][transfer.source.parameter][at(transfer.source.box)]
                new[transfer.target.parameter][at(transfer.target.box)] += part
                assert sender == receiver or not was_here[part].any()
        assert all(np.array_equal(new[name], expected[name]) for name in expected)


def test_a_rank_of_linear_attention_holds_its_key_heads_q_k_v_z_b_and_a_in_that_order():
    def rows_of_in_proj(family):
        shape = shape_of_config(LATER_FAMILIES[family] | {"model_type": family})
        pieces = shard_map(shape, Layout(range(2), 2, (4,)), 1)
        pieces = [p for p in pieces if p.parameter == "decoder.layers.0.self_attention.in_proj.weight"]
        assert [row for piece in pieces for row in piece.local_box[0]] == list(range(40))
        return [(piece.weight.split(".")[-2].removeprefix("in_proj_"), row) for piece in pieces for row in piece.box[0]]

    def rows(tensor, *spans):
        return [(tensor, row) for start, stop in spans for row in range(start, stop)]

    # The second of two ranks has key heads 2 and 3 of size 2, and value heads 4 to 7 of size 3.
    apart = rows("qkv", (4, 8), (12, 16), (28, 40)) + rows("z", (12, 24)) + rows("b", (4, 8)) + rows("a", (4, 8))
    assert rows_of_in_proj("qwen3_5_text") == apart
    # Here each key head has 16 rows of q, k, v and z, and 4 of b and a.
    qkvz = rows("qkvz", (32, 34), (48, 50), (34, 36), (50, 52), (36, 42), (52, 58), (42, 48), (58, 64))
    assert rows_of_in_proj("qwen3_next") == qkvz + rows("ba", (8, 10), (12, 14), (10, 12), (14, 16))


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("qwen3_5_text", {"linear_num_key_heads": 2}, "the 2 key heads of the recurrent layers"),
        ("qwen3_next", {"shared_expert_intermediate_size": 6}, "a weight of width 6"),
        ("gemma4_text", {"num_global_key_value_heads": 1, "global_head_dim": 2}, "a weight of width 18"),
    ],
)
def test_tp_must_divide_every_kind_of_layer(family, keys, expected):
    shape = shape_of_config(LATER_FAMILIES[family] | keys | {"model_type": family})
    assert shape.tp_degrees(8) == [1, 2]
    assert shape.tp_obstacle(4) == f"tp 4 does not divide {expected}"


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
