"""`BatchNormReLU` on the device, against torch's three operators on the CPU."""

import pytest
import torch
from opdock.nn import BatchNormReLU
from torch import nn
from torch.testing import assert_close


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_it_is_fused_only_where_that_keeps_it_on_the_device(device, layout, new_fallbacks, request):
    torch.manual_seed(0)
    layer, norm = BatchNormReLU(11).to(device), nn.BatchNorm2d(11)
    *inputs, gradient = (torch.randn(4, 11, 3, 5).contiguous(memory_format=layout) for _ in range(3))
    own = [tensor.to(device).requires_grad_() for tensor in inputs]
    output, expected = layer(*own), (norm(inputs[0].requires_grad_()) + inputs[1].requires_grad_()).relu()
    actual = output, *torch.autograd.grad(output, [*own, *layer.parameters()], gradient.to(device)), *layer.buffers()
    wanted = expected, *torch.autograd.grad(expected, [*inputs, *norm.parameters()], gradient), *norm.buffers()
    assert_close(actual, wanted, rtol=1e-4, atol=1e-4, check_device=False)
    with torch.no_grad():
        assert_close(layer.eval()(*own).cpu(), (norm.eval()(inputs[0]) + inputs[1]).relu())

    has_primitives = request.config.getoption("adapter") in ("sim", "fixed", "opencl")
    assert ("opdock" in output.grad_fn.name()) == has_primitives
    assert not any(has_primitives or "fused" in operator for operator in new_fallbacks())
