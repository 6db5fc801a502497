#include "core/context.h"

#include "core/devices.h"
#include "core/tensor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <atomic>

namespace opdock_torch {
namespace {

// A second pool would compete with torch's, whose idle threads spin.
opdock_status run_on_torch_threads(void *, int64_t count, opdock_task_fn task, void *task_data) {
    return guarded([&] {
        std::atomic<int64_t> next = 0;
        at::parallel_for(0, count, 1, [&](int64_t, int64_t) {
            for (int64_t index = next++; index < count; index = next++) {
                task(task_data, index);
            }
        });
    });
}

} // namespace

Context::Context(c10::Device device) : device_(device), raw_(sized<opdock_context>()) {
    const Place place = place_of(device);
    raw_.device = place.device;
    raw_.user = this;
    raw_.scratch_allocate = scratch_allocate;
    raw_.scratch_free = scratch_free;
    raw_.output_allocate = output_allocate;
    raw_.parallel_for = run_on_torch_threads;
    raw_.threads = at::get_num_threads();
    if (device.is_cpu()) {
        return;
    }
    const c10::impl::VirtualGuardImpl runtime(device.type());
    device_ = device.has_index() ? device : runtime.getDevice();
    if (device.is_cuda()) {
        check(api().opdock_stream_import(place.device, runtime.getStream(device_).native_handle(), &imported_stream_));
        raw_.stream = imported_stream_;
    } else {
        raw_.stream = private_use_hooks().current_stream(device_.index());
    }
}

Context::~Context() {
    if (imported_stream_) {
        api().opdock_stream_destroy(imported_stream_);
    }
}

at::Tensor Context::output(int64_t argument) const {
    for (const Output &output : outputs_) {
        if (output.argument == argument) {
            return output.tensor;
        }
    }
    return {};
}

opdock_status Context::scratch_allocate(void *user, uint64_t bytes, uint64_t alignment, void **out) {
    Context &self = *static_cast<Context *>(user);
    return guarded([&] {
        // Torch aligns host memory to only 64 bytes.
        const uint64_t slack = self.device_.is_cpu() ? alignment - 1 : 0;
        at::Tensor memory = at::empty({static_cast<int64_t>(bytes + slack)}, at::dtype(at::kByte).device(self.device_));
        const Address address = address_of(self.device_, memory.storage().mutable_data());
        *out = reinterpret_cast<void *>((reinterpret_cast<uintptr_t>(address.base) + address.offset + slack) & ~slack);
        self.scratch_.push_back({*out, std::move(memory)});
    });
}

opdock_status Context::scratch_free(void *user, void *base) {
    Context &self = *static_cast<Context *>(user);
    return guarded([&] { std::erase_if(self.scratch_, [&](const Scratch &scratch) { return scratch.base == base; }); });
}

opdock_status Context::output_allocate(void *user, int64_t argument, opdock_dtype dtype, int32_t ndim,
                                       const int64_t *shape, const opdock_tensor **out) {
    Context &self = *static_cast<Context *>(user);
    return guarded([&] {
        const at::Tensor tensor =
            at::empty(c10::IntArrayRef(shape, ndim), at::dtype(scalar_type_of(dtype)).device(self.device_));
        *out = &self.outputs_.emplace_front(Output{argument, tensor, describe(tensor)}).view;
    });
}

} // namespace opdock_torch
