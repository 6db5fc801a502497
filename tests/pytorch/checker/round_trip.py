"""With OPDOCK_COMPARE set, a call that a kernel declines reaches torch's CPU kernel through the kernel's arguments."""

import sys
import tempfile
from pathlib import Path

import opdock
import torch
import torch.nn.functional as F
from opdock.device import _catalog, kernel_schema

TESTS = Path(__file__).parents[2]
sys.path += [str(TESTS / folder) for folder in ("operators", "pytorch", "pytorch/device/takeover")]

CALLS = {
    "add.out": lambda x: torch.add(x, x[0], alpha=2),
    "cat.out": lambda x: torch.cat([x, x[:1]]),
    "clamp.out": lambda x: x.clamp(max=0.5),
    "gelu.out": lambda x: F.gelu(x, approximate="tanh"),
    "sum.IntList_out": lambda x: x.sum([0], True, dtype=torch.double),
    "argmax.out": lambda x: (x.argmax(), x.argmax(1)),
    "masked_select": lambda x: x.masked_select(x > 0),
    "native_layer_norm": lambda x: F.layer_norm(x, [4], x[0]),
    "convolution_backward": lambda x: torch.ops.aten.convolution_backward(
        x[None, :1], x[None], x[None, :, :1], None, [1], [0], [1], False, [0], 1, [False, True, False]
    )[1],
    "index.Tensor": lambda x: x[:, [3, 0]],
    "_index_put_impl_": lambda x: x.index_put((x[:, 0].long() * 0,), x, accumulate=True),
    "tril_indices": lambda x: torch.tril_indices(3, 3, dtype=torch.int32, device=x.device),
    "_foreach_mul.ScalarList": lambda x: torch._foreach_mul([x.long(), x[0].long()], [2, 3]),
}


def main():
    import bare_adapter
    import spies

    with tempfile.TemporaryDirectory() as folder:
        _catalog.find_devices(bare_adapter.compile_into(folder))
    spies.define([kernel_schema(f"aten::{name}") for name in CALLS])
    device = opdock.register_device("bare")
    data = torch.linspace(-3, 4, 12).view(4, 3).t()
    for name, call in CALLS.items():
        torch.testing.assert_close(call(data.to(device)), call(data), check_device=False)
        (operator,) = [it for it in _catalog.operators(_catalog.registered[0]) if it.name == f"aten::{name}"]
        assert operator.fallback_calls > 0, name


main()
