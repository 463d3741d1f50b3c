import pytest
import torch

from realplan.runtime.device.device import Device
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.kernels.plain.layers import linear


@pytest.mark.parametrize("rows", [(1,), (2,), (7, 1), (32,), (33,)], ids=str)
def test_every_way_to_multiply_agrees(rows):
    torch.manual_seed(0)
    values, weight, bias = torch.randn(*rows, 400)[..., ::2], torch.randn(500, 200)[:450], torch.randn(450)
    expected = (values.double() @ weight.double().T + bias).float()
    torch.testing.assert_close(linear(values, weight, bias), expected, atol=1e-4, rtol=0)


def test_the_meter_follows_tensors_from_one_watch_to_the_next():
    device = Device(0, 1, is_cpu=True)
    meter = MemoryMeter(device)
    with meter.watch("first"):
        kept = torch.empty(1000), device.host_buffer(10**6)
        torch.empty(500)
    with meter.watch("second"):
        kept[0].untyped_storage().resize_(0)
    assert meter.readings == [("first", 6000, 4000), ("second", 4000, 0)]
