#include "core/tensor.h"

#include "core/devices.h"

namespace opdock_torch {
namespace {

struct TypeCode {
    c10::ScalarType type;
    uint8_t code;
};

constexpr TypeCode TYPE_CODES[] = {
    {c10::kFloat, OPDOCK_DTYPE_FLOAT},
    {c10::kLong, OPDOCK_DTYPE_INT},
    {c10::kBFloat16, OPDOCK_DTYPE_BFLOAT},
    {c10::kHalf, OPDOCK_DTYPE_FLOAT},
    {c10::kDouble, OPDOCK_DTYPE_FLOAT},
    {c10::kBool, OPDOCK_DTYPE_BOOL},
    {c10::kInt, OPDOCK_DTYPE_INT},
    {c10::kShort, OPDOCK_DTYPE_INT},
    {c10::kChar, OPDOCK_DTYPE_INT},
    {c10::kByte, OPDOCK_DTYPE_UINT},
    {c10::kUInt16, OPDOCK_DTYPE_UINT},
    {c10::kUInt32, OPDOCK_DTYPE_UINT},
    {c10::kUInt64, OPDOCK_DTYPE_UINT},
    {c10::kComplexHalf, OPDOCK_DTYPE_COMPLEX},
    {c10::kComplexFloat, OPDOCK_DTYPE_COMPLEX},
    {c10::kComplexDouble, OPDOCK_DTYPE_COMPLEX},
    // DLPack's own numbers, which opdock passes through.
    {c10::kFloat8_e4m3fn, 10},
    {c10::kFloat8_e4m3fnuz, 11},
    {c10::kFloat8_e5m2, 12},
    {c10::kFloat8_e5m2fnuz, 13},
    {c10::kFloat8_e8m0fnu, 14},
};

opdock_dtype dtype_from(const TypeCode &entry) {
    return opdock_dtype_make(entry.code, static_cast<uint8_t>(8 * c10::elementSize(entry.type)));
}

} // namespace

std::optional<opdock_dtype> try_dtype_of(c10::ScalarType type) {
    for (const TypeCode &entry : TYPE_CODES) {
        if (entry.type == type) {
            return dtype_from(entry);
        }
    }
    return std::nullopt;
}

opdock_dtype dtype_of(c10::ScalarType type) {
    const std::optional<opdock_dtype> dtype = try_dtype_of(type);
    TORCH_CHECK_VALUE(dtype, "opdock: the dtype ", type, " is not supported");
    return *dtype;
}

c10::ScalarType scalar_type_of(opdock_dtype dtype) {
    for (const TypeCode &entry : TYPE_CODES) {
        if (opdock_dtype_equal(dtype_from(entry), dtype)) {
            return entry.type;
        }
    }
    C10_THROW_ERROR(TypeError,
                    c10::str("opdock: torch has no dtype of code ", +dtype.code, " and ", +dtype.bits, " bits"));
}

at::Tensor LazyOutputs::writable(const at::Tensor &tensor) {
    if (!is_lazy(tensor)) {
        return tensor;
    }
    TORCH_CHECK_VALUE(!tensor._is_zerotensor(), "opdock: a ZeroTensor is immutable; clone() it first");
    // A list may hold one tensor twice.
    for (const Copy &copy : copies_) {
        if (copy.original.is_same(tensor)) {
            return copy.written;
        }
    }
    copies_.push_back({tensor, tensor.detach().clone()});
    return copies_.back().written;
}

void LazyOutputs::write_back() const {
    for (const Copy &copy : copies_) {
        copy.original.detach().copy_(copy.written);
    }
}

opdock_tensor describe(const at::TensorBase &tensor) {
    TORCH_CHECK_VALUE(tensor.layout() == c10::kStrided && tensor.has_storage(),
                      "opdock: expected a dense tensor with memory of its own, got a ", tensor.toString());
    TORCH_CHECK_VALUE(!tensor.is_conj() && !tensor.is_neg(),
                      "opdock: got a lazily conjugated or negated tensor; call resolve_conj() and resolve_neg() first");
    const AdapterAddress start = adapter_address(tensor.storage().mutable_data_ptr());
    opdock_tensor view{};
    view.data = start.base;
    view.device = device_behind(tensor.device()).info().location;
    view.ndim = static_cast<int32_t>(tensor.dim());
    view.dtype = dtype_of(tensor.scalar_type());
    view.shape = tensor.sizes().data();
    view.strides = tensor.strides().data();
    view.byte_offset = start.offset + tensor.storage_offset() * tensor.itemsize();
    return view;
}

} // namespace opdock_torch
