from collections import Counter
from dataclasses import replace

import pytest

from realplan.planner.models.hf_config import shape_of_config
from realplan.planner.models.parts import Experts
from realplan.planner.program.sharding.shard_map import box_size
from realplan.planner.program.sharding.transfers import transfers_of
from realplan.planner.report.analysis.traffic import traffic_of
from realplan.planner.spec.layout import Layout
from tests.planner.spec.samples import CONFIG


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Layout(range(8), 2, (4, 2)), Layout(range(8), 4, (6,))),
        (Layout(range(4), 1, (6,)), Layout(range(2, 8), 2, (1, 2, 3))),
        (Layout(range(8), 2, (4, 2), reversed=True), Layout(range(8), 2, (4, 2))),
        (Layout(range(4), 1, (1, 5)), Layout(range(2, 8), 2, (1, 2, 3), reversed=True)),
    ],
)
@pytest.mark.parametrize("experts", [None, Experts(count=4, top_k=2, ffn=32, dense_layers=2)])
def test_traffic_is_the_sum_of_the_transfers_that_a_run_makes(source, target, experts):
    shape, sent = shape_of_config(CONFIG).model_copy(update={"experts": experts}), Counter()
    source = replace(source, ep=2 if experts else 1)
    for device in source.mesh:
        for transfer in transfers_of(shape, source, target, 4, device):
            if transfer.sender == device:
                sent[device, transfer.receiver] += box_size(transfer.source.box)
    assert traffic_of(shape, source, target, 4) == sent
