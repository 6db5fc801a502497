#include "device/transfer.h"

#include "core/devices.h"
#include "device/host_memory.h"
#include "device/memory.h"
#include "device/runtime.h"
#include "device/trace.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>

namespace opdock_torch {
namespace {

struct CopyDirection {
    int32_t code;
    const char *name_in_profile;
};

CopyDirection direction_of_copy(c10::Device to, c10::Device from) {
    if (to.is_cpu()) {
        return {OPDOCK_COPY_TO_HOST, "Memcpy DtoH"};
    }
    if (from.is_cpu()) {
        return {OPDOCK_COPY_TO_DEVICE, "Memcpy HtoD"};
    }
    return {OPDOCK_COPY_ON_DEVICE, "Memcpy DtoD"};
}

AdapterAddress start_of_range(const c10::DataPtr &data, size_t storage_bytes, size_t offset, size_t bytes) {
    // A storage can be shrunk under its tensors, as sharded training does.
    TORCH_CHECK(bytes == 0 || offset + bytes <= storage_bytes, "opdock: a tensor reaches past the end of its storage");
    const AdapterAddress start = adapter_address(data);
    return {start.base, start.offset + offset};
}

} // namespace

size_t span_bytes(const at::TensorBase &tensor) {
    return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

c10::Stream queue_copy(const c10::Storage &to, size_t to_offset, const c10::Storage &from, size_t from_offset,
                       size_t bytes) {
    const AdapterAddress target = start_of_range(to.mutable_data_ptr(), to.nbytes(), to_offset, bytes);
    const AdapterAddress source = start_of_range(from.data_ptr(), from.nbytes(), from_offset, bytes);
    const CopyDirection direction = direction_of_copy(to.device(), from.device());
    const c10::Stream stream = current_stream(to.device().is_cpu() ? from.device() : to.device());
    check(trace_copy(direction.name_in_profile, bytes, stream, [&] {
        return api().opdock_memory_copy(StreamContext(stream), target.base, target.offset, source.base, source.offset,
                                        bytes, direction.code);
    }));
    return stream;
}

c10::Stream queue_copy(const at::TensorBase &to, const at::TensorBase &from) {
    return queue_copy(to.storage(), first_byte(to), from.storage(), first_byte(from), span_bytes(from));
}

bool copy_from_peer(const at::TensorBase &to, const at::TensorBase &from) {
    if (!to.is_privateuseone() || !from.is_privateuseone()) {
        return false;
    }
    const size_t bytes = span_bytes(from);
    const auto target = start_of_range(to.storage().mutable_data_ptr(), to.storage().nbytes(), first_byte(to), bytes);
    const auto source = start_of_range(from.storage().data_ptr(), from.storage().nbytes(), first_byte(from), bytes);
    // A stream cannot wait for another device's event, so the host orders the two.
    synchronize(current_stream(from.device()));
    const c10::Stream stream = current_stream(to.device());
    const opdock_status status = trace_copy("Memcpy PtoP", bytes, stream, [&] {
        const opdock_device *peer = device_behind(from.device()).get();
        return api().opdock_memory_copy_from_peer(StreamContext(stream), target.base, target.offset, peer, source.base,
                                                  source.offset, bytes);
    });
    if (status == OPDOCK_UNSUPPORTED) {
        return false;
    }
    check(status);
    synchronize(stream);
    return true;
}

void reshape_in_place(const at::TensorBase &tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
    const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
    if (bytes > tensor.storage().nbytes()) {
        resize_storage(tensor.storage(), bytes);
    }
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

at::Tensor queue_clone(const at::Tensor &source, c10::Device device) {
    at::Tensor copy = at::empty_strided(source.sizes(), source.strides(), source.options().device(device));
    copy._set_conj(source.is_conj());
    copy._set_neg(source.is_neg());
    queue_copy(copy, source);
    return copy;
}

at::Tensor upload_without_waiting(at::Tensor host, c10::Device device) {
    at::Tensor copy = queue_clone(host, device);
    keep_until_done(host.storage(), current_stream(device));
    return copy;
}

} // namespace opdock_torch
