#include "layers/named.h"

#include "core/arguments.h"

#include <ATen/EmptyTensor.h>

namespace opdock_torch {

void launch(const opdock::Op &op, std::initializer_list<c10::IValue> arguments) {
    PackedArguments packed;
    int64_t index = 0;
    for (const c10::IValue &value : arguments) {
        for_each_tensor(value, require_on_device);
        packed.push(op.argument(index++).value_type, value);
    }
    dispatch(op, arguments.begin()->toTensor().device(), packed.data());
}

Tensor along(const Tensor &vector, int64_t dim, int64_t ndim) {
    std::vector<int64_t> sizes(ndim, 1);
    sizes[dim] = vector.numel();
    return view_of(vector, sizes, std::vector<int64_t>(ndim, at_least_1d(vector).stride(0)));
}

Tensor new_in_format(IntArrayRef sizes, c10::ScalarType type, c10::MemoryFormat format) {
    const Tensor result = new_tensor(sizes, type);
    result.unsafeGetTensorImpl()->empty_tensor_restride(format);
    return result;
}

Tensor new_like(const Tensor &model, bool wanted) {
    if (!wanted || !model.defined()) {
        return {};
    }
    return new_in_format(model.sizes(), model.scalar_type(), model.suggest_memory_format());
}

Tensor new_filled(IntArrayRef sizes, c10::ScalarType type, const c10::Scalar &value) {
    return new_tensor(sizes, type).fill_(value);
}

std::vector<int64_t> for_each_dim(IntArrayRef list, int64_t rank) {
    require(list.size() == 1 || std::ssize(list) == rank);
    return list.size() == 1 ? std::vector<int64_t>(rank, list[0]) : list.vec();
}

} // namespace opdock_torch
