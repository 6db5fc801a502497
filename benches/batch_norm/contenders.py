"""One training step of batch norm, forward and backward, as each side of the benchmark does it."""

import ctypes as c
import enum
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from opdock_ctypes import BUILD, Call, Device, check, lib

EPS, MOMENTUM = 1e-5, 0.1
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}

# Gives the output and the input's gradient, and if fused the residual's.
Step = Callable[[], tuple[torch.Tensor, ...]]

native = c.CDLL(str(BUILD / "bench_batch_norm.so"))
native.layer_create.restype = c.c_void_p


class Form(enum.IntEnum):
    """As in onednn.cpp."""

    PLAIN = 0
    FUSED = 1
    IN_STEPS = 2


@dataclass(frozen=True)
class Case:
    # With a residual's addition and ReLU.
    is_fused: bool
    layout: str
    shape: tuple[int, int, int, int]
    dtype: str
    threads: int

    def __str__(self) -> str:
        kind = "fused" if self.is_fused else "plain"
        return f"{kind} {self.layout} {'x'.join(map(str, self.shape))} {self.dtype} threads={self.threads}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


class Contenders:
    """All sides use the same tensors and OpenMP's threads, except that torch allocates its own results."""

    def __init__(self, case: Case) -> None:
        self.case = case
        torch.set_num_threads(case.threads)
        channels = case.shape[1]
        self.x, self.dy = self.random(), self.random()
        self.y, self.dx = self.empty(), self.empty()
        self.results: tuple[torch.Tensor, ...] = self.y, self.dx
        self.residual, self.grad_residual = self.x, self.dx
        if case.is_fused:
            self.residual, self.grad_residual = self.random(), self.empty()
            self.results += (self.grad_residual,)
        self.weight, self.bias, self.running_mean, self.running_var = torch.rand(4, channels) + 0.5
        self.mean, self.invstd, self.grad_weight, self.grad_bias = torch.empty(4, channels)

    def empty(self) -> torch.Tensor:
        return torch.empty(self.case.shape, dtype=DTYPES[self.case.dtype], memory_format=LAYOUTS[self.case.layout])

    def random(self) -> torch.Tensor:
        tensor = self.empty()
        samples = flat(tensor).view(self.case.shape[0], -1)
        samples.copy_(torch.randn(samples.shape[1]))
        return tensor

    def mask(self) -> torch.Tensor:
        """In the layout that suits the data."""
        samples, channels, height, width = self.case.shape
        if self.case.layout == "contiguous":
            return torch.empty(samples, channels, math.ceil(height * width / 8), dtype=torch.uint8)
        return torch.empty(samples, height * width, math.ceil(channels / 8), dtype=torch.uint8).mT

    def opdock(self, group: c.c_void_p | None = None) -> Step:
        device = Device("cpu", self.case.threads)
        device.context.parallel_for = c.cast(native.on_openmp_threads, c.c_void_p)
        both = {"group": group, "input": self.x, "weight": self.weight, "mean": self.mean, "invstd": self.invstd}
        both["count"] = torch.zeros(1, dtype=torch.int64)
        state = {"bias": self.bias, "running_mean": self.running_mean, "running_var": self.running_var}
        gradients = {"grad_input": self.dx, "grad_weight": self.grad_weight, "grad_bias": self.grad_bias}
        settings = {"momentum": MOMENTUM, "eps": EPS, "output": self.y}
        if self.case.is_fused:
            both["mask"], state["residual"], gradients["grad_residual"] = self.mask(), self.residual, self.grad_residual
        prefix = "fused" if self.case.is_fused else "sync"
        forward = Call(device, f"{prefix}_batch_norm_forward", both | state | settings)
        backward = Call(device, f"{prefix}_batch_norm_backward", both | gradients | {"grad_output": self.dy})
        dispatch, context = lib.opdock_dispatch, c.byref(forward.context)

        def step() -> tuple[torch.Tensor, ...]:
            if status := dispatch(forward.op, context, forward.args) or dispatch(backward.op, context, backward.args):
                check(status)
            return self.results

        return step

    def onednn(self, form: Form) -> Step | None:
        tensors = [self.x, self.dy, self.y, self.dx, self.residual, self.grad_residual, self.weight, self.bias]
        tensors += [self.mean, self.invstd, self.grad_weight, self.grad_bias]
        buffers = (c.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        is_bf16, is_channels_last = self.case.dtype == "bf16", self.case.layout == "channels-last"
        description = (c.c_int64 * 4)(*self.case.shape), is_bf16, is_channels_last, int(form), c.c_float(EPS)
        layer = c.c_void_p(native.layer_create(*description, buffers, self.case.threads))
        if not layer:
            return None
        forward, backward = native.layer_forward, native.layer_backward

        def step() -> tuple[torch.Tensor, ...]:
            forward(layer)
            backward(layer)
            return self.results

        weakref.finalize(step, native.layer_destroy, layer)
        return step

    def pytorch(self) -> Step:
        """The operators behind `BatchNorm2d` or a ResNet block's last three, without autograd's overhead."""
        running = self.running_mean, self.running_var
        norm_backward = torch.ops.aten.native_batch_norm_backward.default
        relu_backward = torch.ops.aten.threshold_backward.default

        def step() -> tuple[torch.Tensor, ...]:
            y, *saved = torch.native_batch_norm(self.x, self.weight, self.bias, *running, True, MOMENTUM, EPS)
            dy = relu_backward(self.dy, y.add_(self.residual).relu_(), 0) if self.case.is_fused else self.dy
            dx = norm_backward(dy, self.x, self.weight, *running, *saved, True, EPS, [True] * 3)[0]
            return (y, dx, dy) if self.case.is_fused else (y, dx)

        return step

    def memory_limit(self) -> Step:
        """One copy and one addition of the same bytes, taken as f32 so that no conversion slows them."""
        x, dy, y, dx = (flat(tensor).view(torch.float32) for tensor in (self.x, self.dy, self.y, self.dx))
        return lambda: (y.copy_(x), torch.add(x, dy, out=dx))

    def bare_passes(self) -> Step:
        """The layer's reads and writes, with next to no arithmetic: each direction sums, and then reads again."""
        x, dy, y, dx, residual, grad_residual = (
            c.c_void_p(tensor.data_ptr())
            for tensor in (self.x, self.dy, self.y, self.dx, self.residual, self.grad_residual)
        )
        size, is_fused = c.c_int64(self.case.bytes), self.case.is_fused

        def step() -> tuple[torch.Tensor, ...]:
            native.bare_passes(x, None, residual if is_fused else None, y, None, size)
            native.bare_passes(x, dy, dy, dx, grad_residual if is_fused else None, size)
            return self.results

        return step


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in the order of memory."""
    return tensor.as_strided([math.prod(tensor.shape)], [1])
