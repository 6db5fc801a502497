"""Kernels, written with ctypes, that compute nothing and note what they were given."""

import ctypes as c
import struct

import opdock
import opdock_ctypes as abi
from opdock.device import _catalog

# The package's own copy of the library.
lib = c.CDLL(str(opdock._library.FOLDER / "libopdock.so.1"))
Kernel = c.CFUNCTYPE(abi.i32, abi.P, abi.P, c.POINTER(abi.u64))
OpDesc = abi.sized(user=abi.P, release=abi.P, schema=abi.TEXT, validate=abi.P)
KernelDesc = abi.sized(
    user=abi.P, release=abi.P, op=abi.TEXT, device_kind=abi.TEXT, run=Kernel, args_size=abi.u64, flags=abi.u64
)
Scalar = abi.structure(size=abi.u64, kind=abi.i64, integer=abi.i64, real=c.c_double, imaginary=c.c_double)
OK, UNSUPPORTED, DEVICE_ERROR = 0, 2, 8

# For each operator, the arguments of its latest call. A tensor is its dtype, shape, strides and byte offset.
received = {}
# For each operator, the allocation and byte offset of each single tensor in its latest call.
allocations = {}
_kept_alive = []


def decode(value_type, slot):
    if value_type in ("i64", "f64"):
        return struct.unpack("q" if value_type == "i64" else "d", struct.pack("Q", slot))[0]
    if slot == 0:
        return None
    if value_type == "string":
        return c.string_at(slot).decode()
    if value_type == "scalar":
        scalar = Scalar.from_address(slot)
        return [scalar.integer, scalar.real, bool(scalar.integer), complex(scalar.real, scalar.imaginary)][scalar.kind]
    if value_type == "tensor":
        it = abi.Tensor.from_address(slot)
        return (it.dtype.code, it.dtype.bits), it.shape[: it.ndim], it.strides[: it.ndim], it.byte_offset
    items = type(abi.List()).from_address(slot)
    return [decode(value_type[:-2], word) for word in c.cast(items.items, c.POINTER(abi.u64))[: items.count]]


def define(schemas, kind="bare", status=UNSUPPORTED):
    """Adds a kernel for each schema, which notes its arguments and returns `status`."""
    for schema in schemas:
        assert lib.opdock_op_define(c.byref(OpDesc(schema=schema.encode())), None) == OK
    names = {schema.partition("(")[0] for schema in schemas}
    for operator in _catalog.operators(_catalog.find_devices(kind)[0]):
        if operator.name in names:
            _register(operator, kind, status)


def _register(operator, kind, status):
    def run(_user, _call, words):
        slots = dict(zip(operator.arguments, words[1 : 1 + len(operator.arguments)], strict=True))
        received[operator.name] = {it.name: decode(it.type, slot) for it, slot in slots.items()}
        tensors = {it.name: abi.Tensor.from_address(slot) for it, slot in slots.items() if it.type == "tensor" and slot}
        allocations[operator.name] = {name: (it.data, it.byte_offset) for name, it in tensors.items()}
        return status and lib.opdock_fail(status, b"the test's kernel says no")

    _kept_alive.append(Kernel(run))
    size = 8 + 8 * len(operator.arguments)
    desc = KernelDesc(op=operator.name.encode(), device_kind=kind.encode(), run=_kept_alive[-1], args_size=size)
    assert lib.opdock_kernel_register(c.byref(desc)) == OK
