"""Calls libopdock through its C ABI with torch tensors, so that tests can compare it with torch."""

import ctypes as c
import functools
import os
import struct
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("OPDOCK_BUILD", ROOT / "target/release"))
lib = c.CDLL(str(BUILD / "libopdock.so"))
lib.opdock_last_error.restype = lib.opdock_status_name.restype = c.c_char_p

I64, F64, TENSOR, TENSOR_LIST, I64_LIST, F64_LIST, SCALAR, STRING, GROUP, PROGRAM = range(1, 11)
IN, OUT, INOUT, NEW = range(1, 5)
HOST_ARGUMENT = 2
TO_DEVICE, TO_HOST = 1, 2
DTYPES = {
    torch.int8: (0, 8),
    torch.int16: (0, 16),
    torch.int32: (0, 32),
    torch.int64: (0, 64),
    torch.uint8: (1, 8),
    torch.float16: (2, 16),
    torch.float32: (2, 32),
    torch.float64: (2, 64),
    torch.bfloat16: (4, 16),
    torch.bool: (6, 8),
}


class OpdockError(RuntimeError):
    def __init__(self, status):
        self.status = lib.opdock_status_name(status).decode()
        super().__init__(f"{self.status}: {lib.opdock_last_error().decode()}")


def check(status):
    if status != 0:
        raise OpdockError(status)


def structure(**fields):
    return type("Struct", (c.Structure,), {"_fields_": list(fields.items())})


def sized(**fields):
    """A struct that starts with its size, made from keyword arguments."""
    kind = structure(struct_size=c.c_uint64, **fields)
    return lambda **values: kind(struct_size=c.sizeof(kind), **values)


P, TEXT, i32, i64, u64 = c.c_void_p, c.c_char_p, c.c_int32, c.c_int64, c.c_uint64
DType = structure(code=c.c_uint8, bits=c.c_uint8, lanes=c.c_uint16)
Location = structure(device_type=i32, device_id=i32)
Tensor = structure(
    data=P, device=Location, ndim=i32, dtype=DType, shape=c.POINTER(i64), strides=c.POINTER(i64), byte_offset=u64
)
OutputAllocate = c.CFUNCTYPE(i32, P, i64, DType, i32, c.POINTER(i64), c.POINTER(P))
List = sized(count=i64, items=P)
Context = sized(
    device=P,
    stream=P,
    user=P,
    scratch_allocate=P,
    scratch_free=P,
    output_allocate=OutputAllocate,
    parallel_for=P,
    threads=i64,
)
DeviceInfo = sized(name=TEXT, kind=TEXT, description=TEXT, adapter=TEXT, location=Location, features=u64)
OpInfo = sized(name=TEXT, schema=TEXT, argument_count=i64, args_size=u64)
ArgumentInfo = sized(name=TEXT, value_type=i32, access=i32, flags=u64)
RouteInfo = sized(
    route=i64,
    reason=TEXT,
    adapter=TEXT,
    declined_calls=u64,
    composite_calls=u64,
    fallback_calls=u64,
    fallback_seconds=c.c_double,
    compared_calls=u64,
    mismatched_calls=u64,
)
HOST = Location(1, 0)


def fetch(function, out, *arguments):
    check(function(*arguments, c.byref(out)))
    return out


def load_adapter(path):
    check(lib.opdock_adapter_load(os.fsencode(path), None))


@functools.cache
def find_op(name):
    """The operator's handle and its arguments."""
    op = fetch(lib.opdock_op_find, P(), name.encode())
    count = fetch(lib.opdock_op_describe, OpInfo(), op).argument_count
    return op, [fetch(lib.opdock_op_argument_describe, ArgumentInfo(), op, i64(index)) for index in range(count)]


class Flipped:
    """A tensor argument with negative strides, which torch lacks: `tensor.flip(dims)`, in `tensor`'s own memory."""

    def __init__(self, tensor, *dims):
        self.tensor, self.dims = tensor, [dim % tensor.dim() for dim in dims]

    def __getattr__(self, name):
        return getattr(self.tensor, name)

    def stride(self):
        return [-step if dim in self.dims else step for dim, step in enumerate(self.tensor.stride())]

    def storage_offset(self):
        ends = (max(self.shape[dim] - 1, 0) * self.tensor.stride(dim) for dim in self.dims)
        return self.tensor.storage_offset() + sum(ends)


def describe(tensor, data, location):
    """`tensor`'s view of a storage that starts at `data`."""
    shape, strides = (i64 * tensor.dim())(*tensor.shape), (i64 * tensor.dim())(*tensor.stride())
    offset = tensor.storage_offset() * tensor.element_size()
    return Tensor(data, location, tensor.dim(), DType(*DTYPES[tensor.dtype], 1), shape, strides, offset)


@functools.cache
def device(kind):
    """The first device of `kind`. Unless the library has one, it comes from the build's `libopdock_KIND.so`."""
    if lib.opdock_device_find(kind.encode(), c.byref(P())) != 0:
        load_adapter(BUILD / f"libopdock_{kind}.so")
    return Device(kind)


class Device:
    def __init__(self, name="cpu", threads=0):
        self.name = name
        self.handle = fetch(lib.opdock_device_find, P(), name.encode())
        self.location = fetch(lib.opdock_device_describe, DeviceInfo(), self.handle).location
        self.context = Context(device=self.handle, threads=threads)

    def route(self, name):
        return fetch(lib.opdock_op_route_describe, RouteInfo(), find_op(name)[0], self.handle)

    def synchronize(self):
        check(lib.opdock_context_synchronize(c.byref(self.context)))

    def call(self, name, /, **values):
        """Runs an operator and waits for it. Arguments left out are 0 or NULL. Gives its new tensors by name.

        A CPU tensor's whole storage is copied to the device and back, so views, aliasing and stray writes all show.
        """
        call = Call(self, name, values)
        try:
            call.dispatch()
            self.synchronize()
        finally:
            call.copy_back()
        return call.new_tensors


class Call:
    """One call's packed arguments. `dispatch` may be repeated, as a benchmark does.

    Calls that are given the same `mirrors` share the device's copies of their tensors.
    """

    def __init__(self, device, name, values, mirrors=None):
        self.device = device
        self.op, self.arguments = find_op(name)
        self.mirrors, self.kept, self.new_tensors = {} if mirrors is None else mirrors, [], {}
        unknown = set(values) - {argument.name.decode() for argument in self.arguments}
        assert not unknown, f"{name} has no argument {unknown}"
        slots = [self.pack(argument, values.get(argument.name.decode())) for argument in self.arguments]
        self.args = (i64 * (1 + len(slots)))(8 + 8 * len(slots), *slots)
        self.context = type(device.context).from_buffer_copy(device.context)
        self.context.output_allocate = OutputAllocate(self.allocate_output)

    def dispatch(self):
        check(lib.opdock_dispatch(self.op, c.byref(self.context), self.args))

    def keep(self, value):
        self.kept.append(value)
        return c.addressof(value)

    def pack(self, argument, value):
        if value is None:
            return 0
        kind, on_host = argument.value_type, argument.flags & HOST_ARGUMENT
        if kind == I64:
            return int(value)
        if kind == F64:
            return struct.unpack("q", struct.pack("d", value))[0]
        if kind == TENSOR:
            return self.pack_tensor(value, on_host)
        if kind == STRING:
            return self.keep(c.create_string_buffer(value.encode()))
        if kind == GROUP:
            return value.value
        if kind == PROGRAM:
            return value.handle.value
        items = [self.pack_tensor(item, on_host) for item in value] if kind == TENSOR_LIST else value
        array = ((c.c_double if kind == F64_LIST else i64) * len(items))(*items)
        return self.keep(List(count=len(items), items=self.keep(array)))

    def pack_tensor(self, tensor, on_host):
        self.kept.append(tensor)
        storage = tensor.untyped_storage()
        if tensor.is_cuda:
            return self.keep(describe(tensor, storage.data_ptr(), Location(2, tensor.device.index)))
        if on_host or self.device.location.device_type == HOST.device_type:
            return self.keep(describe(tensor, storage.data_ptr(), HOST))
        key = storage.data_ptr(), storage.nbytes()
        if key not in self.mirrors:
            context = c.byref(self.device.context)
            self.mirrors[key] = fetch(lib.opdock_memory_allocate, P(), context, u64(key[1]), u64(0), 0)
            self.copy(self.mirrors[key], P(key[0]), key[1], TO_DEVICE)
        return self.keep(describe(tensor, self.mirrors[key], self.device.location))

    def allocate_output(self, _user, index, dtype, ndim, shape, out):
        torch_dtype = next(key for key, code in DTYPES.items() if code == (dtype.code, dtype.bits))
        argument = self.arguments[index]
        tensor = self.new_tensors[argument.name.decode()] = torch.empty(shape[:ndim], dtype=torch_dtype)
        out[0] = self.pack_tensor(tensor, argument.flags & HOST_ARGUMENT)
        return 0

    def copy(self, to, source, size, direction):
        check(lib.opdock_memory_copy(c.byref(self.device.context), to, u64(0), source, u64(0), u64(size), direction))

    def copy_back(self):
        for (address, size), mirror in self.mirrors.items():
            self.copy(P(address), mirror, size, TO_HOST)
            check(lib.opdock_memory_free(c.byref(self.device.context), mirror, 0))
        self.mirrors = {}
        self.device.synchronize()
