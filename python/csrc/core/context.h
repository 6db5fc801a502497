// Where a call runs: on torch's current stream, with torch's threads and its allocator of device memory.
#pragma once

#include "core/devices.h"
#include "core/library.h"
#include "core/profile.h"

#include <ATen/core/Tensor.h>

#include <list>
#include <optional>
#include <vector>

namespace opdock_torch {

// Make one for each call: `opdock_f(Context(tensor.device()), ...)`.
class Context {
  public:
    explicit Context(c10::Device device);
    Context(const Context &) = delete;
    Context &operator=(const Context &) = delete;

    operator const opdock_context *() const { return &raw_; }

    // Every call of an operator passes here, so that a profile sees it. `function` is the operator's C function.
    template <class Function, class... Values>
    opdock_status launch(const char *name, Function function, const Values &...values) const {
        const auto run = [&] { return function(&raw_, values...); };
        return is_profiling || launch_tracer ? observe_launch(name, device_, run) : run();
    }

    opdock_status dispatch(const opdock::Op &op, const void *args) const {
        return launch(op.info().name, [&](auto *context) { return api().opdock_dispatch(op.get(), context, args); });
    }

    // For an operator that has no C function of its own.
    template <class... Values> void call(const opdock::Op &op, const Values &...values) const {
        try {
            launch(op.info().name, [&](auto *context) -> opdock_status {
                op(*context, values...);
                return OPDOCK_OK;
            });
        } catch (const opdock::Error &error) {
            throw_for_torch(error.status(), error.what());
        }
    }

    // The tensor made for the `new tensor` argument at that index; undefined if the kernel asked for none.
    at::Tensor output(int64_t argument) const;

  private:
    struct Output {
        int64_t argument;
        at::Tensor tensor;
        opdock_tensor view;
    };

    static opdock_status scratch_allocate(void *user, uint64_t bytes, uint64_t alignment, void **out);
    static opdock_status scratch_free(void *user, void *base);
    static opdock_status output_allocate(void *user, int64_t argument, opdock_dtype dtype, int32_t ndim,
                                         const int64_t *shape, const opdock_tensor **out);

    c10::Device device_;
    opdock_context raw_;
    std::optional<opdock::Stream> imported_stream_;
    std::optional<StreamUse> stream_use_;
    std::vector<c10::Storage> scratch_;
    std::list<Output> outputs_;
};

} // namespace opdock_torch
