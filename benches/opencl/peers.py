"""The contenders on one OpenCL device. Each is given CPU tensors, and keeps its own copies and output there."""

import ctypes as c
import ctypes.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import opdock_ctypes
import torch
from opdock_ctypes import Call, fetch, lib

os.environ["DEV"] = "CL"
# To make, this is the kind of build. To tinygrad, it is a number.
os.environ.pop("PROFILE", None)
import tinygrad

P = c.c_void_p
SIZE = c.c_size_t
CL_DEVICE_MAX_COMPUTE_UNITS, CL_DEVICE_NAME, CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE = 0x1002, 0x102B, 0x1090, 0x1091
ROW_MAJOR, PLAIN, TRANSPOSED = 101, 111, 112


@dataclass
class Contender:
    # Does the work once, and waits for it.
    run: Callable[[], object]
    # Gives the result of the last run. There must be no run after it.
    result: Callable[[], torch.Tensor]


def load(name: str) -> c.CDLL:
    return c.CDLL(ctypes.util.find_library(name) or sys.exit(f"this benchmark needs the library lib{name}"))


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"OpenCL's or CLBlast's error {status}")


class Queue:
    """A stream of `opencl:0`. Its handle is a `cl_command_queue`, which the driver's copies and CLBlast use too."""

    def __init__(self) -> None:
        self.cl, self.clblast = load("OpenCL"), load("clblast")
        self.device = opdock_ctypes.device("opencl")
        self.device.context.stream = fetch(lib.opdock_stream_create, P(), self.device.handle)
        self.handle = fetch(lib.opdock_stream_native, P(), P(self.device.context.stream))
        self.context = self.ask(self.cl.clGetCommandQueueInfo, self.handle, CL_QUEUE_CONTEXT, P())
        chip = self.ask(self.cl.clGetCommandQueueInfo, self.handle, CL_QUEUE_DEVICE, P())
        self.name = self.ask(self.cl.clGetDeviceInfo, chip, CL_DEVICE_NAME, c.create_string_buffer(512)).value.decode()
        self.compute_units = self.ask(self.cl.clGetDeviceInfo, chip, CL_DEVICE_MAX_COMPUTE_UNITS, c.c_uint()).value
        theirs = tinygrad.Device["CL"].device_name
        if theirs != self.name:
            sys.exit(f"opdock chose {self.name}, but tinygrad {theirs}. Leave one driver in OCL_ICD_VENDORS.")

    @staticmethod
    def ask(function: Any, subject: P, name: int, answer: Any) -> Any:
        check(function(subject, name, SIZE(c.sizeof(answer)), c.byref(answer), None))
        return answer

    @staticmethod
    def create(function: Any, *arguments: object) -> P:
        status, function.restype = c.c_int(), P
        created = P(function(*arguments, c.byref(status)))
        check(status.value)
        return created

    def contender(self, call: Call, launch: Callable[[], object], output: torch.Tensor) -> Contender:
        def run() -> None:
            launch()
            self.device.synchronize()

        def result() -> torch.Tensor:
            call.copy_back()
            return output

        return Contender(run, result)

    def opdock(self, name: str, result: torch.Tensor, /, **arguments: object) -> Contender:
        call = Call(self.device, name, arguments)
        return self.contender(call, call.dispatch, result)

    def upload(self, *tensors: torch.Tensor) -> tuple[Call, list[P]]:
        """The tensors' storages as `cl_mem`s, and the call that owns them."""
        call = Call(self.device, "map", {"inputs": tensors})
        return call, list(call.mirrors.values())

    def driver_copy(self, source: torch.Tensor) -> Contender:
        output = torch.empty_like(source)
        call, buffers = self.upload(source, output)
        arguments = self.handle, *buffers, SIZE(0), SIZE(0), SIZE(source.nbytes), 0, None, None
        return self.contender(call, lambda: check(self.cl.clEnqueueCopyBuffer(*arguments)), output)

    def kernel_copy(self, source: torch.Tensor) -> Contender:
        """A CPU's driver may copy on one thread, but runs a kernel on all."""
        text = c.c_char_p(
            b"kernel void copy(global const float16 *a, global float16 *b) {b[get_global_id(0)] = a[get_global_id(0)];}"
        )
        program = self.create(self.cl.clCreateProgramWithSource, self.context, 1, c.byref(text), None)
        check(self.cl.clBuildProgram(program, 0, None, b"-w", None, None))
        kernel = self.create(self.cl.clCreateKernel, program, b"copy")
        output = torch.empty_like(source)
        call, buffers = self.upload(source, output)
        for index, buffer in enumerate(buffers):
            check(self.cl.clSetKernelArg(kernel, index, SIZE(c.sizeof(buffer)), c.byref(buffer)))
        arguments = self.handle, kernel, 1, None, c.byref(SIZE(source.nbytes // 64)), None, 0, None, None
        return self.contender(call, lambda: check(self.cl.clEnqueueNDRangeKernel(*arguments)), output)

    def clblast_product(self, a: torch.Tensor, b: torch.Tensor) -> Contender:
        """Each has three dimensions, and is contiguous or the transpose of that."""
        (batch, rows, depth), columns = a.shape, b.shape[2]
        output = torch.empty(batch, rows, columns)
        call, buffers = self.upload(a, b, output)

        def matrix(index: int, tensor: torch.Tensor) -> list[object]:
            batch_step = [SIZE(tensor.stride(0))] if batch > 1 else []
            return [buffers[index], SIZE(0), SIZE(max(tensor.stride()[1:])), *batch_step]

        arguments = [ROW_MAJOR, *(PLAIN if it.is_contiguous() else TRANSPOSED for it in (a, b))]
        function = self.clblast.CLBlastSgemmStridedBatched if batch > 1 else self.clblast.CLBlastSgemm
        sizes = map(SIZE, (rows, columns, depth))
        count = [SIZE(batch)] if batch > 1 else []
        operands = [*sizes, c.c_float(1), *matrix(0, a), *matrix(1, b), c.c_float(0), *matrix(2, output), *count]
        return self.contender(call, lambda: check(function(*arguments, *operands, c.byref(self.handle), None)), output)


def with_tinygrad(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Contender:
    """Under its JIT, which keeps the output's buffer. An input is contiguous, or the transpose of that."""
    stored = [tinygrad.Tensor((it if it.is_contiguous() else it.mT).numpy()).realize() for it in inputs]
    results: list[Any] = []

    @tinygrad.TinyJit
    def compute(*tensors: Any) -> Any:
        views = [it if like.is_contiguous() else it.transpose(-1, -2) for it, like in zip(tensors, inputs, strict=True)]
        return function(*views).contiguous().realize()

    def run() -> None:
        results[:] = [compute(*stored)]
        tinygrad.Device["CL"].synchronize()

    # The JIT records on its second call, and the benchmark's own warm-up is the first replay.
    results.extend(compute(*stored) for _ in range(2))
    return Contender(run, lambda: torch.from_numpy(results[-1].numpy()))
