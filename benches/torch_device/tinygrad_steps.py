"""The same training steps in tinygrad, under its JIT, on OpenCL."""

import os
from collections.abc import Callable
from typing import Any

import workloads

os.environ["DEV"] = "CL"
# To make, this is the kind of build. To tinygrad, it is a number.
os.environ.pop("PROFILE", None)
import tinygrad
from tinygrad import nn

Weights = dict[str, Any]


def resnet(weights: Weights) -> Callable[[Any], Any]:
    norms = {}
    for name in [key.removesuffix(".running_mean") for key in weights if key.endswith(".running_mean")]:
        norms[name] = nn.BatchNorm(len(weights[f"{name}.weight"]))
        norms[name].weight, norms[name].bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        norms[name].running_mean = weights[f"{name}.running_mean"]
        norms[name].running_var = weights[f"{name}.running_var"]
        norms[name].num_batches_tracked = weights[f"{name}.num_batches_tracked"]

    def layer(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        weight = weights[f"{convolution}.weight"]
        return norms[norm](x.conv2d(weight, stride=stride, padding=weight.shape[-1] // 2))

    def block(x: Any, name: str) -> Any:
        shrinks = f"{name}.downsample.1" in norms
        inner = layer(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1).relu()
        shortcut = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        return (layer(inner, f"{name}.conv2", f"{name}.bn2") + shortcut).relu()

    def forward(images: Any) -> Any:
        x = layer(images, "conv1", "bn1", 2).relu().max_pool2d((3, 3), stride=2, padding=1)
        for index in range(8):
            x = block(x, f"layer{1 + index // 2}.{index % 2}")
        return x.mean((2, 3)).linear(weights["fc.weight"].T, weights["fc.bias"])

    return forward


def gpt(weights: Weights) -> Callable[[Any], Any]:
    words = nn.Embedding(workloads.WORDS, workloads.WIDTH)
    words.weight = weights["words"]

    def linear(x: Any, name: str) -> Any:
        return x.linear(weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return x.layernorm() * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def forward(tokens: Any) -> Any:
        x = words(tokens) + weights["positions"]
        for name in [f"blocks.{index}" for index in range(workloads.LAYERS)]:
            packed = linear(norm(x, f"{name}.norm1"), f"{name}.qkv").reshape(*x.shape[:2], 3, workloads.HEADS, -1)
            query, key, value = (packed[:, :, part].transpose(1, 2) for part in range(3))
            attended = query.scaled_dot_product_attention(key, value, is_causal=True)
            x = x + linear(attended.transpose(1, 2).flatten(2), f"{name}.mix")
            x = x + linear(linear(norm(x, f"{name}.norm2"), f"{name}.up").gelu(), f"{name}.down")
        return norm(x, "norm").linear(weights["words"].T).flatten(0, 1)

    return forward


def device_name() -> str:
    return tinygrad.Device["CL"].device_name


def tinygrad_step(name: str) -> Callable[[], Any]:
    """A function that queues one step, and gives its loss. The JIT records the second call."""
    model, inputs, targets = workloads.model_and_batch(name)
    trained = dict(model.named_parameters())
    weights = {key: tinygrad.Tensor(it.numpy()).is_param_(key in trained) for key, it in model.state_dict().items()}
    batch = [tinygrad.Tensor(it.numpy() if it.is_floating_point() else it.int().numpy()) for it in (inputs, targets)]
    tinygrad.Tensor.realize(*weights.values(), *batch)
    if name == workloads.GPT:
        forward, optimizer = gpt(weights), nn.optim.AdamW(list(weights.values()), workloads.GPT_RATE)
    else:
        forward = resnet(weights)
        optimizer = nn.optim.SGD(list(weights.values()), workloads.RESNET_RATE, workloads.MOMENTUM)

    @tinygrad.TinyJit
    def step(inputs: Any, targets: Any) -> Any:
        with tinygrad.Context(TRAINING=1):
            optimizer.zero_grad()
            loss = forward(inputs).sparse_categorical_crossentropy(targets).backward()
            return loss.realize(*optimizer.schedule_step())

    return lambda: step(*batch)


def wait() -> None:
    tinygrad.Device["CL"].synchronize()
