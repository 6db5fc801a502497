"""A valid call of each layer's operator, on each path of its composite, for any batch and size.

Each function gives the operator's name and its arguments. The values mean nothing.
"""

from functools import partial

import torch
from layers_support import ADAPTIVE, CAUSAL


def convolution(operator, batch, size, dtype, taps=3, stride=1, groups=1, dilation=1):
    padding, count = taps // 2 * dilation, (size - 1) // stride + 1
    shapes = [batch, 4, size, size], [4, 4 // groups, taps, taps], [batch, 4, count, count]
    names = {
        "convolution": ["input", "weight", "output"],
        "convolution_backward_input": ["grad_input", "weight", "grad_output"],
        "convolution_backward_weight": ["input", "grad_weight", "grad_output"],
    }
    tensors = {name: torch.ones(shape, dtype=dtype) for name, shape in zip(names[operator], shapes, strict=True)}
    return operator, dict(tensors, stride=[stride] * 2, padding=[padding] * 2, dilation=[dilation] * 2, groups=groups)


def pool(operator, batch, size, dtype, adaptive=False):
    count = 3 if adaptive else (size - 1) // 2 + 1
    prefix = "grad_" if operator.endswith("backward") else ""
    arguments = {"flags": ADAPTIVE} if adaptive else {"window": [3, 3], "stride": [2, 2], "padding": [1, 1]}
    arguments[f"{prefix}input"] = torch.ones(batch, 2, size, size, dtype=dtype)
    arguments[f"{prefix}output"] = torch.ones(batch, 2, count, count, dtype=dtype)
    if operator.startswith("max"):
        arguments |= {"positions": torch.zeros(batch, 2, count, count).long(), "dilation": None if adaptive else [1, 1]}
    return operator, arguments


def softmax(operator, batch, size, dtype):
    names = ["input", "output"] if operator == "softmax" else ["grad_output", "output", "grad_input"]
    return operator, {name: torch.ones(10 * batch, size, size, dtype=dtype) for name in names} | {"dimension": 2}


def norm(operator, batch, size, dtype):
    shape, is_forward = [10 * batch, size, size], operator.endswith("norm")
    data = ["input", "output"] if is_forward else ["grad_output", "input", "grad_input"]
    arguments = {name: torch.ones(shape, dtype=dtype) for name in data}
    arguments |= {name: torch.ones(shape[:2]) for name in (["invrms"] if "rms" in operator else ["mean", "invstd"])}
    return operator, arguments | {name: torch.ones(size) for name in ["weight", "grad_weight"][: 2 - is_forward]}


def attention(operator, batch, size, dtype, **numbers):
    arguments = {name: torch.ones(batch, 2, size, 2, dtype=dtype) for name in ["query", "output"]}
    arguments |= {name: torch.ones(batch, 1, size, 2, dtype=dtype) for name in ["key", "value"]}
    if operator.endswith("backward"):
        arguments |= {f"grad_{name}": tensor.clone() for name, tensor in arguments.items()}
    return operator, dict(arguments, log_sum_exp=torch.ones(batch, 2, size), scale=1.0, **numbers)


FAMILIES = {
    convolution: (
        ["convolution", "convolution_backward_input", "convolution_backward_weight"],
        {"pointwise": {"taps": 1}, "strided": {"stride": 2}, "depthwise": {"groups": 4}, "dilated": {"dilation": 999}},
    ),
    pool: (
        ["max_pool", "max_pool_backward", "average_pool", "average_pool_backward"],
        {"adaptive": {"adaptive": True}},
    ),
    softmax: (["softmax", "softmax_backward"], {}),
    norm: ([f"{kind}_norm{suffix}" for kind in ["layer", "rms", "group"] for suffix in ["", "_backward"]], {}),
    attention: (["attention", "attention_backward"], {"causal_dropout": {"flags": CAUSAL, "dropout": 0.1}}),
}

CALLS = {
    f"{operator}/{variant}".removesuffix("/"): partial(family, operator, **settings)
    for family, (operators, variants) in FAMILIES.items()
    for operator in operators
    for variant, settings in ({"": {}} | variants).items()
}
