from realplan.planner.spec.layout import Layout


def test_groups_are_those_of_megatrons_documented_example():
    """Sixteen devices with tp 2 and pp 4, as in the docstring of its `initialize_model_parallel`."""
    layout = Layout(range(16), 2, (1, 1, 1, 1))
    assert layout.groups("tp") == [[first, first + 1] for first in range(0, 16, 2)]
    assert layout.groups("dp") == [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]]
    assert layout.groups("pp") == [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]]


def test_experts_cut_the_replicas_in_two():
    layout = Layout(range(8, 16), 2, (4,), ep=2)
    assert layout.groups("ep") == [[8, 10], [9, 11], [12, 14], [13, 15]]
    assert layout.groups("expert_dp") == [[8, 12], [9, 13], [10, 14], [11, 15]]
    assert layout.groups("expert_dp", "ep") == layout.groups("dp")


def test_context_parallel_ranks_share_a_stage_and_a_replica():
    layout = Layout(range(8), 2, (4,), cp=2)
    assert [layout.position(device) for device in layout.mesh] == [(0, d // 4, d % 2) for d in range(8)]
    assert layout.replica_devices(1) == [4, 5, 6, 7]


def test_experts_are_spread_over_context_parallel_ranks_first():
    layout = Layout(range(16), 2, (4,), ep=2, cp=4)
    assert (layout.group(11, "ep"), layout.group(11, "expert_dp")) == ([9, 11], [3, 7, 11, 15])
    assert layout.groups("expert_dp", "ep") == layout.groups("dp", "cp")
    assert layout.first_holder(stage=0, ep_rank=1, tp_rank=1) == 3


def test_a_reversed_layout_turns_its_stages_and_keeps_its_groups():
    layout = Layout(range(6), 1, (1, 2, 3), reversed=True)
    assert (layout.position(1).stage, layout.leader(1), layout.peer_at_stage(1, 0)) == (2, 1, 5)
    assert layout.groups("pp") == [[0, 2, 4], [1, 3, 5]]
