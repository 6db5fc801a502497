"""DLPack, native streams, copies between devices, and what `torch.opdock` tells of them."""

import ctypes

import numpy
import pytest
import torch
from torch.utils.dlpack import DLDeviceType, to_dlpack
from torch_release import needs_torch


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    ]


def tensor_in(capsule):
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return DLTensor.from_address(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


class OlderProducer:
    """Another library's array, from before DLPack 1.0, which names its device by the adapter's own type."""

    def __init__(self, tensor, location):
        self.tensor, self.location = tensor, location

    def __dlpack_device__(self):
        return self.location

    def __dlpack__(self, stream):
        self.stream = stream
        return self.tensor.__dlpack__(stream=stream, dl_device=self.location)


@pytest.fixture
def matrix(device, meter):
    """It does not start its segment."""
    torch.empty(1024, device=device)
    return torch.arange(24.0).reshape(4, 6).to(device)


def test_a_round_trip_shares_memory(matrix):
    view = matrix[1:, 2::2].T
    assert view.__dlpack_device__() == (DLDeviceType.kDLExtDev, 0)
    imports = [torch.from_dlpack(view), torch.from_dlpack(to_dlpack(view)), torch.opdock.from_dlpack(view)]
    imports += [torch.from_dlpack(imports[0]), torch.from_dlpack(view, device=view.device, copy=False)]
    copy, expected = torch.from_dlpack(view, copy=True), view.cpu()
    for imported in imports:
        assert imported.device == view.device and imported.stride() == view.stride()
        imported += 1
    assert all(it.cpu().equal(expected + len(imports)) for it in [view, *imports]) and copy.cpu().equal(expected)
    assert torch.from_dlpack(matrix[:0]).shape == (0, 6)
    assert torch.from_dlpack(matrix._neg_view()).cpu().equal(-matrix.cpu())


def test_an_import_keeps_the_memory(device, meter):
    imported = torch.from_dlpack(torch.full((64,), 5.0).to(device))
    torch.zeros(64).to(device)
    assert imported.tolist() == [5] * 64 and torch.opdock.memory_allocated() == imported.nbytes
    del imported
    assert torch.opdock.memory_allocated() == 0


def test_a_consumer_gets_the_adapters_own_memory(matrix, adapter):
    location = (DLDeviceType.kDLOpenCL if adapter == "opencl" else DLDeviceType.kDLExtDev, 0)
    capsule = matrix[1].__dlpack__(dl_device=location)
    exported = tensor_in(capsule)
    assert tuple(exported.device) == location
    if adapter == "sim":
        assert (exported.data, exported.byte_offset) == (matrix[1].data_ptr(), 0)
    else:
        assert exported.data < 2**61 <= matrix.data_ptr() and exported.byte_offset == 4096 - 256 + 24
    producer = OlderProducer(matrix[1], location)
    with torch.Stream() as side:
        torch.opdock.from_dlpack(producer).neg_()
        assert producer.stream == side.native_handle and matrix[1, :2].tolist() == [-6, -7]


def test_the_host_gets_a_copy_and_gives_one(matrix):
    assert numpy.from_dlpack(matrix[:, 1], device="cpu").tolist() == [1, 7, 13, 19]
    assert torch.from_dlpack(numpy.arange(3), device=matrix.device).device == matrix.device


@needs_torch("2.14")
def test_read_only_exports(matrix):
    read_only = torch.utils.dlpack.ReadOnlyTensorWrapper
    view = matrix[1:, 2::2].T
    imported, expected = torch.from_dlpack(read_only(view)), view.cpu() + 1
    assert imported.device == view.device and imported.stride() == view.stride()
    imported += 1
    assert view.cpu().equal(expected) and imported.cpu().equal(expected)
    assert numpy.from_dlpack(read_only(torch.ones(2))).flags.writeable is False


def test_what_cannot_be_exchanged_is_refused(matrix):
    with pytest.raises(BufferError, match="require gradient"):
        matrix.clone().requires_grad_().__dlpack__()
    for location in [(DLDeviceType.kDLCUDA, 0), (DLDeviceType.kDLExtDev, 9)]:
        with pytest.raises(BufferError, match="cannot export a tensor on opdock:0"):
            matrix.__dlpack__(dl_device=location)
    with pytest.raises(BufferError, match="needs a copy"):
        matrix._neg_view().__dlpack__(copy=False)
    with pytest.raises(ValueError, match="must be a native handle"):
        matrix.__dlpack__(stream=1)
    with pytest.raises(TypeError, match="must be an int"):
        matrix.__dlpack__(stream=torch.Stream())
    with pytest.raises(BufferError, match="is no opdock device"):
        torch.opdock.from_dlpack(numpy.ones(2))


def test_the_consumers_stream_waits_for_the_producers(matrix):
    producer, consumer = torch.Stream(), torch.Stream()
    assert len({producer.native_handle, consumer.native_handle, 0}) == 3
    assert torch.opdock.default_stream().native_handle == 0
    for stream, native in [(consumer, consumer.native_handle), (torch.opdock.default_stream(), None)]:
        with producer:
            capsule = matrix.fill_(stream.stream_id + 50).__dlpack__(stream=native)
        with stream:
            assert torch.from_dlpack(capsule).cpu().unique().tolist() == [stream.stream_id + 50]


@pytest.mark.sim_only
def test_copies_between_devices_are_direct_if_the_adapter_can(matrix, meter, adapter):
    expected = matrix.cpu() + 1
    with torch.Stream():
        moved = matrix.add_(1)[1:].to("opdock:1", non_blocking=True)
        matrix.zero_()
    assert moved.cpu().equal(expected[1:])
    assert moved[:, ::2].to("opdock:0").cpu().equal(expected[1:, ::2])
    assert meter.peer_copies == (2 if adapter == "sim" else 0)
    assert moved.to("opdock:0", torch.int16).cpu().equal(expected[1:].short())
    assert torch.from_dlpack(moved.__dlpack__(dl_device=(DLDeviceType.kDLExtDev, 0))).device == matrix.device


def test_properties(device, adapter):
    properties = torch.opdock.get_device_properties(device)
    assert properties == torch.opdock.get_device_properties(0) and properties.name == torch.opdock.get_device_name()
    assert (properties.adapter, properties.adapter_device) == ("metered", "metered:0")
    assert properties.total_memory == torch.opdock.mem_get_info()[1]
    assert properties.features - {"flat_addresses"} == {"asynchronous", "streams", "events", "pinned_memory"}
    assert ("flat_addresses" in properties.features) == (adapter == "sim")
    with pytest.raises(ValueError, match="there is no device"):
        torch.opdock.get_device_properties(9)
    dtypes = torch.accelerator.get_device_capability()["supported_dtypes"]
    assert torch.bfloat16 in dtypes and torch.qint8 not in dtypes


@pytest.mark.sim_only
def test_the_random_states_of_all_devices(device):
    def draw():
        return [torch.rand(4, device=f"opdock:{index}").tolist() for index in range(2)]

    torch.opdock.seed_all()
    torch.rand(1, device="opdock:1")
    states = torch.opdock.get_rng_state_all()
    first = draw()
    assert first[0] != first[1] and draw() != first
    torch.opdock.set_rng_state_all(iter(states))
    with pytest.raises(ValueError, match="got 3 states"):
        torch.opdock.set_rng_state_all([states[1]] * 3)
    with pytest.raises(RuntimeError):
        torch.opdock.set_rng_state_all([states[1], states[0][:9]])
    assert draw() == first
