"""What the layers refuse, and what their composites cost."""

import ctypes as c
import itertools

import pytest
import torch
from layers_calls import CALLS
from layers_support import ADAPTIVE, CEIL, COUNT_PADDING, Meter, on
from layers_support import device as device
from opdock_ctypes import OpdockError
from opdock_programs import Program

UNSEEN_CONSTANTS = itertools.count(0x1A7E5_0000)


def programs_made():
    """Makes a new program, whose id counts those before it."""
    program = Program()
    program.store(torch.int64, program.constant(torch.int64, next(UNSEEN_CONSTANTS)))
    return c.cast(program.handle, c.POINTER(c.c_uint64))[1]


def run(device, name, batch, size, dtype=torch.float32):
    operator, arguments = CALLS[name](batch, size, dtype)
    device.call(operator, **arguments)


@on("host")
@pytest.mark.parametrize("name", CALLS)
def test_new_shapes_make_no_new_programs(device, name):
    run(device, name, 2, 5)
    before = programs_made()
    for batch, size in [(1, 7), (3, 10), (2, 11)]:
        run(device, name, batch, size)
    assert programs_made() == before + 1


@on("host")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["planes", "last"])
def test_a_pointwise_convolution_copies_nothing(device, memory_format):
    for name in ["convolution", "convolution_backward_input", "convolution_backward_weight"]:
        operator, arguments = CALLS[f"{name}/pointwise"](2, 24, torch.float32)
        for key in {"input", "output", "grad_input", "grad_output"} & set(arguments):
            arguments[key] = arguments[key].contiguous(memory_format=memory_format)
        with Meter(device) as meter:
            device.call(operator, **arguments)
        assert meter.peak == 0, name


def f32(*shape):
    return torch.ones(shape)


# The calls have a batch of 2 and a size of 6.
MISTAKES = [
    ("convolution", {"input": f32(2, 4)}, "'input': expected f16, bf16, f32 or f64 with 3 to 5 dimensions"),
    ("convolution", {"input": f32(2, 4, 6, 6).int()}, "'input': expected f16"),
    ("convolution", {"weight": f32(4, 3, 3, 3)}, r"'weight': expected f32\[a multiple of 1, 4, window"),
    ("convolution", {"weight": f32(4, 4, 3, 3).half()}, "'weight': expected f32"),
    ("convolution", {"weight": f32(4, 4, 0, 3)}, "'weight': expected 2 integers from 1"),
    ("convolution", {"dilation": [1, 4]}, "'weight': its window spans 9 positions in dimension 3, but .* has 8"),
    ("convolution", {"groups": 3}, "'groups': expected a divisor of the 4 channels"),
    ("convolution", {"groups": 0}, "'groups': expected a divisor"),
    ("convolution", {"stride": [1]}, "'stride': expected 2 integers from 1"),
    ("convolution", {"stride": [1, 2**40]}, "'stride': expected 2 integers from 1 to 2147483647"),
    ("convolution", {"padding": [1, -1]}, "'padding': expected 2 integers from 0"),
    ("convolution", {"padding_after": [1, 0]}, r"'output': expected f32\[2, 4, 6, 5\]"),
    ("convolution", {"bias": f32(3)}, r"'bias': expected f32\[4\]"),
    ("convolution_backward_input", {"stride": [2, 2]}, r"'grad_output': expected f32\[2, 4, 3, 3\]"),
    ("convolution_backward_weight", {"groups": 2}, "'grad_weight': expected f32"),
    ("max_pool", {"input": f32(2, 2, 0, 6)}, "'input': a spatial dimension of .* is empty"),
    ("max_pool", {"padding": [2, 1]}, "'padding': 2 is more than half of the window, 3"),
    ("max_pool", {"dilation": None}, "'dilation': it is NULL, but the pool is not adaptive"),
    ("max_pool", {"dilation": [1, 9]}, "'window': it spans 19 positions"),
    ("max_pool", {"flags": CEIL}, r"'output': expected f32\[2, 2, 4, 4\]"),
    ("max_pool", {"flags": COUNT_PADDING}, "'flags': unknown flags 0x2"),
    ("max_pool", {"flags": ADAPTIVE}, "'window': it must be NULL for an adaptive pool"),
    ("max_pool_backward", {"positions": f32(2, 2, 3, 3).int()}, "'positions': expected i64"),
    ("average_pool/adaptive", {"flags": ADAPTIVE | CEIL}, "'flags': an adaptive pool takes no other flag"),
    ("average_pool_backward/adaptive", {"grad_output": f32(2, 3, 3, 3)}, "'grad_output': expected the dtype, batch"),
    ("softmax", {"dimension": 3}, "'dimension': expected 0 to 2"),
    ("softmax", {"dimension": -1}, "'dimension': expected 0 to 2"),
    ("softmax", {"output": f32(20, 6, 6).half()}, "'output': expected f32"),
    ("softmax_backward", {"grad_output": f32(20, 6)}, "'grad_output': expected f32"),
    ("layer_norm", {"weight": f32(5)}, r"'weight': expected .* of shape \[6\]"),
    ("layer_norm", {"mean": f32(20, 6, 1)}, r"'mean': expected f32\[20, 6\]"),
    ("layer_norm", {"eps": -1.0}, "'eps': expected a finite number of at least 0"),
    ("rms_norm_backward", {"invrms": f32(20, 6).double()}, "'invrms': expected f32"),
    ("group_norm", {"mean": f32(20, 4)}, r"'mean': expected the shape \[20, a divisor of 6\]"),
    ("attention", {"query": f32(2, 6, 2)}, "'query': expected .* with 4 dimensions"),
    ("attention", {"key": f32(2, 3, 6, 2)}, "'key': the heads of .* do not divide those of the query"),
    ("attention", {"value": f32(2, 1, 5, 2)}, r"'value': expected f32\[2, 1, 6, 2\]"),
    ("attention", {"mask": f32(6, 5)}, r"'mask': .* to broadcast to \[2, 2, 6, 6\]"),
    ("attention", {"flags": 3}, "'flags': the two causal flags exclude each other"),
    ("attention", {"dropout": 1.5}, "'dropout': expected a probability"),
    ("attention", {"scale": float("nan")}, "'scale': expected a finite number"),
    ("attention_backward", {"mask": f32(6).bool(), "grad_mask": f32(6)}, "'grad_mask': it needs a mask of floats"),
]


@on("sim")
@pytest.mark.parametrize(("name", "changes", "message"), MISTAKES)
def test_a_mistake_is_named(device, name, changes, message):
    operator, arguments = CALLS[name](2, 6, torch.float32)
    arguments |= changes
    with pytest.raises(OpdockError, match=f"INVALID_ARGUMENT: {operator}: argument {message}"):
        device.call(operator, **arguments)
    assert all((it == 1).all() for it in arguments.values() if torch.is_tensor(it) and it.is_floating_point())
