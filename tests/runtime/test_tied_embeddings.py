"""What gloo would forgive: its stand-in for reduce-scatter leaves every replica the whole sum, and NCCL's does not."""

import pytest

from realplan.planner.program.sharding.shard_map import EMBEDDING
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.training import Training
from tests.runtime import probes


def share_of_the_embedding(process, checkpoint, layout):
    from realplan.runtime.model.optimizer import Optimizer
    from realplan.runtime.worker.trained_state import state_views

    optimizer = Optimizer(probes.build(process, checkpoint, layout), Training(), lambda: None)
    return {chunk for chunk in state_views(optimizer) if chunk.weight == EMBEDDING}


@pytest.mark.parametrize("backwards", [False, True])
def test_both_ends_share_out_a_tied_embedding_alike(pool, inputs, backwards):
    layout = Layout(range(4), 1, (1, 3), reversed=backwards)
    shares = probes.ask(pool, share_of_the_embedding, probes.Checkpoint.of(inputs / "actor"), layout)
    assert all(shares)
    assert shares[:2] == shares[2:]
