#include "device/shapes.h"

#include <ATen/ops/empty_strided.h>

#include <bit>

namespace opdock_torch {
namespace {

constexpr size_t MAX_KNOWN_SHAPES = 1024;

// Appends all of a value that can decide the shape of a result.
void append_signature(std::vector<int64_t> &key, const c10::IValue &value) {
    if (value.isTensor() && value.toTensor().defined()) {
        const at::Tensor &tensor = value.toTensor();
        key.insert(key.end(), {1, static_cast<int64_t>(tensor.scalar_type()), tensor.dim(), tensor.is_cpu(),
                               tensor.unsafeGetTensorImpl()->is_wrapped_number()});
        key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
        key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
    } else if (value.isList()) {
        key.insert(key.end(), {2, static_cast<int64_t>(value.toListRef().size())});
        for (const c10::IValue &item : value.toListRef()) {
            append_signature(key, item);
        }
    } else if (value.isString()) {
        key.insert(key.end(), {3, static_cast<int64_t>(value.toStringRef().size())});
        key.insert(key.end(), value.toStringRef().begin(), value.toStringRef().end());
    } else if (value.isInt()) {
        key.insert(key.end(), {4, value.toInt()});
    } else if (value.isBool()) {
        key.insert(key.end(), {5, value.toBool()});
    } else if (value.isDouble()) {
        key.insert(key.end(), {6, std::bit_cast<int64_t>(value.toDouble())});
    } else {
        key.push_back(value.isComplexDouble() ? 7 : 0);
    }
}

at::Tensor meta_like(const at::Tensor &tensor) {
    return tensor.is_cpu() ? tensor
                           : at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
}

std::vector<at::Tensor> run_meta_kernel(const Operator &op, std::span<const c10::IValue> arguments) {
    Stack stack;
    for (const c10::IValue &value : arguments) {
        stack.push_back(value.isGenerator() ? c10::IValue()
                        : value.isDevice()  ? c10::IValue(c10::Device(c10::kMeta))
                                            : map_tensors(value, meta_like));
    }
    op.callBoxed(stack);
    std::vector<at::Tensor> results;
    std::ranges::transform(stack, std::back_inserter(results), tensor_or_none);
    return results;
}

} // namespace

std::vector<at::Tensor> ResultShapes::operator()(const Operator &op, std::span<const c10::IValue> arguments) {
    // The default dtype decides the result of integer division, for one.
    std::vector<int64_t> key{static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
    const bool pointwise = op.hasTag(at::Tag::pointwise);
    for (const c10::IValue &value : arguments) {
        // A factor such as the learning rate changes with every step, and shapes nothing.
        append_signature(key, pointwise && value.isDouble() ? c10::IValue(0.0) : value);
    }
    std::unique_lock lock(mutex_);
    if (const auto found = known_.find(key); found != known_.end()) {
        return found->second;
    }
    lock.unlock();
    const std::vector<at::Tensor> results = run_meta_kernel(op, arguments);
    // Freed after the lock is released, because freeing a tensor can need Python's.
    decltype(known_) forgotten;
    const std::lock_guard relock(mutex_);
    if (known_.size() == MAX_KNOWN_SHAPES) {
        forgotten.swap(known_);
    }
    known_.emplace(std::move(key), results);
    return results;
}

} // namespace opdock_torch
