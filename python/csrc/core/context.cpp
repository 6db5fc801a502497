#include "core/context.h"

#include "core/tensor.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace opdock_torch {
namespace {

// What torch's allocator guarantees on the opdock device. On CUDA it guarantees more.
constexpr uint64_t DEVICE_ALIGNMENT = 256;

// A second pool would compete with torch's, whose idle threads spin. A thread gets the same index in every loop, and
// so the data that is in its cache. The CPU adapter evens out the work itself.
opdock_status run_on_torch_threads(void *, int64_t count, opdock_task_fn task, void *task_data) {
    return guarded([&] {
        at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
            for (int64_t index = begin; index < end; index++) {
                task(task_data, index);
            }
        });
    });
}

c10::Storage new_scratch(c10::Device device, uint64_t bytes) {
    if (device.is_privateuseone()) {
        return {c10::Storage::use_byte_size_t(), bytes, private_use_hooks.allocate_scratch(device, bytes)};
    }
    return at::empty({static_cast<int64_t>(bytes)}, at::dtype(at::kByte).device(device)).storage();
}

void *base_of(const c10::Storage &scratch) { return adapter_address(scratch.data_ptr()).base; }

} // namespace

Context::Context(c10::Device device) : device_(device), raw_(sized<opdock_context>()) {
    const opdock::Device &adapter_device = device_behind(device);
    raw_.device = adapter_device.get();
    raw_.user = this;
    raw_.output_allocate = output_allocate;
    raw_.parallel_for = run_on_torch_threads;
    raw_.threads = at::get_num_threads();
    if (device.is_cpu()) {
        return;
    }
    raw_.scratch_allocate = scratch_allocate;
    raw_.scratch_free = scratch_free;
    if (device.is_cuda()) {
        void *native = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle();
        raw_.stream = imported_stream_.emplace(adapter_device, native).get();
    } else {
        raw_.stream = stream_use_.emplace(private_use_hooks.use_current_stream(device.index())).handle();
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
        TORCH_CHECK(alignment <= DEVICE_ALIGNMENT, "torch cannot align device memory to ", alignment, " bytes");
        self.scratch_.push_back(new_scratch(self.device_, bytes));
        *out = base_of(self.scratch_.back());
    });
}

opdock_status Context::scratch_free(void *user, void *base) {
    Context &self = *static_cast<Context *>(user);
    return guarded([&] {
        std::erase_if(self.scratch_, [&](const c10::Storage &memory) { return base_of(memory) == base; });
    });
}

opdock_status Context::output_allocate(void *user, int64_t argument, opdock_dtype dtype, int32_t ndim,
                                       const int64_t *shape, const opdock_tensor **out) {
    Context &self = *static_cast<Context *>(user);
    return guarded([&] {
        const at::Tensor tensor =
            at::empty(c10::IntArrayRef(shape, ndim), at::dtype(scalar_type_of(dtype)).device(self.device_));
        self.outputs_.push_front({argument, tensor, describe(tensor)});
        *out = &self.outputs_.front().view;
    });
}

} // namespace opdock_torch
