"""One training step of batch norm, forward and backward, as each side of the benchmark does it."""

import ctypes as c
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from opdock_ctypes import BUILD, Call, Device

EPS, MOMENTUM = 1e-5, 0.1
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}

# Gives the output and the input's gradient.
Step = Callable[[], tuple[torch.Tensor, torch.Tensor]]

onednn = c.CDLL(str(BUILD / "bench_batch_norm_onednn.so"))
onednn.layer_create.restype = c.c_void_p


@dataclass(frozen=True)
class Case:
    layout: str
    shape: tuple[int, int, int, int]
    dtype: str
    threads: int

    def __str__(self) -> str:
        return f"{self.layout} {'x'.join(map(str, self.shape))} {self.dtype} threads={self.threads}"


class Contenders:
    """All sides use the same tensors, except that torch allocates its own results."""

    def __init__(self, case: Case) -> None:
        self.case = case
        torch.set_num_threads(case.threads)
        channels = case.shape[1]
        self.x, self.dy, self.y, self.dx = (
            torch.empty(case.shape, dtype=DTYPES[case.dtype], memory_format=LAYOUTS[case.layout]) for _ in range(4)
        )
        for tensor in self.x, self.dy:
            samples = flat(tensor).view(case.shape[0], -1)
            samples.copy_(torch.randn(samples.shape[1]))
        self.weight, self.bias, self.running_mean, self.running_var = torch.rand(4, channels) + 0.5
        self.mean, self.invstd, self.grad_weight, self.grad_bias = torch.empty(4, channels)

    def opdock(self, group: c.c_void_p | None = None) -> Step:
        device = Device("cpu", self.case.threads)
        both = {"group": group, "input": self.x, "weight": self.weight, "mean": self.mean, "invstd": self.invstd}
        both["count"] = torch.zeros(1, dtype=torch.int64)
        state = {"bias": self.bias, "running_mean": self.running_mean, "running_var": self.running_var}
        gradients = {"grad_input": self.dx, "grad_weight": self.grad_weight, "grad_bias": self.grad_bias}
        settings = {"momentum": MOMENTUM, "eps": EPS, "output": self.y}
        forward = Call(device, "sync_batch_norm_forward", both | state | settings)
        backward = Call(device, "sync_batch_norm_backward", both | gradients | {"grad_output": self.dy})

        def step() -> tuple[torch.Tensor, torch.Tensor]:
            forward.dispatch()
            backward.dispatch()
            return self.y, self.dx

        return step

    def onednn(self) -> Step | None:
        tensors = [self.x, self.dy, self.y, self.dx, self.weight, self.bias]
        tensors += [self.mean, self.invstd, self.grad_weight, self.grad_bias]
        buffers = (c.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        is_bf16, is_channels_last = self.case.dtype == "bf16", self.case.layout == "channels-last"
        shape = (c.c_int64 * 4)(*self.case.shape)
        address = onednn.layer_create(shape, is_bf16, is_channels_last, c.c_float(EPS), buffers, self.case.threads)
        layer = c.c_void_p(address)
        if not layer:
            return None

        def step() -> tuple[torch.Tensor, torch.Tensor]:
            onednn.layer_step(layer)
            return self.y, self.dx

        weakref.finalize(step, onednn.layer_destroy, layer)
        return step

    def pytorch(self) -> Step:
        """The two operators behind `BatchNorm2d`, without autograd's overhead."""
        running = self.running_mean, self.running_var

        def step() -> tuple[torch.Tensor, torch.Tensor]:
            y, *saved = torch.native_batch_norm(self.x, self.weight, self.bias, *running, True, MOMENTUM, EPS)
            backward = torch.ops.aten.native_batch_norm_backward.default
            return y, backward(self.dy, self.x, self.weight, *running, *saved, True, EPS, [True] * 3)[0]

        return step

    def memory_limit(self) -> Step:
        """One copy and one addition of the same bytes, taken as f32 so that no conversion slows them."""
        x, dy, y, dx = (flat(tensor).view(torch.float32) for tensor in (self.x, self.dy, self.y, self.dx))
        return lambda: (y.copy_(x), torch.add(x, dy, out=dx))


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in the order of memory."""
    return tensor.as_strided([math.prod(tensor.shape)], [1])
